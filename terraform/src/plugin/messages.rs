//! The messages of Terraform's plugin protocol 6 that this provider needs, with only the fields that it uses. Calls
//! whose messages have the same layout share one type here.

use std::collections::BTreeMap;

use prost::Message;

#[derive(Clone, Message)]
pub struct DynamicValue {
    #[prost(bytes, tag = "1")]
    pub msgpack: Vec<u8>,
}

#[derive(Message)]
pub struct Diagnostic {
    /// The severity is 1 for an error, and 2 for a warning.
    #[prost(int32, tag = "1")]
    pub severity: i32,
    #[prost(string, tag = "2")]
    pub summary: String,
    #[prost(string, tag = "3")]
    pub detail: String,
    #[prost(message, optional, tag = "4")]
    pub attribute: Option<Path>,
}

/// The path of an attribute. It has one step, because only top-level attributes are reported.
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
    /// The nesting mode is 1 for a single block.
    #[prost(int32, tag = "3")]
    pub nesting: i32,
}

#[derive(Message)]
pub struct SchemasReply {
    #[prost(message, required, tag = "1")]
    pub provider: Schema,
    #[prost(btree_map = "string, message", tag = "2")]
    pub resources: BTreeMap<String, Schema>,
    #[prost(btree_map = "string, message", tag = "3")]
    pub data_sources: BTreeMap<String, Schema>,
}

/// A request to configure the provider, to validate a configuration, or to read a data source. In the request to
/// configure, `type_name` holds Terraform's version.
#[derive(Message)]
pub struct ConfigRequest {
    #[prost(string, tag = "1")]
    pub type_name: String,
    #[prost(message, required, tag = "2")]
    pub value: DynamicValue,
}

#[derive(Message)]
pub struct DiagnosticsReply {
    #[prost(message, repeated, tag = "1")]
    pub diagnostics: Vec<Diagnostic>,
}

#[derive(Message)]
pub struct StateReply {
    #[prost(message, optional, tag = "1")]
    pub state: Option<DynamicValue>,
    #[prost(message, repeated, tag = "2")]
    pub diagnostics: Vec<Diagnostic>,
    /// Only the reply to `ReadResource` has this field.
    #[prost(bytes, tag = "3")]
    pub private: Vec<u8>,
}

#[derive(Message)]
pub struct UpgradeRequest {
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

/// A request to read a resource, or a resource that has been imported.
#[derive(Message)]
pub struct Instance {
    #[prost(string, tag = "1")]
    pub type_name: String,
    #[prost(message, required, tag = "2")]
    pub state: DynamicValue,
    #[prost(bytes, tag = "3")]
    pub private: Vec<u8>,
}

/// A request to plan or to apply a change.
#[derive(Message)]
pub struct ChangeRequest {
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
pub struct PlanReply {
    #[prost(message, optional, tag = "1")]
    pub state: Option<DynamicValue>,
    #[prost(message, repeated, tag = "2")]
    pub requires_replace: Vec<Path>,
    #[prost(message, repeated, tag = "4")]
    pub diagnostics: Vec<Diagnostic>,
}

#[derive(Message)]
pub struct ApplyReply {
    #[prost(message, required, tag = "1")]
    pub state: DynamicValue,
    #[prost(message, repeated, tag = "3")]
    pub diagnostics: Vec<Diagnostic>,
}

#[derive(Message)]
pub struct ImportRequest {
    #[prost(string, tag = "1")]
    pub type_name: String,
    #[prost(string, tag = "2")]
    pub id: String,
}

#[derive(Message)]
pub struct ImportReply {
    #[prost(message, optional, tag = "1")]
    pub instance: Option<Instance>,
    #[prost(message, repeated, tag = "2")]
    pub diagnostics: Vec<Diagnostic>,
}
