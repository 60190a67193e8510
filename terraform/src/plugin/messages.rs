//! The messages of plugin protocol 6 that this provider needs, with only the fields that it uses.

use std::collections::BTreeMap;

use prost::Message;

#[derive(Clone, Message)]
pub struct DynamicValue {
    #[prost(bytes, tag = "1")]
    pub msgpack: Vec<u8>,
}

#[derive(Message)]
pub struct Diagnostic {
    /// 1 for an error, and 2 for a warning.
    #[prost(int32, tag = "1")]
    pub severity: i32,
    #[prost(string, tag = "2")]
    pub summary: String,
    #[prost(string, tag = "3")]
    pub detail: String,
    #[prost(message, optional, tag = "4")]
    pub attribute: Option<Path>,
}

/// With one step.
#[derive(Message)]
pub struct Path {
    #[prost(message, required, tag = "1")]
    pub step: Name,
}

#[derive(Message)]
pub struct Name {
    #[prost(string, tag = "1")]
    pub name: String,
}

#[derive(Message, PartialEq)]
pub struct Schema {
    #[prost(message, required, tag = "2")]
    pub block: Block,
}

#[derive(Message, PartialEq)]
pub struct Block {
    #[prost(message, repeated, tag = "2")]
    pub attributes: Vec<Attribute>,
    #[prost(message, repeated, tag = "3")]
    pub blocks: Vec<NestedBlock>,
    #[prost(string, tag = "4")]
    pub description: String,
    #[prost(bool, tag = "5")]
    pub is_markdown: bool,
}

#[derive(Message, PartialEq)]
pub struct Attribute {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub type_json: String,
    #[prost(string, tag = "3")]
    pub description: String,
    #[prost(bool, tag = "4")]
    pub required: bool,
    #[prost(bool, tag = "5")]
    pub optional: bool,
    #[prost(bool, tag = "6")]
    pub computed: bool,
    #[prost(bool, tag = "7")]
    pub sensitive: bool,
    #[prost(bool, tag = "8")]
    pub is_markdown: bool,
}

#[derive(Message, PartialEq)]
pub struct NestedBlock {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, required, tag = "2")]
    pub block: Block,
    /// 1 for a single one.
    #[prost(int32, tag = "3")]
    pub nesting: i32,
}

#[derive(Message)]
pub struct Schemas {
    #[prost(message, required, tag = "1")]
    pub provider: Schema,
    #[prost(btree_map = "string, message", tag = "2")]
    pub resources: BTreeMap<String, Schema>,
    #[prost(btree_map = "string, message", tag = "3")]
    pub data_sources: BTreeMap<String, Schema>,
}

/// The request to configure the provider, to validate or to read. The first has Terraform's version for a name.
#[derive(Message)]
pub struct Named {
    #[prost(string, tag = "1")]
    pub type_name: String,
    #[prost(message, required, tag = "2")]
    pub value: DynamicValue,
}

#[derive(Message)]
pub struct Verdict {
    #[prost(message, repeated, tag = "1")]
    pub diagnostics: Vec<Diagnostic>,
}

#[derive(Message)]
pub struct StateReply {
    #[prost(message, optional, tag = "1")]
    pub state: Option<DynamicValue>,
    #[prost(message, repeated, tag = "2")]
    pub diagnostics: Vec<Diagnostic>,
    /// Only for a resource that has been read.
    #[prost(bytes, tag = "3")]
    pub private: Vec<u8>,
}

#[derive(Message)]
pub struct Upgrade {
    #[prost(string, tag = "1")]
    pub type_name: String,
    #[prost(int64, tag = "2")]
    pub version: i64,
    #[prost(message, required, tag = "3")]
    pub raw: RawState,
}

#[derive(Message)]
pub struct RawState {
    #[prost(bytes, tag = "1")]
    pub json: Vec<u8>,
}

/// A resource to read, or one that has been imported.
#[derive(Message)]
pub struct Instance {
    #[prost(string, tag = "1")]
    pub type_name: String,
    #[prost(message, required, tag = "2")]
    pub state: DynamicValue,
    #[prost(bytes, tag = "3")]
    pub private: Vec<u8>,
}

/// To plan, or to apply.
#[derive(Message)]
pub struct Transition {
    #[prost(string, tag = "1")]
    pub type_name: String,
    #[prost(message, required, tag = "2")]
    pub prior: DynamicValue,
    #[prost(message, required, tag = "3")]
    pub next: DynamicValue,
    #[prost(message, required, tag = "4")]
    pub config: DynamicValue,
    #[prost(bytes, tag = "5")]
    pub private: Vec<u8>,
}

#[derive(Message)]
pub struct Planned {
    #[prost(message, optional, tag = "1")]
    pub state: Option<DynamicValue>,
    #[prost(message, repeated, tag = "2")]
    pub requires_replace: Vec<Path>,
    #[prost(message, repeated, tag = "4")]
    pub diagnostics: Vec<Diagnostic>,
}

#[derive(Message)]
pub struct Applied {
    #[prost(message, required, tag = "1")]
    pub state: DynamicValue,
    #[prost(message, repeated, tag = "3")]
    pub diagnostics: Vec<Diagnostic>,
}

#[derive(Message)]
pub struct Import {
    #[prost(string, tag = "1")]
    pub type_name: String,
    #[prost(string, tag = "2")]
    pub id: String,
}

#[derive(Message)]
pub struct Imported {
    #[prost(message, optional, tag = "1")]
    pub instance: Option<Instance>,
    #[prost(message, repeated, tag = "2")]
    pub diagnostics: Vec<Diagnostic>,
}
