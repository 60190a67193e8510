//! What a whole configuration or state means, with its defaults, and what is wrong with it.

use gpucloud_api::gpu::parse_request;
use gpucloud_common::schedule::{parse_end, time_zone};
use gpucloud_common::{Invalid, invalid};

use crate::kind::{Kind, Lexicon};
use crate::schema::{Attribute, Presence, Schema};
use crate::value::{Object, Value};

/// With the attribute that it is about.
pub type Fault = (&'static str, Invalid);

fn gpu(object: &Object, lexicon: &Lexicon) -> Result<Value, Invalid> {
    if !object["gpu"].is_known() || !object["gpu_count"].is_known() {
        return Ok(Value::Unknown);
    }
    match parse_request(&lexicon.catalogue, object["gpu"].text(), object["gpu_count"].int(), None) {
        Err(Invalid(cause)) if !lexicon.is_complete && cause.starts_with(gpucloud_api::gpu::UNKNOWN_MODEL) => {
            Ok(Value::Unknown)
        }
        parsed => parsed.map(|request| (request.count > 0).then(|| request.spec()).into()),
    }
}

fn end(object: &Object) -> Result<Value, Invalid> {
    match (&object["end"], &object["time_zone"]) {
        (Value::Null, _) => Ok(Value::Null),
        (Value::Unknown, _) | (_, Value::Unknown) => Ok(Value::Unknown),
        // A date that has passed must not break the plans of a configuration that has long had it.
        (end, zone) => {
            Ok(gpucloud_api::timestamp(parse_end(end.text().trim(), &time_zone(zone.text().trim())?, i64::MIN)?).into())
        }
    }
}

fn is_set(value: &Value) -> bool {
    !matches!(value, Value::Null | Value::Bool(false))
}

fn conflict(attribute: &Attribute, meaning: &Object) -> Option<Invalid> {
    let own = &meaning[attribute.name];
    let is_default = matches!(&attribute.presence, Presence::Default(default) if default == own);
    let missing = attribute.needs.filter(|other| !is_set(&meaning[other]));
    let rival = attribute.excludes.filter(|other| is_set(&meaning[other]) && meaning[other].is_known());
    let conflict =
        missing.map(|other| invalid!("it needs {other}")).or(rival.map(|it| invalid!("it does not go with {it}")));
    conflict.filter(|_| is_set(own) && own.is_known() && !is_default)
}

impl Schema {
    /// A value that has a fault stands for itself.
    pub fn meaning(&self, object: &Object, lexicon: &Lexicon) -> (Object, Vec<Fault>) {
        let (mut meaning, mut faults) = (object.clone(), Vec::new());
        for attribute @ Attribute { name, kind, presence, .. } in self.inputs() {
            let found = match (kind, presence) {
                (Kind::Gpu, _) => gpu(object, lexicon),
                (Kind::End, _) => end(object),
                (_, Presence::Default(default)) if object[name].is_null() => Ok(default.clone()),
                _ => attribute.kind.meaning(&object[name], lexicon),
            };
            match found {
                Ok(value) => meaning.set(name, value),
                Err(fault) => faults.push((*name, fault)),
            }
        }
        faults.extend(self.inputs().filter_map(|it| Some((it.name, conflict(it, &meaning)?))));
        for Attribute { name, presence, .. } in self.inputs() {
            if let (Presence::Derived(derive), Value::Null) = (presence, &meaning[name]) {
                meaning.set(name, derive(&meaning));
            }
        }
        (meaning, faults)
    }

    /// The attributes that the meaning `new` wants otherwise than `old` has them.
    pub fn differences(&self, old: &Object, new: &Object) -> Vec<&Attribute> {
        let differs = |it: &&Attribute| {
            let is_open = it.is_left_to_the_cloud() && new[it.name].is_null();
            !is_open && !it.kind.is_met(&new[it.name], &old[it.name])
        };
        self.inputs().filter(differs).collect()
    }

    /// `state`, which means `meant`, with what the cloud has now. Each value keeps its spelling while that is true.
    pub fn refreshed(&self, state: &Object, meant: &Object, actual: &Object) -> Object {
        let mut new = self.shape(state);
        for attribute @ Attribute { name, kind, .. } in &self.attributes {
            let Some(value) = actual.get(*name).cloned() else { continue };
            let value = match (kind, value) {
                // A null would fail each template that has it, as when a VM has no host yet.
                (Kind::Text(_), Value::Null) if attribute.is_output() => Value::Text(String::new()),
                (_, value) if attribute.is_output() => value,
                (_, value) => kind.normal(value),
            };
            // What it referred to may have been deleted, as an image can be, and that changes nothing here.
            let dangles = matches!(kind, Kind::Reference) && !kind.ids_in(&meant[name]).is_empty();
            if attribute.is_output() || state[name].is_null() || !(kind.is_met(&meant[name], &value) || dangles) {
                new.set(name, kind.spelled(value));
            }
        }
        new
    }
}
