//! Normalizes a whole configuration or state: fills in defaults, checks the rules between attributes, and compares two
//! objects. `kind.rs` normalizes single values.

use gpucloud_api::gpu::parse_request;
use gpucloud_common::schedule::{parse_end, time_zone};
use gpucloud_common::{Invalid, invalid};

use crate::kind::{Kind, Resolver};
use crate::schema::{Attribute, Presence, Schema};
use crate::value::{Object, Value};

/// An error, with the name of the attribute that it is about.
pub type AttributeError = (&'static str, Invalid);

fn normalize_gpu(object: &Object, resolver: &Resolver) -> Result<Value, Invalid> {
    if !object["gpu"].is_known() || !object["gpu_count"].is_known() {
        return Ok(Value::Unknown);
    }
    match parse_request(&resolver.catalogue, object["gpu"].text(), object["gpu_count"].int(), None) {
        Err(Invalid(cause)) if !resolver.is_complete && cause.starts_with(gpucloud_api::gpu::UNKNOWN_MODEL) => {
            Ok(Value::Unknown)
        }
        parsed => {
            let request = parsed?;
            Ok(if request.count > 0 { request.spec().into() } else { Value::Null })
        }
    }
}

fn normalize_end(object: &Object) -> Result<Value, Invalid> {
    match (&object["end"], &object["time_zone"]) {
        (Value::Null, _) => Ok(Value::Null),
        (Value::Unknown, _) | (_, Value::Unknown) => Ok(Value::Unknown),
        // A date in the past is accepted here, so that it does not break the plans of an old configuration.
        (end, zone) => {
            let zone = time_zone(zone.text().trim())?;
            Ok(gpucloud_api::timestamp(parse_end(end.text().trim(), &zone, i64::MIN)?).into())
        }
    }
}

fn is_set(value: &Value) -> bool {
    !matches!(value, Value::Null | Value::Bool(false))
}

/// Checks the attribute's `needs` and `excludes`, unless it is unset, unknown or at its default.
fn find_conflict(attribute: &Attribute, object: &Object) -> Option<Invalid> {
    let value = &object[attribute.name];
    let is_default = matches!(&attribute.presence, Presence::Default(default) if default == value);
    if !is_set(value) || !value.is_known() || is_default {
        return None;
    }
    if let Some(other) = attribute.needs
        && !is_set(&object[other])
    {
        return Some(invalid!("it needs {other}; set that too, or remove {}", attribute.name));
    }
    if let Some(other) = attribute.excludes
        && is_set(&object[other])
        && object[other].is_known()
    {
        return Some(invalid!("it does not go with {other}; remove one of the two"));
    }
    None
}

impl Schema {
    /// Returns the normalized object and its errors. A value that has an error is left as it was written.
    pub fn normalize(&self, object: &Object, resolver: &Resolver) -> (Object, Vec<AttributeError>) {
        let mut normalized = object.clone();
        let mut errors = Vec::new();
        for Attribute { name, kind, presence, .. } in self.inputs() {
            let outcome = match (kind, presence) {
                (Kind::Gpu, _) => normalize_gpu(object, resolver),
                (Kind::End, _) => normalize_end(object),
                (_, Presence::Default(default)) if object[name].is_null() => Ok(default.clone()),
                _ => kind.normalize(&object[name], resolver),
            };
            match outcome {
                Ok(value) => normalized.set(name, value),
                Err(error) => errors.push((*name, error)),
            }
        }
        for attribute in self.inputs() {
            if let Some(error) = find_conflict(attribute, &normalized) {
                errors.push((attribute.name, error));
            }
        }
        for Attribute { name, presence, .. } in self.inputs() {
            if let (Presence::Derived(derive), Value::Null) = (presence, &normalized[name]) {
                normalized.set(name, derive(&normalized));
            }
        }
        (normalized, errors)
    }

    /// Returns the attributes in which `old` does not satisfy `new`. Both objects are normalized.
    pub fn changed_attributes(&self, old: &Object, new: &Object) -> Vec<&Attribute> {
        let differs = |attribute: &&Attribute| {
            let accepts_any = attribute.is_chosen_by_cloud() && new[attribute.name].is_null();
            !accepts_any && !attribute.kind.is_satisfied(&new[attribute.name], &old[attribute.name])
        };
        self.inputs().filter(differs).collect()
    }

    /// Updates `state` with the `actual` values from the cloud. `normalized` is the normalized form of `state`. A value
    /// keeps the user's own text for as long as the cloud still matches it.
    pub fn refresh_state(&self, state: &Object, normalized: &Object, actual: &Object) -> Object {
        let mut new = self.conform(state);
        for attribute @ Attribute { name, kind, .. } in &self.attributes {
            let Some(value) = actual.get(*name).cloned() else { continue };
            let value = match (kind, value) {
                // A null would break every template that uses the output, such as the host of a VM that has none yet.
                (Kind::Text(_), Value::Null) if attribute.is_output() => Value::Text(String::new()),
                (_, value) if attribute.is_output() => value,
                (_, value) => kind.canonicalize_collection(value),
            };
            // An id stays unresolved if its object was deleted, as an image can be. That is no change to this resource.
            let is_dangling = matches!(kind, Kind::Reference) && !kind.ids_in(&normalized[name]).is_empty();
            let is_unchanged = kind.is_satisfied(&normalized[name], &value) || is_dangling;
            if attribute.is_output() || state[name].is_null() || !is_unchanged {
                new.set(name, kind.format(value));
            }
        }
        new
    }
}
