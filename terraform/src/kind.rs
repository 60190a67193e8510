//! The types of attributes, and how their values are compared.
//!
//! A value can be written in many ways, such as `64G` and `0.0625T`. [`Kind::normalize`] maps them all to one
//! normalized value, and [`Kind::format`] turns that back into the usual text. The provider compares normalized values,
//! so a plan is empty however a value was written. The state keeps the user's own text.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use gpucloud_api::gpu::Catalogue;
use gpucloud_api::mounts::mount_path;
use gpucloud_api::v1::{Port, ShareMount};
use gpucloud_common::money::{self, decimal, parse_money};
use gpucloud_common::text::quoted;
use gpucloud_common::units::{GIB, format_duration, parse_duration, parse_mbit, parse_mib};
use gpucloud_common::{Invalid, ids, invalid};
use serde_json::json;

use crate::schema::Attribute;
use crate::value::{Object, Value};

/// Checks a text, and returns its normalized form.
pub type NormalizeText = fn(&str) -> Result<String, Invalid>;
pub type NormalizeTexts = fn(&[String]) -> Result<Vec<String>, Invalid>;

pub const TEXT: Kind = Kind::Text(|text| Ok(text.to_owned()));
pub const NAME: Kind = Kind::Text(|text| ids::check_name("gpucloud", text).map(|()| text.to_owned()));
pub const COUNT: Kind = Kind::Int(0..=u32::MAX as i64);
pub const SIZE: Kind = Kind::Size(0..=u32::MAX);
pub const PRICE: Kind = Kind::Money(money::MAX_PRICE);

pub enum Kind {
    Bool,
    Int(RangeInclusive<i64>),
    Float,
    Text(NormalizeText),
    Choice(&'static [&'static str]),
    /// Normalizes to a number of MiB.
    Size(RangeInclusive<u32>),
    /// Normalizes to a number of seconds.
    Seconds(RangeInclusive<u32>),
    /// Normalizes to a number of Mbit/s.
    Rate,
    /// Normalizes to millionths of the currency, up to this maximum.
    Money(i64),
    /// Another object's name or id. It normalizes to the name.
    Reference,
    /// A GPU model or family.
    Model,
    Port,
    Mount,
    /// A GPU request. It depends on `gpu_count`, so [`Schema::normalize`](crate::schema::Schema::normalize) handles it.
    Gpu,
    /// An offer's end. It depends on `time_zone`, and is handled like `Gpu`.
    End,
    Set(Box<Kind>),
    List(Box<Kind>),
    Map(Box<Kind>),
    /// A set of texts that are checked together.
    Texts(NormalizeTexts),
    /// Like `Texts`, but the order matters.
    Sequence(NormalizeTexts),
    /// A map, which normalizes to a list of KEY=VALUE.
    Labels(NormalizeTexts),
    /// A map from GPU models to counts.
    PerModel,
    Record(Vec<Attribute>),
}

/// What normalization needs to know about a cloud: its GPU models, and the names behind ids.
pub struct Resolver {
    pub catalogue: Catalogue,
    /// False before the provider has connected, when the cloud may have models that the built-in catalogue lacks.
    pub is_complete: bool,
    /// The names of objects, by id.
    pub names: HashMap<String, String>,
}

impl Resolver {
    pub fn builtin() -> Self {
        Self { catalogue: Catalogue::builtin(), is_complete: false, names: HashMap::new() }
    }

    /// Resolves a name or an id to a name. An unknown id is returned unchanged.
    fn resolve_name(&self, text: &str) -> Result<String, Invalid> {
        match text.trim() {
            id if is_id(id) => Ok(self.names.get(id).map_or(id, String::as_str).to_owned()),
            name => ids::check_name("gpucloud", name).map(|()| name.to_owned()),
        }
    }

    fn resolve_model(&self, text: &str) -> Result<String, Invalid> {
        match self.catalogue.selector(text) {
            Some(model) => Ok(model),
            None if !self.is_complete => Ok(text.to_owned()),
            None => Err(self.catalogue.unknown_model_error(text)),
        }
    }
}

pub fn is_id(text: &str) -> bool {
    text.split_once('_').is_some_and(|(_, digits)| digits.len() == 16 && hex::decode(digits).is_ok())
}

pub fn format_port(port: &Port) -> String {
    let host_port = if port.host_port == 0 { String::new() } else { format!("{}:", port.host_port) };
    format!("{host_port}{}@{}", port_key(port), port.sources.join(",")).trim_end_matches('@').to_owned()
}

/// Returns the port's key in `host_ports`, such as `22` or `53/udp`.
pub fn port_key(port: &Port) -> String {
    format!("{}/{}", port.port, port.protocol_name()).trim_end_matches("/tcp").to_owned()
}

pub fn format_mount(ShareMount { share, path, read_only }: &ShareMount) -> String {
    format!("{share}:{path}{}", if *read_only { ":ro" } else { "" })
}

impl Kind {
    pub fn set_of(item: Self) -> Self {
        Self::Set(item.into())
    }

    pub fn list_of(item: Self) -> Self {
        Self::List(item.into())
    }

    pub fn terraform_type(&self) -> serde_json::Value {
        match self {
            Self::Bool => json!("bool"),
            Self::Int(_) | Self::Float => json!("number"),
            Self::Set(item) => json!(["set", item.terraform_type()]),
            Self::List(item) => json!(["list", item.terraform_type()]),
            Self::Map(item) => json!(["map", item.terraform_type()]),
            Self::Texts(_) => json!(["set", "string"]),
            Self::Sequence(_) => json!(["list", "string"]),
            Self::Labels(_) => json!(["map", "string"]),
            Self::PerModel => json!(["map", "number"]),
            Self::Record(fields) => {
                let types = fields.iter().map(|field| (field.name.to_owned(), field.kind.terraform_type()));
                json!(["object", serde_json::Map::from_iter(types)])
            }
            _ => json!("string"),
        }
    }

    /// Returns the ids in `value` that must be resolved to names before it can be normalized.
    pub fn ids_in(&self, value: &Value) -> Vec<String> {
        match self {
            Self::Set(item) => value.items().iter().flat_map(|value| item.ids_in(value)).collect(),
            Self::Reference | Self::Mount => {
                value.text().trim().split([':', '/']).take(1).filter(|part| is_id(part)).map(String::from).collect()
            }
            _ => Vec::new(),
        }
    }

    /// Checks a value, and returns its normalized form.
    pub fn normalize(&self, value: &Value, resolver: &Resolver) -> Result<Value, Invalid> {
        if !value.is_known() {
            return Ok(Value::Unknown);
        }
        if value.is_null() {
            return Ok(Value::Null);
        }
        if value.items().iter().any(Value::is_null) {
            return Err(invalid!("the value must not contain a null"));
        }
        let text = value.text();
        let normalized = match self {
            Self::Bool | Self::Float | Self::Gpu | Self::End => value.clone(),
            Self::Int(range) => match value.int::<i64>() {
                Some(number) if range.contains(&number) => number.into(),
                _ => {
                    return Err(invalid!("the value must be a whole number from {} to {}", range.start(), range.end()));
                }
            },
            Self::Text(normalize_text) => normalize_text(text)?.into(),
            Self::Choice(choices) => match choices.iter().find(|choice| choice.eq_ignore_ascii_case(text.trim())) {
                Some(choice) => (*choice).into(),
                None => return Err(invalid!("{} is none of {}", quoted(text), choices.join(", "))),
            },
            Self::Size(range) => self.check_range(parse_mib(text)?, range, text)?,
            Self::Seconds(range) => self.check_range(parse_duration(text)?.as_secs() as u32, range, text)?,
            Self::Rate => parse_mbit(text)?.into(),
            Self::Money(max) => money::checked("the amount", Some(parse_money(text)?), *max)?.into(),
            Self::Reference => match text.split_once('/') {
                Some((host, gpu)) => format!("{}/{}", resolver.resolve_name(host)?, gpu.trim().to_lowercase()).into(),
                None => resolver.resolve_name(text)?.into(),
            },
            Self::Model => resolver.resolve_model(text)?.into(),
            Self::Port => format_port(&text.parse()?).into(),
            Self::Mount => {
                let mount: ShareMount = text.parse()?;
                let share = resolver.resolve_name(&mount.share)?;
                format_mount(&ShareMount { path: mount_path(&mount.path, &share)?, share, ..mount }).into()
            }
            Self::Set(kind) | Self::List(kind) => {
                value.items().iter().map(|item| kind.normalize(item, resolver)).collect::<Result<Vec<_>, _>>()?.into()
            }
            Self::Texts(normalize_texts) | Self::Sequence(normalize_texts) => normalize_texts(&value.texts())?.into(),
            Self::Labels(normalize_texts) => {
                let labels: Vec<_> = value.entries().map(|(key, entry)| format!("{key}={}", entry.text())).collect();
                normalize_texts(&labels)?.into()
            }
            Self::Map(_) | Self::PerModel | Self::Record(_) => self.normalize_entries(value, resolver)?,
        };
        Ok(self.canonicalize_collection(normalized))
    }

    /// `text` is what the user wrote for `number`.
    fn check_range(&self, number: u32, range: &RangeInclusive<u32>, text: &str) -> Result<Value, Invalid> {
        if range.contains(&number) {
            return Ok(number.into());
        }
        let min = self.format((*range.start()).into());
        let max = self.format((*range.end()).into());
        Err(invalid!("the value must be from {} to {}, not {}", min.text(), max.text(), quoted(text)))
    }

    /// Normalizes a map or a record, and drops its null entries.
    fn normalize_entries(&self, value: &Value, resolver: &Resolver) -> Result<Value, Invalid> {
        let mut entries = Object::default();
        for (key, entry) in value.entries().filter(|(_, entry)| !entry.is_null()) {
            match self {
                Self::PerModel => entries.set(&resolver.resolve_model(key)?, COUNT.normalize(entry, resolver)?),
                _ => entries.set(key, self.field(key).normalize(entry, resolver)?),
            }
        }
        Ok(Value::Map(entries))
    }

    pub fn fields(&self) -> &[Attribute] {
        if let Self::Record(fields) = self { fields } else { &[] }
    }

    /// Returns the kind of an entry of a map or a record.
    fn field(&self, name: &str) -> &Self {
        match self {
            Self::Map(item) => item,
            _ => self.fields().iter().find(|field| field.name == name).map_or(&Self::Float, |field| &field.kind),
        }
    }

    /// Sorts a set and removes its duplicates. An empty collection becomes null.
    pub fn canonicalize_collection(&self, value: Value) -> Value {
        match value {
            Value::List(items) if items.is_empty() => Value::Null,
            Value::Map(entries) if entries.is_empty() => Value::Null,
            Value::List(mut items) if !matches!(self, Self::List(_) | Self::Sequence(_)) => {
                items.sort_by(|a, b| a.text().cmp(b.text()));
                items.dedup();
                Value::List(items)
            }
            other => other,
        }
    }

    /// Turns a normalized value into the text that a user would usually write.
    pub fn format(&self, normalized: Value) -> Value {
        match (self, normalized) {
            (Self::Size(_), Value::Int(mib)) if mib % i64::from(GIB) == 0 => {
                format!("{}G", mib / i64::from(GIB)).into()
            }
            (Self::Size(_), Value::Int(mib)) => format!("{mib}M").into(),
            (Self::Seconds(_), Value::Int(seconds)) => {
                let duration = Duration::from_secs(seconds.unsigned_abs());
                let exact = Some(format_duration(duration)).filter(|text| parse_duration(text) == Ok(duration));
                exact.unwrap_or(format!("{seconds}s")).into()
            }
            (Self::Rate, Value::Int(mbit)) => format!("{mbit}mbit").into(),
            (Self::Money(_), Value::Int(micros)) => decimal(micros).into(),
            (Self::Labels(_), Value::List(labels)) => {
                let pairs = labels.iter().filter_map(|label| label.text().split_once('='));
                Value::Map(pairs.map(|(key, value)| (key.to_owned(), Value::Text(value.to_owned()))).collect())
            }
            (Self::Set(item) | Self::List(item), Value::List(items)) => {
                Value::List(items.into_iter().map(|value| item.format(value)).collect())
            }
            (Self::Record(_), Value::Map(fields)) => Value::Map(
                fields.0.into_iter().map(|(name, value)| (name.clone(), self.field(&name).format(value))).collect(),
            ),
            (_, normalized) => normalized,
        }
    }

    /// Returns whether `actual` satisfies a configuration that asks for `wanted`. Both are normalized.
    pub fn is_satisfied(&self, wanted: &Value, actual: &Value) -> bool {
        match self {
            _ if !wanted.is_known() => false,
            // Any host port will do where none is given.
            Self::Port => {
                wanted == actual || actual.text().split_once(':').is_some_and(|(_, port)| port == wanted.text())
            }
            Self::Set(item) => {
                let wanted = wanted.items();
                let actual = actual.items();
                wanted.len() == actual.len()
                    && wanted
                        .iter()
                        .all(|wanted_item| actual.iter().any(|actual_item| item.is_satisfied(wanted_item, actual_item)))
                    && actual
                        .iter()
                        .all(|actual_item| wanted.iter().any(|wanted_item| item.is_satisfied(wanted_item, actual_item)))
            }
            _ => wanted == actual,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn different_spellings_normalize_alike_and_format_as_the_usual_one() {
        let names = [("share_0123456789abcdef".to_owned(), "data".to_owned())].into();
        let resolver = Resolver { names, ..Resolver::builtin() };
        for (kind, spellings) in [
            (SIZE, ["2047M", "2047 mib"]),
            (SIZE, ["64G", "0.0625T"]),
            (Kind::Seconds(0..=u32::MAX), ["90061s", "1d1h1m1s"]),
            (Kind::Rate, ["2500mbit", "2.5 Gbps"]),
            (PRICE, ["0.40", "$0,4"]),
            (Kind::Port, ["53/udp@192.0.2.7/32", "53/UDP@192.0.2.7"]),
            (Kind::Mount, ["data:/mnt/data:ro", "share_0123456789abcdef:ro"]),
        ] {
            let [usual, other] = spellings.map(|text| kind.normalize(&text.into(), &resolver).unwrap());
            assert_eq!((&usual, kind.format(other.clone())), (&other, spellings[0].into()));
        }
    }

    #[test]
    fn a_port_without_a_host_port_is_met_by_any_but_by_no_wider_one() {
        let is_satisfied = |wanted: &[&str], actual: &[&str]| {
            Kind::set_of(Kind::Port).is_satisfied(&wanted.to_vec().into(), &actual.to_vec().into())
        };
        assert!(is_satisfied(&["22", "20080:80"], &["20000:22", "20080:80"]));
        assert!(!is_satisfied(&["20001:22"], &["20000:22"]) && !is_satisfied(&["22@10.0.0.0/8"], &["20000:22"]));
        assert!(!is_satisfied(&["22", "20000:22"], &["20000:22", "20001:23"]) && !is_satisfied(&[], &["20000:22"]));
    }
}
