//! From a prior state and a configuration to the state that an apply is to reach.

use gpucloud_common::invalid;

use crate::kind::Lexicon;
use crate::meaning::Fault;
use crate::schema::{Attribute, Change, Schema, TIMEOUTS};
use crate::value::{Object, Value};

pub struct Plan {
    pub state: Object,
    /// The meaning of the configuration, and its attributes that are new.
    pub wanted: Object,
    pub changed: Vec<&'static str>,
    pub replaced_for: Vec<&'static str>,
    pub faults: Vec<Fault>,
    pub warnings: Vec<String>,
}

pub fn plan(schema: &Schema, prior: Option<&Object>, config: &Object, is_imported: bool, lexicon: &Lexicon) -> Plan {
    let (nothing, (wanted, mut faults)) = (Object::default(), schema.meaning(config, lexicon));
    let had = prior.unwrap_or(&nothing);
    let meant = prior.map(|prior| schema.meaning(prior, lexicon).0).unwrap_or_default();
    // A model may have left the catalogue with its last host. Validation has reported any other fault already.
    faults.retain(|(name, _)| config[name].is_null() || config[name] != had[name]);
    let (adopted, changed): (Vec<_>, Vec<_>) = (schema.differences(&meant, &wanted).into_iter())
        .partition(|it| is_imported && it.is_unreadable && had[it.name].is_null() && it.change != Change::InPlace);
    let replaces = |it: &&&Attribute| match it.change {
        Change::Replace => true,
        Change::Toggle => wanted[it.name].is_null() != meant[it.name].is_null(),
        Change::InPlace | Change::Restart => false,
    };
    let names = |attributes: Vec<&&Attribute>| Vec::from_iter(attributes.iter().map(|it| it.name));
    let replaced_for = names(changed.iter().filter(replaces).filter(|_| prior.is_some()).collect());
    for attribute in changed.iter().filter(|attribute| attribute.guards_data && replaced_for.contains(&attribute.name))
    {
        let name = had.text("name");
        let refusal = invalid!(
            "this change would replace {name} and delete its data. To lose the data and start anew, destroy it first"
        );
        faults.push((attribute.name, refusal));
    }
    let restarted_for = names(changed.iter().filter(|it| it.change == Change::Restart).collect());

    let mut warnings = Vec::from_iter(adopted.iter().map(|it| {
        format!("The cloud does not tell an imported resource's {}, so this one is taken to be what it has.", it.name)
    }));
    if prior.is_some() && replaced_for.is_empty() {
        if !restarted_for.is_empty() {
            let (name, causes) = (had.text("name"), restarted_for.join(", "));
            warnings.push(format!("If {name} is running, it will be stopped and started to change its {causes}."));
        }
        let shrinks =
            |it: &&&Attribute| wanted[it.name].int::<i64>().is_some_and(|new| Some(new) < meant[it.name].int());
        faults.extend(changed.iter().filter(|it| it.only_grows).filter(shrinks).map(|it| {
            (
                it.name,
                invalid!(
                    "it is {} and can only grow. To lose the data and start anew, destroy it first",
                    had[it.name].text()
                ),
            )
        }));
    }

    let changed = names(changed.iter().collect());
    let planned = |it: &Attribute| {
        let (given, had) = (&config[it.name], &had[it.name]);
        let may_move =
            (it.follows_restarts && !restarted_for.is_empty()) || it.follows.iter().any(|it| changed.contains(it));
        match given {
            _ if it.name == TIMEOUTS => given.clone(),
            Value::Null if it.is_left_to_the_cloud() && (prior.is_none() || may_move) => Value::Unknown,
            Value::Null if it.is_left_to_the_cloud() => had.clone(),
            Value::Null if !it.is_computed() => Value::Null,
            _ if !had.is_null() && it.kind.is_met(&wanted[it.name], &meant[it.name]) => had.clone(),
            Value::Null => it.kind.spelled(wanted[it.name].clone()),
            _ => given.clone(),
        }
    };
    let state = schema.attributes.iter().map(|it| (it.name.to_owned(), planned(it))).collect();
    Plan { state, wanted, changed, replaced_for, faults, warnings }
}
