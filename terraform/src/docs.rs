//! Generates the reference pages in `terraform/docs` from the schemas, in the layout that the registries expect.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use crate::kind::Kind;
use crate::schema::{Attribute, Change, Presence, Schema};
use crate::value::Value;
use crate::{data, resources, session};

/// Returns an attribute's description, followed by a sentence for each rule in its declaration.
pub fn describe_attribute(attribute: &Attribute) -> String {
    let mut sentences = vec![attribute.description.to_owned()];
    if let Kind::Choice(choices) = attribute.kind {
        sentences.push(format!("One of `{}`.", choices.join("`, `")));
    }
    if let Presence::Default(default) = &attribute.presence {
        let default = match attribute.kind.format(default.clone()) {
            Value::Bool(flag) => flag.to_string(),
            Value::Int(number) => number.to_string(),
            other => other.text().to_owned(),
        };
        sentences.push(format!("Defaults to `{default}`."));
    }
    if let Some(other) = attribute.needs {
        sentences.push(format!("Requires `{other}`."));
    }
    if let Some(other) = attribute.excludes {
        sentences.push(format!("Conflicts with `{other}`."));
    }
    if attribute.only_grows {
        sentences.push("It can only grow.".to_owned());
    }
    let on_change = match attribute.change {
        Change::InPlace => None,
        Change::Restart => Some("Changing it restarts a running VM."),
        Change::Replace if attribute.guards_data => Some("It cannot be changed."),
        Change::Toggle if attribute.guards_data => Some("It cannot be added or removed."),
        Change::Replace => Some("Changing it replaces the resource."),
        Change::Toggle => Some("Adding or removing it replaces the resource."),
    };
    sentences.extend(on_change.map(String::from));
    if attribute.is_unreadable {
        sentences.push("A refresh or an import cannot read it from the cloud.".to_owned());
    }
    sentences.join(" ")
}

fn type_name(terraform_type: &serde_json::Value) -> String {
    let capitalize = |name: &str| name[..1].to_uppercase() + &name[1..];
    match (terraform_type.as_str(), terraform_type[0].as_str()) {
        (Some("bool"), _) => "Boolean".to_owned(),
        (Some(name), _) | (_, Some(name @ "object")) => capitalize(name),
        (_, outer) => format!("{} of {}", capitalize(outer.unwrap_or("any")), type_name(&terraform_type[1])),
    }
}

fn render_attribute(attribute: &Attribute, indent: &str) -> String {
    let (kind, fields) = match &attribute.kind {
        Kind::Record(fields) => ("Block".to_owned(), &fields[..]),
        Kind::List(item) if matches!(**item, Kind::Record(_)) => ("List of Object".to_owned(), item.fields()),
        other => (type_name(&other.terraform_type()), &[][..]),
    };
    let secrecy = if attribute.is_sensitive { ", Sensitive" } else { "" };
    let fields: String = fields.iter().map(|field| render_attribute(field, "  ")).collect();
    format!("{indent}- `{}` ({kind}{secrecy}) {}\n{fields}", attribute.name, describe_attribute(attribute))
}

fn render_page(title: &str, schema: &Schema) -> String {
    let Schema { description, example, .. } = schema;
    let mut page = format!(
        "---\npage_title: \"{title}\"\ndescription: |-\n  {description}\n---\n\n# {title}\n\n{description}\n\n\
         ## Example Usage\n\n```terraform\n{example}```\n\n## Schema\n"
    );
    let section_of = |attribute: &Attribute| match attribute.presence {
        Presence::Required => "Required",
        Presence::Output => "Read-Only",
        _ => "Optional",
    };
    for section in ["Required", "Optional", "Read-Only"] {
        let entries: String = schema
            .attributes
            .iter()
            .filter(|attribute| section_of(attribute) == section)
            .map(|attribute| render_attribute(attribute, ""))
            .collect();
        if !entries.is_empty() {
            page += &format!("\n### {section}\n\n{entries}");
        }
    }
    page
}

/// Returns the path and the text of each page.
fn pages() -> Vec<(String, String)> {
    let mut pages = vec![("index.md".to_owned(), render_page("gpucloud Provider", &session::schema()))];
    for resource in resources::all() {
        let name = resource.schema.type_name();
        let import_id = resource.api.import_id_format();
        let page = render_page(&format!("{name} (Resource)"), &resource.schema);
        let import = format!("\n## Import\n\n```shell\nterraform import {name}.example {import_id}\n```\n");
        pages.push((format!("resources/{}.md", resource.schema.name), page + &import));
    }
    for source in data::all() {
        let page = render_page(&format!("{} (Data Source)", source.schema.type_name()), &source.schema);
        pages.push((format!("data-sources/{}.md", source.schema.name), page));
    }
    pages
}

pub fn write(directory: &Path) -> Result<()> {
    for (name, page) in pages() {
        let path = directory.join(name);
        let written = fs::create_dir_all(path.parent().unwrap_or(directory)).and_then(|()| fs::write(&path, page));
        written.with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_committed_pages_are_current() {
        for (name, page) in pages() {
            let committed = fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("docs").join(&name));
            assert!(
                committed.is_ok_and(|text| text == page),
                "{name}: run `terraform-provider-gpucloud docs terraform/docs`"
            );
        }
    }
}
