//! `ashlar convert`, and `ashlar check` on the manifests of KubeBlocks 0.8 and 0.9.

use std::{fs, path::Path};

use ashlar_manifests::Source;
use ashlar_model::JournalEntry;
use ashlar_planner::Kind;

use super::*;

const CLUSTER: &str = include_str!("../../../../tests/live/legacy/cluster.yaml");
const REQUESTS: &str = "---
apiVersion: apps.kubeblocks.io/v1alpha1
kind: OpsRequest
metadata: {name: tune}
spec:
  clusterRef: old
  type: Reconfiguring
  reconfigure:
    componentName: postgresql
    configurations:
    - name: postgresql-configuration
      keys:
      - key: postgresql.conf
        parameters:
        # More clients.
        - {key: max_connections, value: '200'}
---
apiVersion: dataprotection.kubeblocks.io/v1alpha1
kind: BackupRepo
metadata: {name: store, namespace: kb-system}
spec:
  storageProviderRef: minio
  pvReclaimPolicy: Retain
  config: {bucket: b, endpoint: 'http://store', s3ForcePathStyle: 'true'}
";

fn converted(text: &str) -> (String, Vec<Finding>) {
    let source = Source { path: None, name: "file".into(), text: text.into() };
    let mut conversion = convert::convert(vec![source]).unwrap();
    (conversion.files.remove(0).1, conversion.findings)
}

fn checked(text: &str) -> (World, Vec<Finding>) {
    dry_run(&manifest::parse("file", text).unwrap(), DEFAULT_DOMAIN).unwrap()
}

/// The converted file must change nothing but the Clusters themselves.
fn assert_same_meaning(world: &mut World, text: &str) {
    let mut clusters = manifest::parse("file", &converted(text).0).unwrap();
    clusters.retain(|manifest| manifest.kind.kind == "Cluster");
    world.journal.clear();
    assert_eq!(apply(world, &clusters).unwrap().1, []);
    world.settle().unwrap();
    for entry in &world.journal {
        assert!(matches!(entry, JournalEntry::Wrote { key, .. } if key.kind == Kind::Cluster), "{text}");
    }
}

#[test]
fn a_file_is_rewritten_with_its_comments_and_other_kinds() {
    let (text, findings) = converted(&format!("{CLUSTER}{REQUESTS}"));
    let findings = Vec::from_iter(findings.iter().map(ToString::to_string)).join("\n");
    insta::assert_snapshot!(format!("{text}\n{findings}"));
    assert_eq!(converted(&text), (text.clone(), Vec::new()));
    assert_eq!(checked(&text).1, []);
}

#[test]
fn the_converted_cluster_changes_nothing_that_runs() {
    assert_same_meaning(&mut checked(CLUSTER).0, CLUSTER);
}

#[test]
fn check_takes_old_manifests_and_names_what_is_not_acted_on() {
    let (world, findings) = checked(&format!("{CLUSTER}{REQUESTS}"));
    let notes = findings.iter().filter(|finding| finding.severity == Severity::Note);
    assert_eq!((notes.count(), findings.len()), (2, 2), "{findings:#?}");
    let phase = |kind| world.server.list(kind).next().unwrap().1["status"]["phase"].clone();
    assert_eq!([Kind::LegacyOpsRequest, Kind::BackupRepo].map(phase), ["Succeed", "Ready"]);

    let findings = checked(&format!("{CLUSTER}{}", REQUESTS.replace("max_connections", "max_clients"))).1;
    assert!(findings.iter().any(|finding| finding.severity == Severity::Fault && finding.object == "OpsRequest tune"));
}

#[test]
fn an_object_that_cannot_be_converted_stays_as_it_is() {
    for (text, field) in [
        (CLUSTER.replace("monitor:", "monitr:"), "spec.componentSpecs[0].monitr"),
        (
            CLUSTER.replace("monitor: false", "schedulingPolicy: {nodeSelectr: {}}"),
            "spec.componentSpecs[0].schedulingPolicy.nodeSelectr",
        ),
        (CLUSTER.replace("kind: Cluster", "kind: ClusterVersion"), "kind"),
        (REQUESTS.replace("Reconfiguring", "DataScript"), "spec.type"),
        (
            REQUESTS.replace("key: postgresql.conf", "fileContent: a=1"),
            "spec.reconfigure.configurations[0].keys[0].fileContent",
        ),
    ] {
        let (written, findings) = converted(&text);
        assert_eq!(written, text);
        assert!(
            matches!(&findings[..], [only] if only.severity == Severity::Fault && only.field == field),
            "{findings:?}"
        );
    }
}

/// What an example builds on, as its README says.
fn prerequisites(folder: &Path, example: &str) -> String {
    let earlier: &[&str] = match example {
        "backuprepo" | "replication-with-node-port" => &[],
        _ if example.starts_with("cluster") => &[],
        "restore" => &["cluster", "backup"],
        "restore-cmpd" => &["cluster-cmpd", "backup"],
        "onlineinstance" => &["cluster", "horizontalscale", "offlineinstance"],
        "offlineinstance" | "switchover" | "switchover-specified-instance" => &["cluster", "horizontalscale"],
        "expose-disable" => &["cluster", "expose-enable"],
        "start" => &["cluster", "stop"],
        _ => &["cluster"],
    };
    let texts = earlier.iter().map(|name| fs::read_to_string(folder.join(format!("{name}.yaml"))).unwrap());
    // PostgreSQL 12 is not built in. That is counted against its Clusters, and not against every request for them.
    Vec::from_iter(texts)
        .join("\n---\n")
        .replace("postgresql-12.14.0", "postgresql-14.8.0")
        .replace("postgresql-12", "postgresql-14")
}

/// Why the example fails, if it does. No fault is not enough: the object must also get to its last phase.
fn miss(folder: &Path, example: &str) -> Option<String> {
    const STORE: &str = "{apiVersion: dataprotection.kubeblocks.io/v1alpha1, kind: BackupRepo, metadata: {name: s3-repo, \
        annotations: {dataprotection.kubeblocks.io/is-default-repo: 'true'}}, spec: {storageProviderRef: pvc, \
        pvReclaimPolicy: Retain}}\n---\n{apiVersion: v1, kind: Secret, metadata: {name: s3-credential-for-backuprepo, \
        namespace: kb-system}}";
    let mut world = checked(STORE).0;
    for earlier in manifest::parse("earlier", &prerequisites(folder, example)).unwrap() {
        apply(&mut world, &[earlier]).unwrap();
        world.settle().unwrap();
    }
    let text = fs::read_to_string(folder.join(format!("{example}.yaml"))).unwrap();
    let (keys, findings) = apply(&mut world, &manifest::parse(example, &text).unwrap()).unwrap();
    if let Some(fault) = findings.iter().chain(&converted(&text).1).find(|finding| finding.severity == Severity::Fault)
    {
        return Some(fault.to_string());
    }
    world.settle().unwrap();
    let status = world.server.get(keys.first().unwrap()).unwrap()["status"].clone();
    if !["Running", "Succeed", "Completed", "Ready"].iter().any(|phase| status["phase"] == *phase)
        || !status["waits"].is_null()
    {
        return Some(status["message"].to_string());
    }
    assert_same_meaning(&mut world, &text);
    None
}

#[test]
#[ignore = "needs ASHLAR_ADDONS_0_9"]
fn the_examples_of_release_0_9_work_or_miss_for_a_known_cause() {
    let root = PathBuf::from(std::env::var_os("ASHLAR_ADDONS_0_9").expect("ASHLAR_ADDONS_0_9"));
    let (mut total, mut misses) = (0, Vec::new());
    for engine in ["apecloud-mysql", "camellia-redis-proxy", "mysql", "postgresql", "rabbitmq", "redis"] {
        let folder = root.join("examples").join(engine);
        let files = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
        for example in BTreeSet::from_iter(files.filter_map(|name| Some(name.strip_suffix(".yaml")?.to_owned()))) {
            total += 1;
            misses.extend(miss(&folder, &example).map(|cause| format!("{engine}/{example}: {cause}")));
        }
    }
    insta::assert_snapshot!(format!("{} of {total} examples work.\n{}", total - misses.len(), misses.join("\n")));
}
