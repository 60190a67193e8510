//! The kinds of attributes. Each maps all spellings of a value to one meaning, and a meaning to one spelling.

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
use crate::value::Value;

pub type Tidy = fn(&str) -> Result<String, Invalid>;
pub type TidyAll = fn(&[String]) -> Result<Vec<String>, Invalid>;

pub const TEXT: Kind = Kind::Text(|text| Ok(text.to_owned()));
pub const NAME: Kind = Kind::Text(|text| ids::check_name("gpucloud", text).map(|()| text.to_owned()));
pub const COUNT: Kind = Kind::Int(0..=u32::MAX as i64);
pub const SIZE: Kind = Kind::Size(0..=u32::MAX);
pub const PRICE: Kind = Kind::Money(money::MAX_PRICE);

pub enum Kind {
    Bool,
    Int(RangeInclusive<i64>),
    Float,
    Text(Tidy),
    Choice(&'static [&'static str]),
    /// These four mean a number: of MiB, of seconds, of Mbit/s and of millionths.
    Size(RangeInclusive<u32>),
    Seconds(RangeInclusive<u32>),
    Rate,
    Money(i64),
    /// A name or an id, which means that name.
    Reference,
    Model,
    Port,
    Mount,
    /// The meanings of these two depend on other attributes.
    Gpu,
    End,
    Set(Box<Kind>),
    List(Box<Kind>),
    Map(Box<Kind>),
    /// Texts that are checked together. Their order does not matter, unless it is a `Sequence`.
    Texts(TidyAll),
    Sequence(TidyAll),
    /// A map, which means a list of KEY=VALUE.
    Labels(TidyAll),
    /// A map of counts.
    PerModel,
    Record(Vec<Attribute>),
}

/// What meanings depend on in a cloud.
pub struct Lexicon {
    pub catalogue: Catalogue,
    /// Without a cloud, a model may exist that the catalogue lacks.
    pub is_complete: bool,
    /// By id.
    pub names: HashMap<String, String>,
}

impl Lexicon {
    pub fn builtin() -> Self {
        Self { catalogue: Catalogue::builtin(), is_complete: false, names: HashMap::new() }
    }

    /// An id that names nothing stays as it is.
    fn name(&self, text: &str) -> Result<String, Invalid> {
        match text.trim() {
            id if is_id(id) => Ok(self.names.get(id).map_or(id, String::as_str).to_owned()),
            name => ids::check_name("gpucloud", name).map(|()| name.to_owned()),
        }
    }

    fn model(&self, text: &str) -> Result<String, Invalid> {
        let possible = || (!self.is_complete).then(|| text.to_owned());
        self.catalogue.selector(text).or_else(possible).ok_or_else(|| self.catalogue.unknown(text))
    }
}

pub fn is_id(text: &str) -> bool {
    text.split_once('_').is_some_and(|(_, digits)| digits.len() == 16 && hex::decode(digits).is_ok())
}

pub fn port_text(port: &Port) -> String {
    let host_port = if port.host_port == 0 { String::new() } else { format!("{}:", port.host_port) };
    format!("{host_port}{}@{}", port_key(port), port.sources.join(",")).trim_end_matches('@').to_owned()
}

pub fn port_key(port: &Port) -> String {
    format!("{}/{}", port.port, port.protocol_name()).trim_end_matches("/tcp").to_owned()
}

pub fn mount_text(ShareMount { share, path, read_only }: &ShareMount) -> String {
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
                let types = fields.iter().map(|it| (it.name.to_owned(), it.kind.terraform_type()));
                json!(["object", serde_json::Map::from_iter(types)])
            }
            _ => json!("string"),
        }
    }

    /// The ids in `value` whose names its meaning needs.
    pub fn ids_in(&self, value: &Value) -> Vec<String> {
        match self {
            Self::Set(item) => value.items().iter().flat_map(|it| item.ids_in(it)).collect(),
            Self::Reference | Self::Mount => {
                value.text().trim().split([':', '/']).take(1).filter(|it| is_id(it)).map(String::from).collect()
            }
            _ => Vec::new(),
        }
    }

    pub fn meaning(&self, value: &Value, lexicon: &Lexicon) -> Result<Value, Invalid> {
        let text = value.text();
        let within = |number: u32, range: &RangeInclusive<u32>| {
            let [least, most] = [range.start(), range.end()].map(|end| self.spelled((*end).into()).text().to_owned());
            let refusal = || invalid!("it must be from {least} to {most}, not {}", quoted(text));
            range.contains(&number).then(|| number.into()).ok_or_else(refusal)
        };
        let meaning = match self {
            _ if !value.is_known() => Value::Unknown,
            _ if value.is_null() => Value::Null,
            _ if value.items().iter().any(Value::is_null) => return Err(invalid!("it must not contain a null")),
            Self::Bool | Self::Float | Self::Gpu | Self::End => value.clone(),
            Self::Int(range) => {
                let number = value.int::<i64>().filter(|number| range.contains(number));
                number
                    .ok_or_else(|| invalid!("it must be a whole number from {} to {}", range.start(), range.end()))?
                    .into()
            }
            Self::Text(tidy) => tidy(text)?.into(),
            Self::Choice(choices) => {
                let choice = choices.iter().find(|choice| choice.eq_ignore_ascii_case(text.trim()));
                (*choice.ok_or_else(|| invalid!("{} is none of {}", quoted(text), choices.join(", ")))?).into()
            }
            Self::Size(range) => within(parse_mib(text)?, range)?,
            Self::Seconds(range) => within(parse_duration(text)?.as_secs() as u32, range)?,
            Self::Rate => parse_mbit(text)?.into(),
            Self::Money(most) => money::checked("it", Some(parse_money(text)?), *most)?.into(),
            Self::Reference => match text.split_once('/') {
                Some((host, gpu)) => format!("{}/{}", lexicon.name(host)?, gpu.trim().to_lowercase()).into(),
                None => lexicon.name(text)?.into(),
            },
            Self::Model => lexicon.model(text)?.into(),
            Self::Port => port_text(&text.parse()?).into(),
            Self::Mount => {
                let mount: ShareMount = text.parse()?;
                let share = lexicon.name(&mount.share)?;
                mount_text(&ShareMount { path: mount_path(&mount.path, &share)?, share, ..mount }).into()
            }
            Self::Set(item) | Self::List(item) => {
                value.items().iter().map(|it| item.meaning(it, lexicon)).collect::<Result<Vec<_>, _>>()?.into()
            }
            Self::Texts(tidy) | Self::Sequence(tidy) => tidy(&value.texts())?.into(),
            Self::Labels(tidy) => {
                tidy(&Vec::from_iter(value.entries().map(|(key, it)| format!("{key}={}", it.text()))))?.into()
            }
            Self::Map(_) | Self::PerModel | Self::Record(_) => {
                let entry = |(key, it): (&String, &Value)| match self {
                    Self::PerModel => Ok((lexicon.model(key)?, COUNT.meaning(it, lexicon)?)),
                    _ => Ok((key.clone(), self.field(key).meaning(it, lexicon)?)),
                };
                Value::Map(value.entries().filter(|(_, it)| !it.is_null()).map(entry).collect::<Result<_, Invalid>>()?)
            }
        };
        Ok(self.normal(meaning))
    }

    pub fn fields(&self) -> &[Attribute] {
        if let Self::Record(fields) = self { fields } else { &[] }
    }

    /// Of a map or a record.
    fn field(&self, name: &str) -> &Self {
        match self {
            Self::Map(item) => item,
            _ => self.fields().iter().find(|field| field.name == name).map_or(&Self::Float, |field| &field.kind),
        }
    }

    /// In order, and null if it is empty.
    pub fn normal(&self, meaning: Value) -> Value {
        match meaning {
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

    pub fn spelled(&self, meaning: Value) -> Value {
        match (self, meaning) {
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
                Value::Map(pairs.map(|(key, it)| (key.to_owned(), Value::Text(it.to_owned()))).collect())
            }
            (Self::Set(item) | Self::List(item), Value::List(items)) => {
                Value::List(items.into_iter().map(|it| item.spelled(it)).collect())
            }
            (Self::Record(_), Value::Map(fields)) => Value::Map(
                fields.0.into_iter().map(|(name, it)| (name.clone(), self.field(&name).spelled(it))).collect(),
            ),
            (_, meaning) => meaning,
        }
    }

    /// Whether who asks for the one meaning is content with the other.
    pub fn is_met(&self, wanted: &Value, actual: &Value) -> bool {
        match self {
            _ if !wanted.is_known() => false,
            // Any host port will do where none is given.
            Self::Port => wanted == actual || actual.text().split_once(':').is_some_and(|(_, it)| it == wanted.text()),
            Self::Set(item) => {
                let (wanted, actual) = (wanted.items(), actual.items());
                wanted.len() == actual.len()
                    && wanted.iter().all(|one| actual.iter().any(|other| item.is_met(one, other)))
                    && actual.iter().all(|other| wanted.iter().any(|one| item.is_met(one, other)))
            }
            _ => wanted == actual,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_share_a_meaning_and_its_own_spelling_has_it_too() {
        let names = [("share_0123456789abcdef".to_owned(), "data".to_owned())].into();
        let lexicon = Lexicon { names, ..Lexicon::builtin() };
        for (kind, spellings) in [
            (SIZE, ["2047M", "2047 mib"]),
            (SIZE, ["64G", "0.0625T"]),
            (Kind::Seconds(0..=u32::MAX), ["90061s", "1d1h1m1s"]),
            (Kind::Rate, ["2500mbit", "2.5 Gbps"]),
            (PRICE, ["0.40", "$0,4"]),
            (Kind::Port, ["53/udp@192.0.2.7/32", "53/UDP@192.0.2.7"]),
            (Kind::Mount, ["data:/mnt/data:ro", "share_0123456789abcdef:ro"]),
        ] {
            let [usual, other] = spellings.map(|text| kind.meaning(&text.into(), &lexicon).unwrap());
            assert_eq!((&usual, kind.spelled(other.clone())), (&other, spellings[0].into()));
        }
    }

    #[test]
    fn a_port_without_a_host_port_is_met_by_any_but_by_no_wider_one() {
        let is_met = |wanted: &[&str], actual: &[&str]| {
            Kind::set_of(Kind::Port).is_met(&wanted.to_vec().into(), &actual.to_vec().into())
        };
        assert!(is_met(&["22", "20080:80"], &["20000:22", "20080:80"]));
        assert!(!is_met(&["20001:22"], &["20000:22"]) && !is_met(&["22@10.0.0.0/8"], &["20000:22"]));
        assert!(!is_met(&["22", "20000:22"], &["20000:22", "20001:23"]) && !is_met(&[], &["20000:22"]));
    }
}
