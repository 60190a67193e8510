//! How resources and data sources declare their attributes. Validation, plans, refreshes and the docs all follow from
//! these declarations.

use crate::kind::Kind;
use crate::value::{Object, Value};

pub const TIMEOUTS: &str = "timeouts";

pub struct Schema {
    /// The type's name, without `gpucloud_`.
    pub name: &'static str,
    pub description: &'static str,
    pub example: &'static str,
    pub attributes: Vec<Attribute>,
}

pub struct Attribute {
    pub name: &'static str,
    pub kind: Kind,
    pub description: &'static str,
    pub presence: Presence,
    pub change: Change,
    pub is_sensitive: bool,
    pub only_grows: bool,
    /// A change that would replace the resource is refused.
    pub guards_data: bool,
    /// The API does not return this attribute, so a refresh or an import cannot read it.
    pub is_unreadable: bool,
    /// The value that the cloud chose for this attribute may change when any of these attributes changes.
    pub follows: &'static [&'static str],
    /// The value that the cloud chose may change when the VM is restarted.
    pub follows_restarts: bool,
    /// Another attribute that must be set, unless this attribute has its default.
    pub needs: Option<&'static str>,
    /// Another attribute that must not be set, unless this attribute has its default.
    pub excludes: Option<&'static str>,
}

/// What an attribute is when the configuration leaves it out.
pub enum Presence {
    Required,
    Null,
    Default(Value),
    /// The value is computed from the other attributes' normalized values.
    Derived(fn(&Object) -> Value),
    /// The cloud chooses the value.
    ChosenByCloud,
    /// The cloud chooses the value, and the configuration cannot set it.
    Output,
}

/// What it takes to change an attribute.
#[derive(Clone, Copy, PartialEq)]
pub enum Change {
    InPlace,
    Restart,
    Replace,
    /// The value changes in place, but adding or removing it replaces the resource.
    Toggle,
}

pub fn optional(name: &'static str, kind: Kind, description: &'static str) -> Attribute {
    Attribute {
        name,
        kind,
        description,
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

pub fn required(name: &'static str, kind: Kind, description: &'static str) -> Attribute {
    Attribute { presence: Presence::Required, ..optional(name, kind, description) }
}

/// Declares an optional attribute whose value the cloud chooses if the configuration leaves it out.
pub fn optional_computed(name: &'static str, kind: Kind, description: &'static str) -> Attribute {
    Attribute { presence: Presence::ChosenByCloud, ..optional(name, kind, description) }
}

pub fn output(name: &'static str, kind: Kind, description: &'static str) -> Attribute {
    Attribute { presence: Presence::Output, ..optional(name, kind, description) }
}

impl Attribute {
    pub fn default_value(self, default: impl Into<Value>) -> Self {
        Self { presence: Presence::Default(default.into()), ..self }
    }

    pub fn derived(self, derive: fn(&Object) -> Value) -> Self {
        Self { presence: Presence::Derived(derive), ..self }
    }

    pub fn changed_by(self, change: Change) -> Self {
        Self { change, ..self }
    }

    pub fn requires_replace(self) -> Self {
        self.changed_by(Change::Replace)
    }

    pub fn requires_restart(self) -> Self {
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

    pub fn is_chosen_by_cloud(&self) -> bool {
        matches!(self.presence, Presence::ChosenByCloud | Presence::Output)
    }

    /// Returns whether the attribute is computed in Terraform's sense, which is that the provider may give it a value.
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

    /// Returns an object with exactly this schema's attributes, as Terraform requires.
    pub fn conform(&self, object: &Object) -> Object {
        self.attributes.iter().map(|attribute| (attribute.name.to_owned(), object[attribute.name].clone())).collect()
    }
}
