//! Generates the pages under `docs/reference`, and tests that the checked-in ones are current.
//!
//! `UPDATE_EXPECT=1 cargo test -p ashlar-planner` rewrites them.

mod annotations;
mod groups;
mod reasons;
mod schemas;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use ashlar_api::Served;
use ashlar_planner::served;
use expect_test::expect_file;

const GENERATED: &str =
    "<!-- Generated from crates/api by `UPDATE_EXPECT=1 cargo test -p ashlar-planner`. Do not edit. -->";

fn docs_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs")
}

/// A Markdown table, followed by an empty line.
fn table<const N: usize>(head: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut text = format!("| {} |\n|{}\n", head.join(" | "), "---|".repeat(N));
    for row in rows {
        text += &format!("| {} |\n", row.map(|cell| cell.replace('|', "\\|")).join(" | "));
    }
    text + "\n"
}

fn index(groups: &BTreeMap<&str, Vec<&Served>>) -> String {
    let mut page = String::from(
        "# API reference

These pages describe every field of the kinds that Ashlar serves. `kubectl explain` shows the same descriptions, as in
`kubectl explain cluster.spec.componentSpecs`. [Annotations and labels](annotations.md) have a page of their own.

- An empty string, list or map means the same as a field that is left out, unless its description says otherwise.
- The column Default shows `required`, or the value that the API server fills in. A description names any default that
  the operator applies. A boolean is false unless it is set or its description says otherwise.
- Ashlar accepts manifests that were written for KubeBlocks and for RabbitMQ's topology operator. It stores some of their
  fields without acting on them, and their descriptions say so.
- The fields inside Kubernetes' own types, such as `PodSpec`, are described in Kubernetes' reference.
- In a name that starts with `COMPONENT`, such as `COMPONENT-account-NAME`, that word stands for the Component's full name:
  the Cluster's name, a dash, and the component's name.

",
    );
    for (group, kinds) in groups {
        page += &format!("## [{group}]({group}.md)\n\n");
        page += &groups::kinds_table(kinds, &format!("{group}.md"));
    }
    page
}

/// The text of each page, by its file name.
fn pages() -> BTreeMap<String, String> {
    let kinds = served();
    let mut groups = BTreeMap::<&str, Vec<&Served>>::new();
    for kind in &kinds {
        groups.entry(&kind.resource.group).or_default().push(kind);
    }
    let mut pages =
        BTreeMap::from([("README.md".into(), index(&groups)), ("annotations.md".into(), annotations::page())]);
    pages.extend(groups.iter().map(|(group, kinds)| (format!("{group}.md"), groups::page(group, kinds))));
    pages
}

#[test]
fn the_reference_pages_are_current() {
    let folder = docs_folder().join("reference");
    let pages = pages();
    for (name, text) in &pages {
        expect_file![folder.join(name)].assert_eq(&format!("{GENERATED}\n\n{}\n", text.trim_end()));
    }
    let files = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap());
    let generated = files.filter(|file| fs::read_to_string(file.path()).is_ok_and(|text| text.starts_with(GENERATED)));
    let names: BTreeSet<_> = generated.map(|file| file.file_name().into_string().unwrap()).collect();
    assert_eq!(names, pages.into_keys().collect(), "delete the pages that are no longer generated");
}
