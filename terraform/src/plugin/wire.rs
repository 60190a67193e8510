//! Converts schemas, values and errors to the plugin protocol's messages.

use gpucloud_common::text::printable;
use tonic::{Code, Status};

use super::messages::{self, Block, Diagnostic, DynamicValue, Name, NestedBlock, Path};
use crate::docs;
use crate::kind::Kind;
use crate::normalize::AttributeError;
use crate::schema::{Attribute, Presence, Schema};
use crate::value::{Object, Value};

/// The gcloudctl flags whose attributes have other names.
const RENAMED: [(&str, &str); 7] = [
    ("publish", "ports"),
    ("share", "shares"),
    ("label", "labels"),
    ("node_label", "node_labels"),
    ("taint", "taints"),
    ("ssh_key", "ssh_keys"),
    ("rate", "requests_per_second"),
];

impl DynamicValue {
    pub fn encode(object: Option<Object>) -> Self {
        Self { msgpack: Value::from(object).to_msgpack() }
    }

    /// Decodes the value as an object. Returns `None` for null.
    pub fn object(&self) -> Option<Object> {
        Value::from_msgpack(&self.msgpack)?.into_object()
    }
}

impl Path {
    pub fn to(attribute: &str) -> Self {
        Self { step: Name { name: attribute.to_owned() } }
    }
}

/// Rewrites the gcloudctl flags in a message from the cloud as attribute names. Commands in backticks are left alone.
fn flags_to_attributes(message: &str) -> String {
    let mut parts = Vec::new();
    for (index, part) in printable(message).split('`').enumerate() {
        let is_command = index % 2 == 1;
        if is_command {
            parts.push(part.to_owned());
        } else {
            parts.push(part.split(' ').map(flag_to_attribute).collect::<Vec<_>>().join(" "));
        }
    }
    parts.join("`")
}

/// Rewrites `--max-price,` as `max_price,`. Any other word is returned unchanged.
fn flag_to_attribute(word: &str) -> String {
    let flag = match word.strip_prefix("--") {
        Some(flag) if flag.starts_with(|first: char| first.is_ascii_lowercase()) => flag.replace('-', "_"),
        _ => return word.to_owned(),
    };
    let (name, punctuation) = flag.split_at(flag.find([',', '.', ';', ':']).unwrap_or(flag.len()));
    let name = RENAMED.iter().find(|(old, _)| *old == name).map_or(name, |(_, new)| new);
    format!("{name}{punctuation}")
}

impl Diagnostic {
    pub fn failure(summary: String, failure: &Status) -> Self {
        let advice = if failure.code() == Code::AlreadyExists {
            "\n\nTo manage the existing resource with Terraform, import it."
        } else {
            ""
        };
        Self { severity: 1, summary, detail: flags_to_attributes(failure.message()) + advice, attribute: None }
    }

    pub fn attribute_error((name, cause): AttributeError) -> Self {
        Self { attribute: Some(Path::to(name)), ..Self::failure(format!("Invalid {name}"), &cause.into()) }
    }

    pub fn warning(text: String) -> Self {
        Self { severity: 2, summary: flags_to_attributes(&text), ..Self::default() }
    }
}

fn block(attributes: &[Attribute], description: &str) -> Block {
    let mut block = Block { description: description.to_owned(), is_markdown: true, ..Block::default() };
    for attribute in attributes {
        let name = attribute.name.to_owned();
        let required = matches!(attribute.presence, Presence::Required);
        match &attribute.kind {
            Kind::Record(fields) => {
                block.blocks.push(NestedBlock { name, block: self::block(fields, attribute.description), nesting: 1 })
            }
            kind => block.attributes.push(messages::Attribute {
                name,
                type_json: kind.terraform_type().to_string(),
                description: docs::describe_attribute(attribute),
                required,
                optional: !required && !attribute.is_output(),
                computed: attribute.is_computed(),
                sensitive: attribute.is_sensitive,
                is_markdown: true,
            }),
        }
    }
    block
}

pub fn schema(schema: &Schema) -> (String, messages::Schema) {
    (schema.type_name(), messages::Schema { block: block(&schema.attributes, schema.description) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_become_attributes_except_in_commands() {
        let message = "over its --max-price; drop --share, or run `gcloudctl vm start a --for-files` -- or not";
        let expected = "over its max_price; drop shares, or run `gcloudctl vm start a --for-files` -- or not";
        assert_eq!(flags_to_attributes(message), expected);
    }
}
