//! How resources declare their attributes. Validation, plans, refreshes and the docs all follow from that.

use crate::kind::Kind;
use crate::value::{Object, Value};

pub const TIMEOUTS: &str = "timeouts";

pub struct Schema {
    /// Without `gpucloud_`.
    pub name: &'static str,
    pub about: &'static str,
    pub example: &'static str,
    pub attributes: Vec<Attribute>,
}

pub struct Attribute {
    pub name: &'static str,
    pub kind: Kind,
    pub about: &'static str,
    pub presence: Presence,
    pub change: Change,
    pub is_sensitive: bool,
    pub only_grows: bool,
    /// A change that would replace the resource is refused.
    pub guards_data: bool,
    /// The cloud does not tell it.
    pub is_unreadable: bool,
    /// What the cloud chose for it may change along with these.
    pub follows: &'static [&'static str],
    pub follows_restarts: bool,
    /// Unless it has its default, that other attribute must be set, or must not be.
    pub needs: Option<&'static str>,
    pub excludes: Option<&'static str>,
}

/// What an attribute is when the configuration leaves it out.
pub enum Presence {
    Required,
    Null,
    Default(Value),
    /// From the meanings of the others.
    Derived(fn(&Object) -> Value),
    /// What the cloud chose.
    Chosen,
    /// Likewise, and it cannot be set.
    Output,
}

/// What it takes to change an attribute.
#[derive(Clone, Copy, PartialEq)]
pub enum Change {
    InPlace,
    Restart,
    Replace,
    /// In place, but adding or removing it replaces the resource.
    Toggle,
}

pub fn optional(name: &'static str, kind: Kind, about: &'static str) -> Attribute {
    Attribute {
        name,
        kind,
        about,
        presence: Presence::Null,
        change: Change::InPlace,
        is_sensitive: false,
        only_grows: false,
        guards_data: false,
        is_unreadable: false,
        follows: &[],
        follows_restarts: false,
        needs: None,
        excludes: None,
    }
}

pub fn required(name: &'static str, kind: Kind, about: &'static str) -> Attribute {
    Attribute { presence: Presence::Required, ..optional(name, kind, about) }
}

pub fn chosen(name: &'static str, kind: Kind, about: &'static str) -> Attribute {
    Attribute { presence: Presence::Chosen, ..optional(name, kind, about) }
}

pub fn output(name: &'static str, kind: Kind, about: &'static str) -> Attribute {
    Attribute { presence: Presence::Output, ..optional(name, kind, about) }
}

impl Attribute {
    pub fn or(self, default: impl Into<Value>) -> Self {
        Self { presence: Presence::Default(default.into()), ..self }
    }

    pub fn derived(self, derive: fn(&Object) -> Value) -> Self {
        Self { presence: Presence::Derived(derive), ..self }
    }

    pub fn changed_by(self, change: Change) -> Self {
        Self { change, ..self }
    }

    pub fn fixed(self) -> Self {
        self.changed_by(Change::Replace)
    }

    pub fn restarts(self) -> Self {
        self.changed_by(Change::Restart)
    }

    pub fn sensitive(self) -> Self {
        Self { is_sensitive: true, ..self }
    }

    pub fn only_grows(self) -> Self {
        Self { only_grows: true, ..self }
    }

    pub fn unreadable(self) -> Self {
        Self { is_unreadable: true, ..self }
    }

    pub fn follows(self, follows: &'static [&'static str]) -> Self {
        Self { follows, ..self }
    }

    pub fn follows_restarts(self) -> Self {
        Self { follows_restarts: true, ..self }
    }

    pub fn needs(self, other: &'static str) -> Self {
        Self { needs: Some(other), ..self }
    }

    pub fn excludes(self, other: &'static str) -> Self {
        Self { excludes: Some(other), ..self }
    }

    pub fn is_output(&self) -> bool {
        matches!(self.presence, Presence::Output)
    }

    pub fn is_left_to_the_cloud(&self) -> bool {
        matches!(self.presence, Presence::Chosen | Presence::Output)
    }

    /// In Terraform's sense: the provider may give it a value.
    pub fn is_computed(&self) -> bool {
        !matches!(self.presence, Presence::Required | Presence::Null)
    }
}

impl Schema {
    pub fn type_name(&self) -> String {
        format!("gpucloud_{}", self.name)
    }

    pub fn inputs(&self) -> impl Iterator<Item = &Attribute> {
        self.attributes.iter().filter(|attribute| !attribute.is_output())
    }

    /// With exactly its attributes, as Terraform demands.
    pub fn shape(&self, object: &Object) -> Object {
        self.attributes.iter().map(|it| (it.name.to_owned(), object[it.name].clone())).collect()
    }
}
