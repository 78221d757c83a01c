//! The reference page of one API group: its kinds, and then each type that they consist of.

use super::table;
use ashlar_api::{
    Served, legacy,
    schema::{Definition, Field, Type, Types},
};

/// One row for each kind, with a link to its section in `page`.
pub fn kinds_table(kinds: &[&Served], page: &str) -> String {
    let types = Served::types(kinds.iter().copied());
    let row = |served: &&Served| {
        let kind = &served.resource.kind;
        [link(kind, page), served.resource.version.clone(), types.get(&served.type_name).unwrap().description()]
    };
    table(["Kind", "Version", "Description"], kinds.iter().map(row))
}

pub fn page(group: &str, kinds: &[&Served]) -> String {
    let types = Served::types(kinds.iter().copied());
    let mut page = format!("# {group}\n\n[The index](README.md) explains how to read this page.\n\n");
    page += &kinds_table(kinds, "");
    page += "## Kinds\n\n";
    for served in kinds {
        page += &kind_section(served, &types);
    }
    page += "## Types\n\n";
    for (name, definition) in types.all() {
        // schemars numbers the types that share a name.
        assert!(!name.ends_with(|last: char| last.is_ascii_digit()), "{group} has two types named like {name}");
        if kinds.iter().all(|served| served.type_name != name) {
            page += &type_section(name, definition, &types);
        }
    }
    page
}

fn kind_section(served: &Served, types: &Types) -> String {
    let kind = &served.resource.kind;
    let definition = types.get(&served.type_name).unwrap();
    let crd = served.crd().spec;
    let names = [crd.names.plural].into_iter().chain(crd.names.short_names.into_iter().flatten());
    let mut section = format!("### {kind}\n\n{}\n\n", definition.description());
    section += &format!("- `apiVersion`: `{}`\n", served.resource.api_version);
    if served.has_legacy_version() {
        section += &format!("- Also served as `{}`, with [the same fields](../v1alpha1.md)\n", legacy::API_VERSION);
    }
    section += &format!("- Scope: {}\n", if crd.scope == "Namespaced" { "namespaced" } else { "cluster-wide" });
    section += &format!("- Names for `kubectl`: `{}`\n", names.collect::<Vec<_>>().join("`, `"));
    for part in definition.fields() {
        section += &format!("- `{}`: {}\n", part.name, type_text(&part.r#type));
    }
    section + "\n"
}

fn type_section(name: &str, definition: Definition, types: &Types) -> String {
    let is_user = |(_, other): &(&str, Definition)| other.fields().iter().any(|field| refers_to(&field.r#type, name));
    let users: Vec<_> = types
        .all()
        .into_iter()
        .filter(is_user)
        .map(|(user, _)| link(user.strip_prefix("Legacy").filter(|kind| *kind == "OpsRequest").unwrap_or(user), ""))
        .collect();
    let introduction = format!("{} Used in {}.", definition.description(), users.join(", "));
    let mut section = format!("### {name}\n\n{}\n\n", introduction.trim_start());

    let variants = definition.variants();
    if !variants.is_empty() {
        let rows = variants.into_iter().map(|variant| [format!("`{}`", variant.value), variant.description]);
        section += &table(["Value", "Meaning"], rows);
    }
    let fields = definition.fields();
    if !fields.is_empty() {
        section += &table(["Field", "Type", "Default", "Description"], fields.into_iter().map(field_row));
    }
    section
}

fn field_row(field: Field) -> [String; 4] {
    let default = match field.default {
        Some(value) => format!("`{value}`"),
        None if field.is_required => "required".into(),
        None => String::new(),
    };
    [format!("`{}`", field.name), type_text(&field.r#type), default, field.description]
}

fn refers_to(r#type: &Type, name: &str) -> bool {
    match r#type {
        Type::Own(own) => *own == name,
        Type::List(inner) | Type::Map(inner) => refers_to(inner, name),
        Type::Kubernetes(_) | Type::Plain(_) => false,
    }
}

fn type_text(r#type: &Type) -> String {
    match r#type {
        Type::Own(name) => link(name, ""),
        Type::List(inner) => format!("list of {}", type_text(inner)),
        Type::Map(inner) => format!("map of {}", type_text(inner)),
        Type::Plain(name) => (*name).into(),
        Type::Kubernetes(full_name) => match full_name.rsplit('.').next().unwrap() {
            "IntOrString" => "integer or string".into(),
            "Quantity" => "quantity".into(),
            "Time" => "time".into(),
            name => format!("Kubernetes `{name}`"),
        },
    }
}

fn link(name: &str, page: &str) -> String {
    format!("[{name}]({page}#{})", name.to_lowercase())
}
