//! Generates the rules of the operator's ClusterRole in the chart, and compares them with those that are checked in.

use std::{collections::BTreeMap, fmt::Write};

use ashlar_planner::{
    Family,
    rbac::{Target, permissions},
};

const TEMPLATE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../charts/ashlar/templates/rbac.yaml");

/// One rule for each API group and set of verbs.
fn rules(family: Family, is_included: impl Fn(&Target) -> bool) -> String {
    let mut rules = BTreeMap::<_, Vec<String>>::new();
    for (target, verbs) in permissions(family).into_iter().filter(|(target, _)| is_included(target)) {
        let resource = target.kind.resource();
        let name =
            [Some(resource.plural.as_str()), target.subresource].into_iter().flatten().collect::<Vec<_>>().join("/");
        rules.entry((resource.group, Vec::from_iter(verbs))).or_default().push(name);
    }
    let mut text = String::new();
    for ((group, verbs), mut resources) in rules {
        resources.sort();
        writeln!(text, "  - apiGroups: [{group:?}]\n    resources:").unwrap();
        resources.iter().for_each(|resource| writeln!(text, "      - {resource}").unwrap());
        writeln!(text, "    verbs: [{}]", verbs.join(", ")).unwrap();
    }
    text
}

#[test]
fn the_chart_grants_what_the_controllers_declare() {
    let clusters = permissions(Family::Clusters);
    for (target, verbs) in permissions(Family::Topology) {
        assert!(target.kind.is_namespaced(), "the chart has no place for {target:?}");
        assert!(clusters.get(&target).is_none_or(|granted| granted.is_superset(&verbs)), "{target:?}");
    }
    let mut template = std::fs::read_to_string(TEMPLATE).unwrap();
    for (name, rules) in [
        ("clusters, cluster-wide", rules(Family::Clusters, |target| !target.kind.is_namespaced())),
        ("clusters, namespaced", rules(Family::Clusters, |target| target.kind.is_namespaced())),
        ("topology, shared with clusters", rules(Family::Topology, |target| clusters.contains_key(target))),
        ("topology", rules(Family::Topology, |target| !clusters.contains_key(target))),
    ] {
        let marker = format!("  # BEGIN {name}\n");
        let start = template.find(&marker).unwrap() + marker.len();
        let end = start + template[start..].find("  # END\n").unwrap();
        template.replace_range(start..end, &rules);
    }
    expect_test::expect_file![TEMPLATE].assert_eq(&template);
}
