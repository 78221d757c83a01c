//! Batches find what one world finds, and their work grows in proportion to the input.

use std::sync::Mutex;

use ashlar_planner::Kind;

use super::*;

const BROKER: &str = include_str!("../../../../examples/rabbitmq.yaml");
const TOPOLOGY: &str = include_str!("../../../../examples/rabbitmq-topology.yaml");
const BACKED_UP: &str = include_str!("../../../../examples/backup.yaml");
const SECRET: &str = "{apiVersion: v1, kind: Secret, metadata: {name: shared}, stringData: {password: long-enough}}";
const REPOSITORY: &str = "
apiVersion: dataprotection.kubeblocks.io/v1alpha1
kind: BackupRepo
metadata: {name: store, annotations: {dataprotection.kubeblocks.io/is-default-repo: 'true'}}
spec: {storageProviderRef: s3, pvReclaimPolicy: Retain, config: {bucket: a, region: a}}
";

/// A Cluster with one Redis. `fields` are further ones of its component.
fn redis(cluster: &str, component: &str, fields: &str) -> String {
    format!(
        "{{apiVersion: apps.kubeblocks.io/v1, kind: Cluster, metadata: {{name: {cluster}}}, spec: {{terminationPolicy: \
         Delete, componentSpecs: [{{name: {component}, componentDef: redis-8, replicas: 1, volumeClaimTemplates: \
         [{{name: data, spec: {{resources: {{requests: {{storage: 1Gi}}}}}}}}], {fields}}}]}}}}"
    )
}

fn password_from(secret: &str) -> String {
    format!("systemAccounts: [{{name: default, secretRef: {{name: {secret}}}}}]")
}

#[derive(Debug, Default)]
struct Work {
    reconciles: usize,
    /// The most Clusters that one world has held.
    largest_batch: usize,
}

fn in_batches(documents: &[String], batch_weight: u64) -> Result<(Vec<Finding>, Work)> {
    let manifests = manifest::parse("file", &documents.join("\n---\n"))?;
    let work = Mutex::new(Work::default());
    let findings = Simulation::new(&manifests, DEFAULT_DOMAIN)?.run_in_batches(batch_weight, |world| {
        let mut work = work.lock().unwrap();
        work.reconciles += world.operator.reconciles;
        work.largest_batch = work.largest_batch.max(world.server.list(Kind::Cluster).count());
    })?;
    Ok((findings, work.into_inner()?))
}

#[test]
fn the_smallest_batches_find_what_lies_between_objects() -> Result<()> {
    let with_claim = |name| redis(name, "r", "").replace("name: data,", "name: data, persistentVolumeClaimName: one,");
    let service = "{apiVersion: v1, kind: Service, metadata: {name: a-r-headless}}";
    let request = "{apiVersion: operations.kubeblocks.io/v1alpha1, kind: OpsRequest, metadata: {name: up}, spec: \
        {clusterName: a, type: Upgrade, upgrade: {components: [{componentName: r, serviceVersion: 1.0.0}]}}}";
    let rival = "{apiVersion: rabbitmq.com/v1beta1, kind: Vhost, metadata: {name: zoo}, \
        spec: {name: shop, tracing: true, rabbitmqClusterReference: {name: broker}}}";
    let borrower = |name, lender| redis(name, "r", &password_from(&format!("{lender}-r-account-default")));
    for (documents, words) in [
        (vec![redis("a-b", "c", ""), redis("a", "b-c", "")], "it belongs to Cluster a-b"),
        (vec![with_claim("a"), with_claim("b")], "PersistentVolumeClaim default/one-0"),
        (vec![redis("a", "r", ""), service.into()], "the operator did not make it"),
        (vec![borrower("a", "b"), borrower("b", "a")], "cycle"),
        (vec![redis("a", "r", &password_from("shared")), SECRET.replace("password", "other")], "password"),
        (vec![redis("a", "r", ""), request.into()], "no version 1.0.0"),
        (vec![BROKER.into(), TOPOLOGY.into(), rival.into()], "it is older"),
    ] {
        let (findings, _) = in_batches(&documents, 1)?;
        let (_, whole) = dry_run(&manifest::parse("file", &documents.join("\n---\n"))?, DEFAULT_DOMAIN)?;
        assert_eq!(findings, whole);
        let is_expected = |finding: &Finding| finding.severity == Severity::Fault && finding.message.contains(words);
        assert!(findings.iter().any(is_expected), "{words}: {findings:#?}");
    }
    Ok(())
}

#[test]
fn a_binding_finds_its_ends_in_the_broker_whatever_their_objects_are_named() -> Result<()> {
    let object = |kind: &str, fields: &str| {
        format!(
            "{{apiVersion: rabbitmq.com/v1beta1, kind: {kind}, metadata: {{name: {}}}, \
             spec: {{{fields}, rabbitmqClusterReference: {{name: broker}}}}}}",
            kind.to_lowercase()
        )
    };
    let binding = object("Binding", "source: events, destination: orders, destinationType: queue");
    let documents = [BROKER.into(), binding, object("Exchange", "name: events"), object("Queue", "name: orders")];
    assert_eq!(in_batches(&documents, 1)?.0, []);
    Ok(())
}

#[test]
fn clusters_that_share_something_take_linear_work_in_small_batches() -> Result<()> {
    type NamedCluster = fn(&str) -> String;
    let each: [(String, NamedCluster); 3] = [
        (SECRET.into(), |name| redis(name, "r", &password_from("shared"))),
        (redis("hub", "r", ""), |name| redis(name, "r", &password_from("hub-r-account-default"))),
        (REPOSITORY.into(), |name| BACKED_UP.replace("name: shop", &format!("name: {name}"))),
    ];
    for (shared, cluster) in each {
        let work = |count: usize| -> Result<Work> {
            let clusters = (0..count).map(|number| cluster(&format!("c{number}")));
            let (findings, work) = in_batches(&Vec::from_iter(clusters.chain([shared.clone()])), 28)?;
            assert_eq!(findings, []);
            Ok(work)
        };
        let few = work(4)?;
        let many = work(16)?;
        assert!(many.reconciles <= few.reconciles * 5 && many.largest_batch <= 5, "{shared}: {few:?} {many:?}");
    }
    Ok(())
}

/// All of these read and write one record of host ports, so they need one world.
#[test]
fn each_further_cluster_in_one_world_takes_the_same_few_reconciles() -> Result<()> {
    let reconciles = |count: usize| -> Result<usize> {
        let cluster = |number| redis(&format!("c{number}"), "r", "network: {hostNetwork: true}");
        let (findings, work) = in_batches(&Vec::from_iter((0..count).map(cluster)), batches::BATCH_WEIGHT)?;
        assert_eq!(findings, []);
        Ok(work.reconciles)
    };
    let base = reconciles(2)?;
    let each_of_few = (reconciles(6)? - base) / 4;
    let each_of_many = (reconciles(34)? - base) / 32;
    assert!(each_of_many <= each_of_few + 1 && each_of_many <= 40, "{each_of_few} and {each_of_many}");
    Ok(())
}
