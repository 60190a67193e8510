//! The reference pages, in the layout that the registries expect.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use crate::kind::Kind;
use crate::schema::{Attribute, Change, Presence, Schema};
use crate::value::Value;
use crate::{data, resources, session};

/// With all that its declaration implies.
pub fn description(it: &Attribute) -> String {
    let default = match &it.presence {
        Presence::Default(default) => match it.kind.spelled(default.clone()) {
            Value::Bool(flag) => Some(flag.to_string()),
            Value::Int(number) => Some(number.to_string()),
            other => Some(other.text().to_owned()),
        },
        _ => None,
    };
    let change = match it.change {
        Change::InPlace => None,
        Change::Restart => Some("A change restarts a running VM."),
        Change::Replace if it.guards_data => Some("It cannot be changed."),
        Change::Toggle if it.guards_data => Some("It cannot be added or removed."),
        Change::Replace => Some("A change replaces the resource."),
        Change::Toggle => Some("Adding or removing it replaces the resource."),
    };
    let notes = [
        Some(it.about.to_owned()),
        if let Kind::Choice(choices) = it.kind { Some(format!("One of `{}`.", choices.join("`, `"))) } else { None },
        default.map(|default| format!("The default is `{default}`.")),
        it.needs.map(|other| format!("It needs `{other}`.")),
        it.excludes.map(|other| format!("It does not go with `{other}`.")),
        it.only_grows.then(|| "It can only grow.".to_owned()),
        change.map(String::from),
        it.is_unreadable.then(|| "A refresh or an import does not read it.".to_owned()),
    ];
    notes.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

fn type_name(terraform_type: &serde_json::Value) -> String {
    let word = |name: &str| name[..1].to_uppercase() + &name[1..];
    match (terraform_type.as_str(), terraform_type[0].as_str()) {
        (Some("bool"), _) => "Boolean".to_owned(),
        (Some(name), _) | (_, Some(name @ "object")) => word(name),
        (_, outer) => format!("{} of {}", word(outer.unwrap_or("any")), type_name(&terraform_type[1])),
    }
}

fn entry(attribute: &Attribute, indent: &str) -> String {
    let (kind, fields) = match &attribute.kind {
        Kind::Record(fields) => ("Block".to_owned(), &fields[..]),
        Kind::List(item) if matches!(**item, Kind::Record(_)) => ("List of Object".to_owned(), item.fields()),
        other => (type_name(&other.terraform_type()), &[][..]),
    };
    let secrecy = if attribute.is_sensitive { ", Sensitive" } else { "" };
    let fields: String = fields.iter().map(|field| entry(field, "  ")).collect();
    format!("{indent}- `{}` ({kind}{secrecy}) {}\n{fields}", attribute.name, description(attribute))
}

fn page(title: &str, schema: &Schema) -> String {
    let Schema { about, example, .. } = schema;
    let mut page = format!(
        "---\npage_title: \"{title}\"\ndescription: |-\n  {about}\n---\n\n# {title}\n\n{about}\n\n\
         ## Example Usage\n\n```terraform\n{example}```\n\n## Schema\n"
    );
    let section_of = |it: &Attribute| match it.presence {
        Presence::Required => "Required",
        Presence::Output => "Read-Only",
        _ => "Optional",
    };
    for section in ["Required", "Optional", "Read-Only"] {
        let entries: String =
            schema.attributes.iter().filter(|it| section_of(it) == section).map(|it| entry(it, "")).collect();
        if !entries.is_empty() {
            page += &format!("\n### {section}\n\n{entries}");
        }
    }
    page
}

/// Each with its path.
fn pages() -> Vec<(String, String)> {
    let resources = resources::all().into_iter().map(|it| {
        let (name, form) = (it.schema.type_name(), it.calls.import_form());
        let import = format!("\n## Import\n\n```shell\nterraform import {name}.example {form}\n```\n");
        (format!("resources/{}.md", it.schema.name), page(&format!("{name} (Resource)"), &it.schema) + &import)
    });
    let sources = data::all().into_iter().map(|it| {
        (
            format!("data-sources/{}.md", it.schema.name),
            page(&format!("{} (Data Source)", it.schema.type_name()), &it.schema),
        )
    });
    [("index.md".to_owned(), page("gpucloud Provider", &session::schema()))]
        .into_iter()
        .chain(resources)
        .chain(sources)
        .collect()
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
                committed.is_ok_and(|it| it == page),
                "{name}: run `terraform-provider-gpucloud docs terraform/docs`"
            );
        }
    }
}
