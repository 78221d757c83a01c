//! The reference page of annotations and labels, from the tables in [`ashlar_api::keys`].

use super::table;
use ashlar_api::keys::{Audience, KeyInfo, ValueType, annotation, label};

pub fn page() -> String {
    let mut page = String::from(
        "# Annotations and labels

Ashlar checks the keys under `ashlar.dev/` on its own kinds. It reports a key that is unknown, is on the wrong kind or has
an invalid value, and does not act on a new object that has one. `ashlar check` finds the same mistakes in manifests. Keys
under other domains are not checked. A boolean is the string `\"true\"` or `\"false\"`, in any case.

",
    );
    page += "## Annotations that you set\n\n";
    page += &annotations_table(Audience::User);
    page += "## Annotations that authors of definitions set\n\n";
    page += &annotations_table(Audience::Author);
    page += "## Annotations that Ashlar sets for you to read\n\n";
    page += &annotations_table(Audience::Informational);
    page += "## Labels that you set\n\n";
    page += &labels_table(Audience::User);
    page += "## Labels that Ashlar sets\n\nUse these in selectors.\n\n";
    page += &labels_table(Audience::Informational);
    page += "## Keys that Ashlar keeps for itself\n\nDo not set, edit or rely on these.\n\n";
    for (title, keys) in [("Annotations", annotation::ALL), ("Labels", label::ALL)] {
        let keys: Vec<_> = sorted(keys, Audience::Internal).map(|info| info.key).collect();
        page += &format!("{title}: `{}`.\n\n", keys.join("`,\n`"));
    }
    page
}

fn sorted(keys: &[KeyInfo], audience: Audience) -> impl Iterator<Item = &KeyInfo> {
    let mut keys: Vec<_> = keys.iter().filter(|info| info.audience == audience).collect();
    keys.sort_by_key(|info| info.key);
    keys.into_iter()
}

fn annotations_table(audience: Audience) -> String {
    let row = |info: &KeyInfo| {
        [format!("`{}`", info.key), kinds_text(info.kinds), value_text(info.value_type).into(), meaning(info)]
    };
    table(["Key", "On", "Value", "Meaning"], sorted(annotation::ALL, audience).map(row))
}

fn labels_table(audience: Audience) -> String {
    table(["Key", "Meaning"], sorted(label::ALL, audience).map(|info| [format!("`{}`", info.key), meaning(info)]))
}

fn meaning(info: &KeyInfo) -> String {
    info.description.trim().into()
}

fn kinds_text(kinds: &[&str]) -> String {
    if kinds.is_empty() {
        return "any kind".into();
    }
    let names = kinds.iter().map(|kind| match *kind {
        "ComponentSpec" => "a component's `annotations` in a Cluster",
        "Topology" => "the `rabbitmq.com` kinds",
        kind => kind,
    });
    names.collect::<Vec<_>>().join(", ")
}

fn value_text(value_type: ValueType) -> &'static str {
    match value_type {
        ValueType::Text => "text",
        ValueType::Flag => "boolean",
        ValueType::Number => "whole number",
        ValueType::Name => "name of an object",
        ValueType::Namespaces => "namespaces separated by commas, or `*`",
        ValueType::Json => "JSON",
        ValueType::Durability => "`Preferred`, `Required` or `Asynchronous`",
    }
}

#[test]
fn every_key_is_on_the_page() {
    let page = page();
    for info in annotation::ALL.iter().chain(label::ALL) {
        assert!(page.contains(&format!("`{}`", info.key)), "the page has no section for {}", info.key);
    }
}
