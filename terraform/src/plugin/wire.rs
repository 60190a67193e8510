//! From schemas, values and failures to the protocol's messages.

use gpucloud_common::text::printable;
use tonic::{Code, Status};

use super::messages::{self, Block, Diagnostic, DynamicValue, Name, NestedBlock, Path};
use crate::docs;
use crate::kind::Kind;
use crate::meaning::Fault;
use crate::schema::{Attribute, Presence, Schema};
use crate::value::{Object, Value};

/// The flags whose attributes have other names.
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
    pub fn of(object: Option<Object>) -> Self {
        Self { msgpack: Value::from(object).to_msgpack() }
    }

    /// `None` for null.
    pub fn object(&self) -> Option<Object> {
        Value::from_msgpack(&self.msgpack)?.into_object()
    }
}

impl Path {
    pub fn to(attribute: &str) -> Self {
        Self { step: Name { name: attribute.to_owned() } }
    }
}

/// The cloud's messages name gcloudctl's flags. Here they are attributes, except in a quoted command.
fn in_our_words(message: &str) -> String {
    let word = |word: &str| match word.strip_prefix("--") {
        Some(flag) if flag.starts_with(|c: char| c.is_ascii_lowercase()) => {
            let flag = flag.replace('-', "_");
            let (name, rest) = flag.split_at(flag.find([',', '.', ';', ':']).unwrap_or(flag.len()));
            format!("{}{rest}", RENAMED.iter().find(|(old, _)| *old == name).map_or(name, |(_, new)| new))
        }
        _ => word.to_owned(),
    };
    let part = |(position, part): (usize, &str)| match position % 2 {
        0 => part.split(' ').map(word).collect::<Vec<_>>().join(" "),
        _ => part.to_owned(),
    };
    printable(message).split('`').enumerate().map(part).collect::<Vec<_>>().join("`")
}

impl Diagnostic {
    pub fn failure(summary: String, failure: &Status) -> Self {
        let advice =
            if failure.code() == Code::AlreadyExists { "\n\nTo manage one that exists, import it." } else { "" };
        Self { severity: 1, summary, detail: in_our_words(failure.message()) + advice, attribute: None }
    }

    pub fn fault((name, cause): Fault) -> Self {
        Self { attribute: Some(Path::to(name)), ..Self::failure(format!("Invalid {name}"), &cause.into()) }
    }

    pub fn warning(text: String) -> Self {
        Self { severity: 2, summary: in_our_words(&text), ..Self::default() }
    }
}

fn block(attributes: &[Attribute], description: &str) -> Block {
    let mut block = Block { description: description.to_owned(), is_markdown: true, ..Block::default() };
    for it in attributes {
        let (name, required) = (it.name.to_owned(), matches!(it.presence, Presence::Required));
        match &it.kind {
            Kind::Record(fields) => {
                block.blocks.push(NestedBlock { name, block: self::block(fields, it.about), nesting: 1 })
            }
            kind => block.attributes.push(messages::Attribute {
                name,
                type_json: kind.terraform_type().to_string(),
                description: docs::description(it),
                required,
                optional: !required && !it.is_output(),
                computed: it.is_computed(),
                sensitive: it.is_sensitive,
                is_markdown: true,
            }),
        }
    }
    block
}

pub fn schema(schema: &Schema) -> (String, messages::Schema) {
    (schema.type_name(), messages::Schema { block: block(&schema.attributes, schema.about) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_become_attributes_except_in_commands() {
        let message = "over its --max-price; drop --share, or run `gcloudctl vm start a --for-files` -- or not";
        let expected = "over its max_price; drop shares, or run `gcloudctl vm start a --for-files` -- or not";
        assert_eq!(in_our_words(message), expected);
    }
}
