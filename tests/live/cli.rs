//! The `ashlar` command, as a user meets it.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use ashlar_e2e::{Live, shared, uid};
use serde_json::json;

use crate::ASHLAR;
use crate::store;

fn printed_command<'a>(output: &'a str, word: &str) -> Result<&'a str> {
    let line = output.lines().map(str::trim).find(|line| line.starts_with(ASHLAR) && line.contains(word));
    line.with_context(|| format!("no command with `{word}` in:\n{output}"))
}

#[test]
fn the_first_command_ends_with_a_way_in_that_works() {
    Live::concurrent().in_namespace("default").run(async |t| {
        let first = t.ashlar(&["up", "-f", "examples/redis.yaml"]).await?;
        assert!(first.stderr.contains("Cluster default/cache: ") && !first.stderr.contains('\x1b'), "{first:#?}");
        let progress = first.stderr.clone();
        let summary = first.success()?;
        assert!(summary.contains("Cluster default/cache is Running."), "{summary}");

        let mut print_password = Command::new("sh");
        print_password.args(["-c", printed_command(&summary, "get secret")?]);
        let password = t.run(print_password, "").await?.success()?;
        assert!(password.len() >= 10 && !summary.contains(&password) && !progress.contains(&password));

        // Any free local port, in case the machine runs a Redis of its own.
        let forward = printed_command(&summary, "port-forward")?.replace(" 6379", " :6379");
        let forward = t.port_forward(&forward).await?;
        let url = format!("redis://{}", forward.address);
        let secret = password.clone();
        let answer = t.on_host(async move {
            let mut redis = redis::Client::open(url)?.get_multiplexed_async_connection().await?;
            redis::cmd("AUTH").arg(secret).exec_async(&mut redis).await?;
            Ok(redis::cmd("PING").query_async::<String>(&mut redis).await?)
        });
        assert_eq!(answer.await?, "PONG");

        let pod = t.get("Pod", "cache-redis-0").await?;
        assert_eq!(t.ashlar(&["up", "-f", "examples/redis.yaml"]).await?.success()?, summary);
        assert_eq!(uid(&t.get("Pod", "cache-redis-0").await?), uid(&pod));
        assert_eq!(t.get("Cluster", "cache").await?["metadata"]["generation"], 1);
        Ok(())
    });
}

#[test]
fn a_cluster_that_is_not_ready_in_time_fails_with_its_reason() {
    Live::concurrent().run(async |t| {
        t.apply(store::DEFINITION).await?;
        let mut component = store::component(t, "store", 1);
        component["serviceAccountName"] = "my-account".into();
        let mut cluster = store::cluster("db", &[component]);
        cluster["metadata"]["namespace"] = t.namespace.as_str().into();
        t.create(cluster.clone()).await?;
        t.wait_reason("db", &["my-account"]).await?;

        let output = t.up(&cluster.to_string(), "2").await?;
        output.assert_failure(&["not ready after", &format!("Cluster {}/db", t.namespace), "my-account"]);
        Ok(())
    });
}

#[test]
fn one_bad_object_keeps_all_from_being_applied() {
    const GOOD: &str =
        "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: good, namespace: __NS__}\ndata: {a: b}\n---\n";
    const BAD: &str = "\
apiVersion: apps.kubeblocks.io/v1
kind: Cluster
metadata: {name: typo, namespace: __NS__}
spec: {terminationPolicy: Delete, componentSpecs: [{name: a, replicas: 1, replikas: 2}]}
---
apiVersion: apps.kubeblocks.io/v1
kind: Clutser
metadata: {name: kind}
";
    Live::concurrent().run(async |t| {
        t.delete("Namespace", &t.namespace).await?;
        t.wait_gone("Namespace", &t.namespace).await?;
        let output = t.up(&format!("{GOOD}{BAD}"), "10").await?;
        output.assert_failure(&[
            "input:6: Cluster typo",
            "replikas: unknown field",
            "input:11: Clutser",
            "Nothing was",
        ]);
        assert!(t.find("Namespace", &t.namespace).await?.is_none());

        t.up(GOOD, "10").await?.success()?;
        assert_eq!(t.get("ConfigMap", "good").await?["data"]["a"], "b");
        Ok(())
    });
}

#[test]
fn up_repairs_a_changed_crd_and_leaves_the_others_alone() {
    const CRD: &str = "CustomResourceDefinition";
    let changed = "sidecardefinitions.apps.kubeblocks.io";
    let intact = "clusters.apps.kubeblocks.io";
    Live::concurrent().run(async |t| {
        let spec = t.get(CRD, changed).await?["spec"].take();
        let edit = r#"[{"op": "replace", "path": "/spec/versions/0/additionalPrinterColumns/0/name", "value": "X"}]"#;
        t.kubectl(&["patch", "crd", changed, "--type=json", "--patch", edit]).await?;
        // Even an apply that changes nothing would record its manager again.
        t.patch(CRD, intact, json!({"metadata": {"managedFields": [{}]}})).await?;

        t.ashlar(&["up"]).await?.success()?;
        assert_eq!(t.get(CRD, changed).await?["spec"], spec);
        assert!(t.get(CRD, intact).await?["metadata"]["managedFields"].is_null());
        Ok(())
    });
}

#[test]
fn without_a_sandbox_no_command_turns_to_the_users_cluster() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let home = folder.path().join("home");
    let kubeconfig = folder.path().join("kubeconfig");
    fs::write(&kubeconfig, "mine")?;
    let run = |args: &[&str]| -> Result<String> {
        let output =
            Command::new(ASHLAR).args(args).env("ASHLAR_HOME", &home).env("KUBECONFIG", &kubeconfig).output()?;
        assert!(output.status.code() == Some(1) && output.stdout.is_empty(), "{output:?}");
        Ok(String::from_utf8(output.stderr)?)
    };
    for args in
        [&["sandbox", "kubeconfig"][..], &["sandbox", "kubectl", "get", "pods"], &["sandbox", "load", "Cargo.toml"]]
    {
        let message = run(args)?;
        assert!(message.contains("ashlar up"), "{args:?}: {message}");
    }
    assert!(run(&["up", "-f", "no-such.yaml"])?.contains("cannot read no-such.yaml"));
    assert!(!Path::new(&home).exists(), "a bad file started the sandbox");
    assert_eq!(fs::read_to_string(kubeconfig)?, "mine");
    Ok(())
}

#[test]
#[ignore = "needs ASHLAR_SHARED"]
fn crds_accept_every_field_that_upstream_has() -> Result<()> {
    let crds = tempfile::NamedTempFile::new()?;
    assert!(Command::new(ASHLAR).args(["crds", "--with-rabbitmq-cluster"]).stdout(crds.reopen()?).status()?.success());
    let check = Command::new("python3")
        .arg(shared("contract/crd-fields"))
        .args(["check", "Cluster", "ClusterDefinition", "Component", "ComponentDefinition", "ComponentVersion"])
        .args(["InstanceSet", "OpsRequest", "Rollout", "ServiceDescriptor", "ShardingDefinition", "SidecarDefinition"])
        .args(["ComponentParameter", "OpsDefinition", "ParamConfigRenderer", "Parameter", "ParametersDefinition"])
        .args(ashlar_e2e::TOPOLOGY_KINDS)
        .stdin(File::open(&crds)?)
        .output()?;
    let report = String::from_utf8([check.stdout, check.stderr].concat())?;
    assert!(check.status.success(), "{report}");
    Ok(())
}
