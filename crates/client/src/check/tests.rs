use ashlar_planner::Kind;
use serde_json::json;

use super::*;

const REDIS: &str = include_str!("../../../../examples/redis.yaml");
const SHARDS: &str = include_str!("../../../../examples/redis-shards.yaml");
const POSTGRESQL: &str = include_str!("../../../../examples/postgresql.yaml");
const PROXY: &str = include_str!("../../../../examples/camellia.yaml");

fn findings(text: &str) -> Vec<Finding> {
    dry_run(&manifest::parse("file", text).unwrap(), DEFAULT_DOMAIN).unwrap().1
}

#[test]
fn the_examples_together_have_nothing_to_find() {
    let manifests = manifest::read(&[concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples").into()]).unwrap();
    assert_eq!(dry_run(&manifests, DEFAULT_DOMAIN).unwrap().1, []);
}

#[test]
fn each_fault_is_found_on_its_line() {
    let long_name = format!("name: {}", "c".repeat(55));
    for (base, good, bad, words) in [
        (REDIS, "replicas: 1", "replica: 1", "spec.componentSpecs[0].replica: unknown field; did you mean replicas?"),
        (REDIS, "clusterDef: redis", "clusterDefs: redis", "did you mean clusterDef?"),
        (REDIS, "topology: standalone", "serviceVersion: 8.4.0", "it belongs under componentSpecs"),
        (REDIS, "kubeblocks.io/v1", "kubeblock.io/v1", "did you mean apps.kubeblocks.io/v1?"),
        (REDIS, "kind: Cluster", "kind: Clustr", "did you mean Cluster?"),
        (REDIS, "kubeblocks.io/v1", "kubeblocks.io/v1beta1", "only apps.kubeblocks.io/v1 is served"),
        (REDIS, "replicas: 1", "replicas: '1'", "it must be a whole number, without quotes"),
        (REDIS, "replicas: 1", "replicas: \u{a0}1", "non-breaking"),
        (REDIS, "replicas: 1", "replicas\u{a0}: 1", "non-breaking"),
        (REDIS, "replicas: 1", "replicas: 3000000000", "a whole number below"),
        (REDIS, "replicas: 1", "serviceVersion: 7.2", "put it in quotes"),
        (REDIS, "Policy: Delete", "Policy: delete", "one of Delete, DoNotTerminate, Halt, WipeOut"),
        (REDIS, "replicas: 1", "serviceVersion: 7.3.0", "it has no version 7.3.0; it has 8.6.3, 8.4.3"),
        (REDIS, "topology: standalone", "topology: single", "it has standalone, replication"),
        (REDIS, "name: cache", &long_name, "a name of at most 48 characters"),
        (REDIS, "name: cache", "name: 1st.cache", "must start with a letter"),
        (REDIS, "- name: redis", "- name: server", "has no component named server"),
        (REDIS, "replicas: 1", "replicas: 0", "allows 1 to 1024"),
        (REDIS, "replicas: 1", "replicas: -1", "between 0 and 1024"),
        (REDIS, "replicas: 1", "replicas: 2000000000", "between 0 and 1024"),
        (REDIS, "replicas: 1", "issuer: {name: UserProvided}\n      tls: true", "UserProvided with a secretRef"),
        (REDIS, "replicas: 1", "labels: {team: a b}", "the label team is not valid"),
        (REDIS, "replicas: 1", "systemAccounts: [{name: root}]", "there is no account root"),
        (REDIS, "cpu: 500m, memory: 256Mi", "cpu: 500m, memory: 256MB", r#""256MB" is no quantity"#),
        (REDIS, "cpu: 100m", "cpu: 600m", "requests more cpu than its limit"),
        (REDIS, "{storage: 1Gi}", "{}", "volume data has no size"),
        (
            REDIS,
            "- name: data",
            "- name: redis-data",
            "no container mounts the volume claim template redis-data. Name it data",
        ),
        (REDIS, "cpu: 100m, memory: 256Mi", "cpu: 100m, memory: 256m", "its memory request is 256m"),
        (REDIS, "cpu: 500m, memory: 256Mi", "cpu: 500m, memory: 512m", "its memory limit is 512m"),
        (REDIS, "cpu: 500m, memory: 256Mi", "cpu: 500m, memory: 2Mi", "its memory limit is 2Mi"),
        (REDIS, "cpu: 500m", "cpu: 500M", "which is 500000000 cores"),
        (REDIS, "cpu: 500m, memory", "cpu: 500m, mem", "no resource named mem"),
        (REDIS, "{storage: 1Gi}", "{storage: 5}", "the size of volume data is 5,"),
        (REDIS, "replicas: 1", "volumes: [{name: data, emptyDir: {sizeLimit: 64m}}]", "sizeLimit"),
        (
            REDIS,
            "replicas: 1",
            "annotations: {ashlar.dev/skip-action: 'true'}",
            "Did you mean ashlar.dev/skip-actions?",
        ),
        (REDIS, "replicas: 1", "annotations: {ashlar.dev/paused: 'true'}", "does nothing here"),
        (REDIS, "replicas: 1", "annotations: {ashlar.dev/durability: Required}", "does nothing for this engine"),
        (REDIS, "  name: cache", "  annotations: {ashlar.dev/durability: Required}\n  name: cache", "for this engine"),
        (REDIS, "  name: cache", "  labels: {ashlar.dev/paused: 'true'}\n  name: cache", "among the labels"),
        (
            POSTGRESQL,
            "  name: pg",
            "  annotations: {ashlar.dev/durabilty: Required}\n  name: pg",
            "ashlar.dev/durability?",
        ),
        (POSTGRESQL, "clusterDef: postgresql", "clusterDef: postgres", "did you mean postgresql?"),
        (POSTGRESQL, "replicas: 3", "componentDef: postgres-18", "did you mean postgresql?"),
        (POSTGRESQL, "replicas: 3", "env: [{name: POSTGRES_DB, value: shop}]", "POSTGRES_DB is for the image's"),
        (
            SHARDS,
            "replicas: 2",
            "volumeClaimTemplates: [{name: rdb}]",
            "spec.shardings[0].template.volumeClaimTemplates[0].name",
        ),
        (SHARDS, "shards: 3", "shards: 2", "may have 3 to 64"),
        (SHARDS, "replicas: 2", "replicas: 0", "spec.shardings[0].template.replicas"),
        (SHARDS, "serviceVersion: 8.4.0", "serviceVersion: 6.0.0", "spec.shardings[0].template.serviceVersion"),
    ] {
        let line = base.lines().position(|line| line.contains(good)).unwrap() + 1;
        let found = findings(&base.replacen(good, bad, 1));
        let is_expected = |finding: &Finding| {
            finding.severity == Severity::Fault && finding.line == line && finding.to_string().contains(words)
        };
        assert!(!found.is_empty() && found.iter().all(is_expected), "{bad}, on line {line}: {found:#?}");
    }
}

#[test]
fn a_reference_outside_the_input_is_a_note_and_a_wrong_one_inside_is_a_fault() {
    let alone = findings(PROXY);
    assert!(alone.len() == 2 && alone.iter().all(|finding| finding.severity == Severity::Note), "{alone:#?}");

    let own = findings(
        &REDIS.replace("replicas: 1", "systemAccounts: [{name: default, secretRef: {name: cache-redis-own}}]"),
    );
    assert!(matches!(&own[..], [Finding { severity: Severity::Note, line: 12, .. }]), "{own:#?}");

    let wrong = findings(&format!("{}---\n{SHARDS}", PROXY.replace("service: replicas", "service: primaries")));
    assert!(
        matches!(&wrong[..], [Finding { severity: Severity::Fault, line: 15, message, .. }] if message.contains("replicas")),
        "{wrong:#?}"
    );
}

#[test]
fn other_kinds_are_passed_over_and_a_list_keeps_its_lines() {
    let other = "apiVersion: monitoring.coreos.com/v1\nkind: PodMonitor\nmetadata: {name: a}\nspec: {any: thing}\n";
    assert_eq!(findings(&format!("{other}---\n{REDIS}")), []);

    assert_eq!(findings(&REDIS.replace("apps.kubeblocks.io", "cluster.x-k8s.io")), []);

    let indented: String =
        REDIS.replace("replicas:", "replica:").lines().skip(1).map(|line| format!("    {line}\n")).collect();
    let list = format!("apiVersion: v1\nkind: List\nitems:\n  -\n{indented}");
    assert_eq!(findings(&list)[0].line, list.lines().position(|line| line.contains("replica:")).unwrap() + 1);
}

#[test]
fn components_that_wait_for_each_other_are_a_fault() {
    let borrowing = |name: &str, lender: &str| {
        let account =
            format!("systemAccounts: [{{name: default, secretRef: {{name: {lender}-redis-account-default}}}}]");
        REDIS.replace("name: cache", &format!("name: {name}")).replace("replicas: 1", &account)
    };
    let found = findings(&[borrowing("a", "b"), borrowing("b", "c"), borrowing("c", "a")].join("---\n"));
    assert_eq!(
        found.iter().filter(|finding| finding.severity == Severity::Fault && finding.message.contains("cycle")).count(),
        3,
        "{found:#?}"
    );
    assert_eq!(findings(&[borrowing("a", "b"), borrowing("b", "cache"), REDIS.into()].join("---\n")), []);
}

#[test]
fn a_template_that_would_never_end_is_refused_at_the_limit_of_its_output() {
    let definition = "
apiVersion: apps.kubeblocks.io/v1
kind: ComponentDefinition
metadata: {name: greedy}
spec:
  vars: [{name: A, expression: '{{ range until 9999 }}{{ range until 9999 }}{{ repeat 9999 \"x\" }}{{ end }}{{ end }}'}]
  runtime: {containers: [{name: a, image: a}]}
---
apiVersion: apps.kubeblocks.io/v1
kind: Cluster
metadata: {name: a}
spec: {terminationPolicy: Delete, componentSpecs: [{name: a, componentDef: greedy}]}
";
    assert!(findings(definition)[0].message.contains("MiB"));
}

const BROKER: &str = include_str!("../../../../examples/rabbitmq.yaml");
const TOPOLOGY: &str = include_str!("../../../../examples/rabbitmq-topology.yaml");

#[test]
fn topology_faults_are_found_and_what_the_broker_may_hold_is_a_note() {
    let all = format!("{BROKER}---\n{TOPOLOGY}");
    let rival = "apiVersion: rabbitmq.com/v1beta1\nkind: Vhost\nmetadata: {name: zoo}\n\
                 spec: {name: shop, tracing: true, rabbitmqClusterReference: {name: broker}}\n---\n# A vhost";
    for (good, bad, severity, words) in [
        ("routingKey:", "routingkey:", Severity::Fault, "did you mean routingKey?"),
        ("type: quorum", "type: quorum\n  durable: false", Severity::Fault, "spec.durable: a quorum queue"),
        ("destinationType: queue", "destinationType: Queue", Severity::Fault, "exchange, queue"),
        ("userReference: {name: shop}", "user: ..", Severity::Fault, "cannot address"),
        ("# A vhost", rival, Severity::Fault, "Vhost default/shop: it is older"),
        (
            "source: events",
            "source: event",
            Severity::Note,
            r#"exchange "event" in vhost "shop": it is not in the input"#,
        ),
        ("userReference: {name: shop}", "userReference: {name: other}", Severity::Note, "User default/other"),
    ] {
        let found = findings(&all.replace(good, bad));
        assert!(
            matches!(&found[..], [finding] if finding.severity == severity && finding.to_string().contains(words)),
            "{bad}: {found:#?}"
        );
    }
    assert!(findings(TOPOLOGY).iter().all(|finding| finding.severity == Severity::Note));
}

#[test]
fn a_request_is_tried_on_the_cluster_in_the_input() {
    let request = |version: &str| {
        format!(
            "apiVersion: operations.kubeblocks.io/v1alpha1\nkind: OpsRequest\nmetadata: {{name: up}}\nspec: {{clusterName: broker, \
             type: Upgrade, upgrade: {{components: [{{componentName: rabbitmq, serviceVersion: '{version}'}}]}}}}\n"
        )
    };
    assert_eq!(findings(&format!("{}---\n{BROKER}", request("4.3.1"))), []);
    let found = findings(&format!("{}---\n{BROKER}", request("4.3")));
    assert!(
        matches!(&found[..], [finding] if finding.severity == Severity::Fault && finding.message.contains("it has 4.2.5, 4.2.1")),
        "{found:#?}"
    );
    assert!(matches!(&findings(&request("4.3"))[..], [finding] if finding.severity == Severity::Note));
}

#[test]
fn requests_for_settings_are_checked_against_the_engines_parameters() {
    const MYSQL: &str = include_str!("../../../../examples/mysql.yaml");
    for (cluster, [name, component], key, value, words) in [
        (REDIS, ["cache", "redis"], "maxmemory", "100mb", ""),
        (REDIS, ["cache", "redis"], "maxmemory", "1gb", "does not fit into the memory limit of 256Mi"),
        (POSTGRESQL, ["pg", "postgresql"], "shared_buffers", "512MB", ""),
        (POSTGRESQL, ["pg", "postgresql"], "shared_buffers", "262144", "does not fit"),
        (MYSQL, ["my", "mysql"], "innodb_buffer_pool_size", "8G", "does not fit"),
        (REDIS, ["cache", "redis"], "save", "900 1 300 10", ""),
        (REDIS, ["cache", "redis"], "maxclient", "5", "maxclients"),
        (REDIS, ["cache", "redis"], "maxmemory-policy", "random", "allkeys-lru"),
        (REDIS, ["cache", "redis"], "appendonly", "no", "immutable"),
        (REDIS, ["cache", "redis"], "requirepass", "x", "requirepass"),
        (REDIS, ["cache", "redis"], "save", "1 1\nport 1", "on one line"),
        (BROKER, ["broker", "rabbitmq"], "channel_max", "4096", ""),
        (BROKER, ["broker", "rabbitmq"], "listeners.tcp.other", "5673", ""),
        (BROKER, ["broker", "rabbitmq"], "channel_max", "many", "channel_max"),
    ] {
        let components = json!([{"componentName": component, "parameters": [{"key": key, "value": value}]}]);
        let spec = json!({"clusterName": name, "type": "Reconfiguring", "reconfigures": components});
        let request = format!(
            "apiVersion: operations.kubeblocks.io/v1alpha1\nkind: OpsRequest\nmetadata: {{name: r}}\nspec: {spec}"
        );
        let found = findings(&format!("{cluster}---\n{request}"));
        let is_expected = |finding: &Finding| finding.severity == Severity::Fault && finding.message.contains(words);
        assert!(found.is_empty() == words.is_empty() && found.iter().all(is_expected), "{key} {value}: {found:#?}");
    }
}

#[test]
fn a_kind_of_kubeblocks_that_is_not_served_is_a_fault_and_its_namesake_is_none() {
    let check = |group: &str, kind: &str| {
        findings(&format!("apiVersion: {group}/v1alpha1\nkind: {kind}\nmetadata: {{name: a}}"))
    };
    for (group, kind) in [
        ("extensions", "Addon"),
        ("workloads", "Instance"),
        ("experimental", "NodeCountScaler"),
        ("parameters", "ParameterView"),
        ("trace", "ReconciliationTrace"),
    ] {
        let found = check(&format!("{group}.kubeblocks.io"), kind);
        assert!(
            matches!(&found[..], [finding] if finding.severity == Severity::Fault && finding.message.contains("does not serve")),
            "{found:#?}"
        );
        assert_eq!(check("example.com", kind), []);
    }
}

#[test]
fn an_add_on_takes_the_place_of_its_namesake_and_of_no_other_engine() {
    let add_on = "apiVersion: apps.kubeblocks.io/v1\nkind: ComponentVersion\n\
        metadata: {name: redis, annotations: {kubeblocks.io/crd-api-version: apps.kubeblocks.io/v1}}\n\
        spec: {compatibilityRules: [{compDefs: [own], releases: [a]}], \
            releases: [{name: a, serviceVersion: 1.0.0, images: {a: a}}]}\n---\n";
    let found = findings(&format!("{add_on}{REDIS}"));
    assert!(found.iter().any(|finding| finding.message.contains("the built-in redis has this name too")), "{found:#?}");
    assert!(found.iter().any(|finding| finding.message.contains("ClusterDefinition redis")), "{found:#?}");
    let valkey = REDIS.replace("Def: redis", "Def: valkey").replace("- name: redis", "- name: valkey");
    let found = findings(&format!("{add_on}{valkey}"));
    assert!(found.iter().all(|finding| finding.object == "ComponentVersion redis"), "{found:#?}");
}

#[test]
fn a_running_cluster_does_not_change_between_a_built_in_engine_and_an_add_on() -> Result<()> {
    let mut world = dry_run(&manifest::parse("file", REDIS)?, DEFAULT_DOMAIN)?.0;
    let get = |world: &World, kind, name| world.server.get(&Key::new(kind, "default", name)).unwrap().clone();
    let pod = get(&world, Kind::Pod, "cache-redis-0");
    let name = get(&world, Kind::Component, "cache-redis")["spec"]["compDef"].as_str().unwrap().to_owned();
    let own = pod["spec"]["containers"][0]["command"].clone();
    for (command, is_add_on) in [(json!(["/scripts/start.sh"]), true), (own, false)] {
        world.server.edit(&Key::new(Kind::ComponentDefinition, "", &name), |definition| {
            definition["spec"]["runtime"]["containers"][0]["command"] = command;
        });
        world.settle()?;
        let status = &get(&world, Kind::Cluster, "cache")["status"];
        let is_refused =
            status["message"].as_str().is_some_and(|message| message.contains("it runs on a built-in engine"));
        assert_eq!(is_refused, is_add_on, "{status:#}");
        assert_eq!(get(&world, Kind::Pod, "cache-redis-0")["metadata"]["uid"], pod["metadata"]["uid"]);
    }
    Ok(())
}

#[test]
fn the_conventions_of_upstream_add_ons_block_no_cluster() -> Result<()> {
    let (world, found) = dry_run(&manifest::parse("file", include_str!("add_on.yaml"))?, DEFAULT_DOMAIN)?;
    assert_eq!(found, []);
    let get = |kind, name| world.server.get(&Key::new(kind, "default", name)).unwrap();
    assert_eq!(get(Kind::Cluster, "db")["status"]["phase"], "Running");
    assert_eq!(get(Kind::ConfigMap, "db-main-env")["data"]["LEADER"], "db-main-0");
    assert_eq!(get(Kind::ConfigMap, "db-main-pooler")["data"]["pooler.conf"], "size = 1\n");
    Ok(())
}

#[test]
fn no_kind_or_version_of_the_replaced_operators_is_passed_over() {
    for (api_version, kind, severity, words) in [
        ("apps.kubeblocks.io/v1", "OpsRequest", Severity::Fault, "operations.kubeblocks.io/v1alpha1"),
        ("apps.kubeblocks.io/v1alpha1", "ClusterVersion", Severity::Fault, "does not serve"),
        ("apps.kubeblocks.io/v1beta1", "ConfigConstraint", Severity::Fault, "does not serve"),
        ("storage.kubeblocks.io/v1alpha1", "StorageProvider", Severity::Fault, "dataprotection.kubeblocks.io"),
        ("rabbitmq.com/v1", "RabbitmqCluster", Severity::Fault, "rabbitmq.com/v1beta1"),
        ("rabbitmq.com/v1beta1", "Stream", Severity::Fault, ""),
    ] {
        let found =
            findings(&format!("{{apiVersion: {api_version}, kind: {kind}, metadata: {{name: a}}, spec: {{}}}}"));
        assert!(
            matches!(&found[..], [finding] if finding.severity == severity && finding.message.contains(words)),
            "{found:#?}"
        );
    }
}

#[test]
fn a_login_in_vault_is_taken_to_exist_but_its_path_is_checked() {
    let broker = include_str!("../../../../examples/rabbitmq.yaml");
    let replication = |path: &str| {
        let reference = json!({"name": "broker"});
        let backend = json!({"vault": {"secretPath": path}});
        let spec = json!({"endpoints": "a:5672", "secretBackend": backend, "rabbitmqClusterReference": reference});
        let kind = "SchemaReplication";
        let object =
            json!({"apiVersion": "rabbitmq.com/v1beta1", "kind": kind, "metadata": {"name": "a"}, "spec": spec});
        findings(&format!("{broker}\n---\n{object}"))
    };
    assert_eq!(replication("secret/data/upstream"), []);
    let found = replication("secret/../sys");
    assert!(
        matches!(&found[..], [finding] if finding.severity == Severity::Fault && finding.message.contains("has . or ..")),
        "{found:#?}"
    );
}

#[test]
fn a_misspelt_key_is_a_fault_on_other_peoples_kinds_too() {
    let found =
        findings("{apiVersion: v1, kind: Secret, metadata: {name: a, annotations: {ashlar.dev/allowed-namespace: b}}}");
    assert!(
        matches!(&found[..], [finding] if finding.message.ends_with("did you mean ashlar.dev/allowed-namespaces?")),
        "{found:#?}"
    );
}

#[test]
fn a_database_without_a_claim_and_an_add_on_that_may_be_installed_are_notes() {
    let bare = POSTGRESQL.split("      volumeClaimTemplates").next().unwrap();
    for (text, words) in [
        (bare.to_owned(), "Data is not kept"),
        (POSTGRESQL.replace("Def: postgresql", "Def: vanilla-postgresql"), "not in the input"),
        (POSTGRESQL.replace("replicas: 3", "componentDef: postgresql-12"), "not in the input"),
    ] {
        let found = findings(&text);
        assert!(
            matches!(&found[..], [finding] if finding.severity == Severity::Note && finding.message.contains(words)),
            "{found:#?}"
        );
    }
}

#[test]
fn a_non_breaking_space_that_breaks_the_yaml_is_named_on_its_line() {
    let error = manifest::parse("file", &REDIS.replace("replicas: 1", "replicas:\u{a0}1")).unwrap_err().to_string();
    assert!(error.starts_with("file:12:") && error.contains("U+00A0"), "{error}");
}
