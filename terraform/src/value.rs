//! Terraform's values, and their encodings as MessagePack (in calls) and JSON (in stored states).

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut, Index};

use rmpv::Value as Packed;

#[derive(Debug, Clone, Default, PartialEq, PartialOrd)]
pub enum Value {
    #[default]
    Null,
    /// A value that is not known until the apply.
    Unknown,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(String),
    /// A list or a set.
    List(Vec<Value>),
    /// A map or an object.
    Map(Object),
}

/// Values by name. A missing name reads as null.
#[derive(Debug, Clone, Default, PartialEq, PartialOrd)]
pub struct Object(pub BTreeMap<String, Value>);

/// Builds an [`Object`], as in `object! { "name": name, "spot": true }`.
#[macro_export]
macro_rules! object {
    ($($name:literal: $value:expr),* $(,)?) => {
        $crate::value::Object([$(($name.to_owned(), $crate::value::Value::from($value))),*].into())
    };
}

impl Value {
    pub fn is_null(&self) -> bool {
        *self == Self::Null
    }

    pub fn is_known(&self) -> bool {
        match self {
            Self::List(items) => items.iter().all(Self::is_known),
            Self::Map(object) => object.values().all(Self::is_known),
            other => *other != Self::Unknown,
        }
    }

    /// Returns the text. Like `int`, `items` and `entries`, this returns an empty result for a value of another type.
    pub fn text(&self) -> &str {
        if let Self::Text(text) = self { text } else { "" }
    }

    pub fn int<T: TryFrom<i64>>(&self) -> Option<T> {
        if let Self::Int(number) = self { (*number).try_into().ok() } else { None }
    }

    pub fn items(&self) -> &[Self] {
        if let Self::List(items) = self { items } else { &[] }
    }

    pub fn entries(&self) -> impl Iterator<Item = (&String, &Self)> {
        if let Self::Map(object) = self { Some(object.iter()) } else { None }.into_iter().flatten()
    }

    pub fn texts(&self) -> Vec<String> {
        self.items().iter().map(|item| item.text().to_owned()).collect()
    }

    pub fn into_object(self) -> Option<Object> {
        if let Self::Map(object) = self { Some(object) } else { None }
    }

    pub fn from_msgpack(mut bytes: &[u8]) -> Option<Self> {
        rmpv::decode::read_value(&mut bytes).ok().map(Self::from_packed)
    }

    fn from_packed(packed: Packed) -> Self {
        match packed {
            Packed::Nil | Packed::Binary(_) => Self::Null,
            Packed::Ext(..) => Self::Unknown,
            Packed::Boolean(flag) => flag.into(),
            Packed::String(text) => Self::Text(text.into_str().unwrap_or_default()),
            Packed::Array(items) => Self::List(items.into_iter().map(Self::from_packed).collect()),
            Packed::Map(entries) => {
                let entry =
                    |(key, value): (Packed, _)| (key.as_str().unwrap_or_default().into(), Self::from_packed(value));
                Self::Map(entries.into_iter().map(entry).collect())
            }
            number => number.as_i64().map_or(number.as_f64().into(), Self::Int),
        }
    }

    pub fn to_msgpack(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        rmpv::encode::write_value(&mut bytes, &self.to_packed()).expect("a Vec takes any bytes");
        bytes
    }

    fn to_packed(&self) -> Packed {
        match self {
            Self::Null => Packed::Nil,
            Self::Unknown => Packed::Ext(0, vec![0]),
            Self::Bool(flag) => (*flag).into(),
            Self::Int(number) => (*number).into(),
            Self::Float(number) => (*number).into(),
            Self::Text(text) => text.as_str().into(),
            Self::List(items) => items.iter().map(Self::to_packed).collect(),
            Self::Map(object) => {
                Packed::Map(object.iter().map(|(key, value)| (key.as_str().into(), value.to_packed())).collect())
            }
        }
    }

    pub fn from_json(json: serde_json::Value) -> Self {
        use serde_json::Value as Json;
        match json {
            Json::Null => Self::Null,
            Json::Bool(flag) => flag.into(),
            Json::Number(number) => number.as_i64().map_or(number.as_f64().into(), Self::Int),
            Json::String(text) => Self::Text(text),
            Json::Array(items) => Self::List(items.into_iter().map(Self::from_json).collect()),
            Json::Object(fields) => {
                Self::Map(fields.into_iter().map(|(key, value)| (key, Self::from_json(value))).collect())
            }
        }
    }
}

impl Object {
    pub fn text(&self, name: &str) -> String {
        self[name].text().to_owned()
    }

    pub fn flag(&self, name: &str) -> bool {
        self[name] == Value::Bool(true)
    }

    pub fn set(&mut self, name: &str, value: impl Into<Value>) {
        self.insert(name.to_owned(), value.into());
    }

    /// Adds the values of `more`, which replace any of the same name.
    pub fn with(mut self, more: Self) -> Self {
        self.extend(more.0);
        self
    }
}

impl Deref for Object {
    type Target = BTreeMap<String, Value>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for Object {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

impl Index<&str> for Object {
    type Output = Value;

    fn index(&self, name: &str) -> &Value {
        self.get(name).unwrap_or(&Value::Null)
    }
}

impl FromIterator<(String, Value)> for Object {
    fn from_iter<I: IntoIterator<Item = (String, Value)>>(entries: I) -> Self {
        Self(entries.into_iter().collect())
    }
}

macro_rules! conversions {
    ($($type:ty => $variant:ident),*) => {$(
        impl From<$type> for Value {
            fn from(value: $type) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

conversions!(bool => Bool, i32 => Int, u32 => Int, i64 => Int, f64 => Float, Object => Map);

/// An empty text, which the API uses for a missing value, becomes null.
impl From<String> for Value {
    fn from(text: String) -> Self {
        if text.is_empty() { Self::Null } else { Self::Text(text) }
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl From<gpucloud_api::Timestamp> for Value {
    fn from(time: gpucloud_api::Timestamp) -> Self {
        jiff::Timestamp::from_millisecond(gpucloud_api::unix_ms(time)).ok().map(|time| time.to_string()).into()
    }
}

impl<T: Into<Self>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

impl<T: Into<Self>> From<Vec<T>> for Value {
    fn from(items: Vec<T>) -> Self {
        Self::List(items.into_iter().map(Into::into).collect())
    }
}
