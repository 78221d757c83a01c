use ashlar_manifests as manifest;

use super::*;

const REDIS: &str = include_str!("../../../../examples/redis.yaml");
const PAIR: &str = include_str!("../../../../examples/redis-sentinel.yaml");
const SHARDS: &str = include_str!("../../../../examples/redis-shards.yaml");
const BROKER: &str = include_str!("../../../../examples/rabbitmq.yaml");

fn parse(text: &str) -> Vec<Manifest> {
    manifest::parse("file", text).unwrap()
}

fn forecast(before: &str, after: &str) -> String {
    let (world, _) = check::dry_run(&parse(before), check::DEFAULT_DOMAIN).unwrap();
    live::forecast_in(world, &parse(after)).unwrap().describe()
}

#[test]
fn the_objects_of_a_redis() {
    let objects = objects(&parse(REDIS), check::DEFAULT_DOMAIN).unwrap();
    insta::assert_snapshot!(serde_saphyr::to_string_multiple(&objects).unwrap());
}

#[test]
fn redis_evicts_nothing_unless_the_user_has_chosen_a_policy() {
    let template =
        r#"{"userConfigTemplates": {"redis-replication-config": {"templateRef": "own", "policy": "patch"}}}"#;
    for (inputs, own_line, expected) in [
        ("{}", "", "noeviction"),
        (r#"{"assignments": {"maxmemory-policy": "volatile-lru"}}"#, "", "volatile-lru"),
        (template, "maxmemory-policy volatile-lru", "volatile-lru"),
        (template, "hz 20", "noeviction"),
    ] {
        let annotations = format!("annotations: {{{}: '{{\"redis\": {inputs}}}'}}", annotation::INIT_PARAMETERS);
        let cluster = REDIS.replace("  name: cache\n", &format!("  name: cache\n  {annotations}\n"));
        let own =
            format!("apiVersion: v1\nkind: ConfigMap\nmetadata: {{name: own}}\ndata: {{redis.conf: '{own_line}'}}");
        let objects = objects(&parse(&format!("{own}\n---\n{cluster}")), check::DEFAULT_DOMAIN).unwrap();
        let mut files =
            objects.iter().filter(|object| object["metadata"]["name"] == "cache-redis-redis-replication-config");
        let text = files.find_map(|object| object["data"]["redis.conf"].as_str()).unwrap();
        assert!(text.contains(&format!("maxmemory-policy {expected}\n")), "{inputs} {own_line}: {text}");
    }
}

#[test]
fn the_output_is_the_same_each_time_and_holds_no_secret() {
    let secret = "apiVersion: v1\nkind: Secret\nmetadata: {name: mine}\nstringData: {password: hunter2hunter2}\n";
    let input = format!(
        "{secret}---\n{}",
        SHARDS.replace("replicas: 2", "systemAccounts: [{name: default, secretRef: {name: mine}}]")
    );
    let text = || Value::from(objects(&parse(&input), check::DEFAULT_DOMAIN).unwrap()).to_string();
    let first = text();
    assert!(first == text() && first.contains("sharded-shard-default") && first.contains(MASK));
    assert!(["hunter2", "aHVudGVy", "PRIVATE KEY", "LS0tLS1"].iter().all(|secret| !first.contains(secret)));
}

#[test]
fn a_change_of_resources_restarts_the_primary_last() {
    insta::assert_snapshot!(forecast(PAIR, &PAIR.replace("256Mi", "512Mi")));
}

#[test]
fn scaling_in_names_the_volume_unless_it_is_retained() {
    insta::assert_snapshot!(forecast(BROKER, &BROKER.replace("replicas: 3", "replicas: 2")));
    let retained = "replicas: 2\n      persistentVolumeClaimRetentionPolicy: {whenScaled: Retain}";
    assert!(
        forecast(BROKER, &BROKER.replace("replicas: 3", retained)).ends_with("restart 0 pods and delete 0 volumes.\n")
    );
}

#[test]
fn a_change_of_a_login_or_of_the_image_is_planned() {
    let before = include_str!("../../../../examples/application.yaml");
    for (old, new, step) in [
        ("level: ReadOnly", "level: Owner", "update login reports: in the engine"),
        ("interval: 90d", "revision: 1", "update Secret default/reports-credentials"),
        ("18.4.0", "18.6.0", "restart Pod default/apps-postgresql-0"),
    ] {
        let plan = forecast(before, &before.replace(old, new));
        assert!(plan.contains(step) && !plan.contains("login shop"), "{plan}");
    }
}

#[test]
fn a_change_that_does_nothing_or_cannot_be_made_says_so() {
    assert_eq!(forecast(REDIS, REDIS), "Nothing would change.\n");
    let text = forecast(REDIS, &REDIS.replace("replicas: 1", "serviceVersion: 1.0.0"));
    assert!(
        text.starts_with("Nothing would change.\nIt would wait for") && text.contains("no version 1.0.0"),
        "{text}"
    );
}

#[test]
fn a_change_that_would_be_refused_is_told_from_one_that_would_not() {
    for (change, is_refused) in [
        ("replicas: 2", false),
        ("serviceVersion: 1.0.0", true),
        ("serviceVersion: 7.0.6", true),
        ("componentDef: mongodb", true),
    ] {
        let (world, _) = check::dry_run(&parse(REDIS), check::DEFAULT_DOMAIN).unwrap();
        let forecast = live::forecast_in(world, &parse(&REDIS.replace("replicas: 1", change))).unwrap();
        assert_eq!(forecast.is_refused(), is_refused, "{}", forecast.describe());
    }
}

#[test]
fn a_change_of_topology_is_told_as_changes_in_the_broker() {
    let all = format!("{BROKER}---\n{}", include_str!("../../../../examples/rabbitmq-topology.yaml"));
    let text = forecast(&all, &all.replace("order.#", "sale.#"));
    let steps: Vec<&str> = text.lines().map(str::trim).collect();
    assert!(steps[0].starts_with(r#"1. create binding from "events" to "orders" by "sale.#""#), "{text}");
    assert!(
        steps[1].starts_with(r#"2. delete binding from "events" to "orders" by "order.#""#) && steps.len() == 3,
        "{text}"
    );

    let (world, _) = check::dry_run(&parse(&all), check::DEFAULT_DOMAIN).unwrap();
    let refusal = live::forecast_in(world, &parse(&all.replace("type: quorum", "type: stream"))).err().unwrap();
    assert!(refusal.to_string().contains("spec.type: it cannot be changed"), "{refusal}");
}
