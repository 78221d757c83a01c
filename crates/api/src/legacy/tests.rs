use serde_json::{Value, json};

use super::{successors::*, *};
use crate::Cluster;

fn read(spec: Value) -> Cluster {
    let mut spec = spec;
    spec.as_object_mut().unwrap().entry("terminationPolicy").or_insert("Delete".into());
    let mut cluster = Cluster::new("db", serde_json::from_value(spec).unwrap());
    cluster.read_legacy_fields();
    cluster
}

fn spec_of(cluster: &Cluster) -> Value {
    serde_json::to_value(&cluster.spec).unwrap()
}

fn remarked(cluster: &Cluster) -> Vec<&str> {
    cluster.legacy_remarks().iter().map(|remark| remark.field.as_str()).collect()
}

fn redis() -> Value {
    json!({
        "clusterDefinitionRef": "redis", "clusterVersionRef": "redis-7.0.6", "tolerations": [{"key": "data"}],
        "componentSpecs": [
            {"name": "watch", "componentDefRef": "redis-sentinel", "replicas": 3},
            {"name": "cache", "componentDefRef": "redis", "monitor": false, "enabledLogs": ["running"]},
        ],
    })
}

#[test]
fn parts_become_definitions_whatever_the_components_are_named() {
    let cluster = read(redis());
    let expected = json!({
        "terminationPolicy": "Delete", "connectionCredential": {"componentName": "cache"},
        "schedulingPolicy": {"tolerations": [{"key": "data"}]},
        "componentSpecs": [
            {"name": "watch", "componentDef": "redis-sentinel-7", "serviceVersion": "7.0.6", "replicas": 3},
            {"name": "cache", "componentDef": "redis-7", "serviceVersion": "7.0.6", "replicas": 1, "disableExporter": true},
        ],
    });
    assert_eq!(spec_of(&cluster), expected);
    assert_eq!(remarked(&cluster), ["spec.componentSpecs[1].enabledLogs"]);
    assert_eq!(spec_of(&read(expected.clone())), expected);
}

#[test]
fn a_version_that_a_component_overrides_is_named() {
    let mut spec = redis();
    spec["componentSpecs"][0]["serviceVersion"] = "7.0.6".into();
    spec["componentSpecs"][1] = json!({"name": "cache", "componentDefRef": "redis", "serviceVersion": "7.2.7"});
    let cluster = read(spec);
    assert_eq!(cluster.spec.component_specs[1].settings.service_version, "7.2.7");
    assert_eq!(remarked(&cluster), ["spec.clusterVersionRef"]);
}

#[test]
fn another_add_ons_part_never_becomes_a_built_in_engine() {
    let components = json!([{"name": "mysql", "componentDefRef": "mysql"}]);
    let cluster = read(json!({"clusterDefinitionRef": "polardbx", "componentSpecs": components}));
    assert_eq!((&*cluster.spec.cluster_def, &*cluster.spec.component_specs[0].component_def), ("polardbx", ""));
    assert_eq!(cluster.spec.connection_credential, None);
}

#[test]
fn a_cluster_without_components_gets_one_of_its_own_size() {
    let size =
        json!({"clusterDefinitionRef": "mysql", "replicas": 2, "resources": {"cpu": "1"}, "storage": {"size": "5Gi"}});
    let component = &spec_of(&read(size))["componentSpecs"][0];
    assert_eq!((&component["replicas"], &component["resources"]), (&json!(2), &json!({"limits": {"cpu": "1"}})));
    assert_eq!(component["volumeClaimTemplates"][0]["spec"]["resources"]["requests"]["storage"], "5Gi");
}

#[test]
fn a_components_affinity_replaces_the_clusters() {
    let mut spec = redis();
    spec["affinity"] = json!({"nodeLabels": {"disk": "ssd,nvme"}, "topologyKeys": ["kubernetes.io/hostname"]});
    spec["componentSpecs"][1]["affinity"] = json!({"podAntiAffinity": "Required", "topologyKeys": ["rack"]});
    let spec = spec_of(&read(spec));
    let [common, own] = [0, 1].map(|index| &spec["componentSpecs"][index]["schedulingPolicy"]);
    let required = "requiredDuringSchedulingIgnoredDuringExecution";
    let nodes = &common["affinity"]["nodeAffinity"][required]["nodeSelectorTerms"][0]["matchExpressions"];
    assert_eq!(nodes, &json!([{"key": "disk", "operator": "In", "values": ["ssd", "nvme"]}]));
    assert!(common["affinity"]["podAntiAffinity"].is_null() && own["affinity"]["nodeAffinity"].is_null());
    assert_eq!(own["affinity"]["podAntiAffinity"][required][0]["topologyKey"], "rack");
    assert_eq!(own["topologySpreadConstraints"][0]["whenUnsatisfiable"], "DoNotSchedule");
    assert_eq!(own["tolerations"], common["tolerations"]);
}

#[test]
fn an_edit_changes_only_its_own_field_in_what_is_stored() {
    let template = json!({"componentDef": "redis-cluster", "monitor": true, "replicas": 1});
    let mut spec = redis();
    spec["shardingSpecs"] = json!([{"name": "shard", "shards": 3, "template": template}]);
    let cluster = read(spec);
    let mut edited = cluster.clone();
    edited.spec.component_specs[1].settings.service_version = "7.2.7".into();
    edited.spec.shardings[0].shards = 4;
    let [before, after] = cluster.with_edit_as_stored(&edited);
    let mut expected = spec_of(&before);
    expected["componentSpecs"][1]["serviceVersion"] = "7.2.7".into();
    expected["shardingSpecs"][0]["shards"] = 4.into();
    assert_eq!(spec_of(&after), expected);
    assert_eq!(spec_of(&read(expected)), spec_of(&edited));
}

#[test]
fn versions_and_chart_versions_are_found_in_names() {
    let versions = ["postgresql-14.8.0", "ac-mysql-8.0.30-auditlog", "etcd-v3.5.6", "redis-latest", ""].map(version_in);
    assert_eq!(versions, [Some("14.8.0"), Some("8.0.30"), Some("3.5.6"), None, None]);
    let names = ["mysql-8.0-1.0.1", "redis-7-1.1.0-alpha.0", "apecloud-mysql-1.0.0", "mysql-8.0", "-"].map(definition);
    assert_eq!(names, [Some("mysql-8.0"), Some("redis-7"), Some("mysql-8.0"), None, None]);
}

fn translated(spec: Value, cluster: Option<&Cluster>) -> Result<Value, String> {
    let old: LegacyOpsSpec = serde_json::from_value(spec).unwrap();
    let result = old.translate(cluster.map(|cluster| &cluster.spec));
    result.map(|(spec, _)| serde_json::to_value(spec).unwrap()).map_err(|remark| remark.field)
}

#[test]
fn the_pod_of_an_old_switchover_is_the_candidate() {
    let switchovers =
        json!([{"componentName": "a", "instanceName": "db-a-1"}, {"componentName": "b", "instanceName": "*"}]);
    let spec = translated(json!({"type": "Switchover", "clusterRef": "db", "switchover": switchovers}), None).unwrap();
    assert_eq!(spec["switchover"], json!([{"componentName": "a", "candidateName": "db-a-1"}, {"componentName": "b"}]));
    assert_eq!(spec["clusterName"], "db");
}

#[test]
fn an_upgrade_reaches_every_component_of_its_engine() {
    let upgrade = |name: &str| json!({"type": "Upgrade", "upgrade": {"clusterVersionRef": name}});
    let spec = translated(upgrade("redis-7.2.4"), Some(&read(redis()))).unwrap();
    let expected = ["watch", "cache"].map(|name| json!({"componentName": name, "serviceVersion": "7.2.4"}));
    assert_eq!(spec["upgrade"]["components"], json!(expected));
    assert!(translated(upgrade("mysql-8.0.33"), Some(&read(redis()))).is_err());
}

#[test]
fn a_whole_file_cannot_be_replaced() {
    let change = json!({"componentName": "a", "configurations": [{"keys": [{"key": "my.cnf", "fileContent": "x=1"}]}]});
    let field = translated(json!({"type": "Reconfiguring", "reconfigure": change}), None).unwrap_err();
    assert_eq!(field, "spec.reconfigure.configurations[0].keys[0].fileContent");
}
