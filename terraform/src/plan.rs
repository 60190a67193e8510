//! Plans a change: from a resource's prior state and its configuration, to the state that an apply must reach.

use gpucloud_common::invalid;

use crate::kind::Resolver;
use crate::normalize::AttributeError;
use crate::schema::{Attribute, Change, Schema, TIMEOUTS};
use crate::value::{Object, Value};

pub struct Plan {
    /// The planned state.
    pub state: Object,
    /// The normalized configuration.
    pub wanted: Object,
    /// The attributes that change.
    pub changed: Vec<&'static str>,
    /// The attributes whose change replaces the resource.
    pub replaced_for: Vec<&'static str>,
    pub errors: Vec<AttributeError>,
    pub warnings: Vec<String>,
}

/// A resource's prior state and its configuration, each as it was written and normalized.
struct Comparison<'a> {
    is_new: bool,
    /// The prior state, which is empty for a new resource.
    prior: &'a Object,
    current: Object,
    config: &'a Object,
    wanted: Object,
}

impl Comparison<'_> {
    fn requires_replace(&self, attribute: &Attribute) -> bool {
        match attribute.change {
            _ if self.is_new => false,
            Change::Replace => true,
            Change::Toggle => self.wanted[attribute.name].is_null() != self.current[attribute.name].is_null(),
            Change::InPlace | Change::Restart => false,
        }
    }

    fn shrinks(&self, attribute: &Attribute) -> bool {
        match (self.current[attribute.name].int::<i64>(), self.wanted[attribute.name].int::<i64>()) {
            (Some(old), Some(new)) => new < old,
            _ => false,
        }
    }

    /// `cloud_may_change` says whether this apply can change a value that the cloud chose.
    fn planned_value(&self, attribute: &Attribute, cloud_may_change: bool) -> Value {
        let name = attribute.name;
        let configured = &self.config[name];
        let prior = &self.prior[name];
        match configured {
            _ if name == TIMEOUTS => configured.clone(),
            Value::Null if attribute.is_chosen_by_cloud() && (self.is_new || cloud_may_change) => Value::Unknown,
            Value::Null if attribute.is_chosen_by_cloud() => prior.clone(),
            Value::Null if !attribute.is_computed() => Value::Null,
            // Keeping the prior text makes the plan empty when only the way of writing the value has changed.
            _ if !prior.is_null() && attribute.kind.is_satisfied(&self.wanted[name], &self.current[name]) => {
                prior.clone()
            }
            Value::Null => attribute.kind.format(self.wanted[name].clone()),
            _ => configured.clone(),
        }
    }
}

/// Plans the change from `prior`, which is `None` for a new resource, to `config`.
pub fn plan(schema: &Schema, prior: Option<&Object>, config: &Object, is_imported: bool, resolver: &Resolver) -> Plan {
    let empty = Object::default();
    let (wanted, mut errors) = schema.normalize(config, resolver);
    let current = prior.map(|prior| schema.normalize(prior, resolver).0).unwrap_or_default();
    let is_new = prior.is_none();
    let prior = prior.unwrap_or(&empty);
    let comparison = Comparison { is_new, prior, current, config, wanted };
    // An unchanged value is not refused, because a GPU model leaves the catalogue with its last host. Validation has
    // already reported every other error.
    errors.retain(|(name, _)| config[name].is_null() || config[name] != prior[name]);

    let resource_name = prior.text("name");
    let mut warnings = Vec::new();
    let mut changed = Vec::new();
    let mut replaced_for = Vec::new();
    let mut restarted_for = Vec::new();
    let mut shrunk = Vec::new();
    for attribute in schema.changed_attributes(&comparison.current, &comparison.wanted) {
        let name = attribute.name;
        if is_imported && attribute.is_unreadable && prior[name].is_null() && attribute.change != Change::InPlace {
            warnings.push(format!(
                "An import cannot read {name} from the cloud, so the configured value is assumed to be the actual one."
            ));
            continue;
        }
        changed.push(name);
        if comparison.requires_replace(attribute) {
            replaced_for.push(name);
            if attribute.guards_data {
                let refusal = invalid!(
                    "this change would replace {resource_name} and delete its data. To lose \
                     the data and start anew, destroy it first"
                );
                errors.push((name, refusal));
            }
        }
        if attribute.change == Change::Restart {
            restarted_for.push(name);
        }
        if attribute.only_grows && comparison.shrinks(attribute) {
            shrunk.push(name);
        }
    }

    let is_updated_in_place = !is_new && replaced_for.is_empty();
    if is_updated_in_place {
        if !restarted_for.is_empty() {
            let causes = restarted_for.join(", ");
            warnings
                .push(format!("If {resource_name} is running, it will be stopped and started to change its {causes}."));
        }
        for name in shrunk {
            let size = prior[name].text();
            let refusal = invalid!("it is {size} and can only grow. To lose the data and start anew, destroy it first");
            errors.push((name, refusal));
        }
    }

    let mut state = Object::default();
    for attribute in &schema.attributes {
        let cloud_may_change = (attribute.follows_restarts && !restarted_for.is_empty())
            || attribute.follows.iter().any(|name| changed.contains(name));
        state.set(attribute.name, comparison.planned_value(attribute, cloud_may_change));
    }
    Plan { state, wanted: comparison.wanted, changed, replaced_for, errors, warnings }
}
