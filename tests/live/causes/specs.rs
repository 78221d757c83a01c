//! Causes in what runs in a Cluster's pods.

use ashlar_e2e::{Live, eventually, uid};
use serde_json::json;

use super::Case;

#[test]
fn faults_of_containers() {
    Live::concurrent().run(async |t| {
        let script = |text: &str| json!({"command": ["sh", "-c", format!("{text}; trap exit TERM; sleep inf & wait")]});
        let image = async {
            let case = Case::start_with(t, "image", json!({}), json!({"image": "local/absent:1"}), json!({})).await?;
            case.expect(["ImagePullFailed", "Pod", "image-m-0"], "local/absent:1").await?;
            case.define(json!({}), json!({})).await?;
            case.finish().await
        };
        let crash = async {
            let crashing = script(r#"[ -n "$MODE" ] || { echo "MODE is not set"; exit 3; }"#);
            let case = Case::start_with(t, "crash", json!({}), crashing, json!({})).await?;
            case.expect(["CrashLooping", "Pod", "crash-m-0"], "code 3: MODE is not set").await?;
            case.change("env", json!([{"name": "MODE", "value": "calm"}])).await?;
            case.finish().await
        };
        let memory = async {
            let greedy = script("dd if=/dev/zero of=/dev/null bs=80M count=1 || exit 137");
            let case = Case::start_with(t, "memory", json!({}), greedy, json!({"resources": {"limits": {"memory": "32Mi"}}})).await?;
            case.expect(["OutOfMemory", "Pod", "memory-m-0"], "ran out of memory").await?;
            case.change("resources/limits/memory", json!("200Mi")).await?;
            case.finish().await
        };
        let root = async {
            let as_root = json!({"runtime": {"securityContext": {"runAsUser": null}}});
            let case = Case::start_with(t, "root", as_root, json!({}), json!({})).await?;
            case.expect(["PodFailed", "Pod", "root-m-0"], "runAsNonRoot").await?;
            case.define(json!({}), json!({})).await?;
            case.finish().await
        };
        let probe = async {
            let container = json!({"readinessProbe": {"exec": {"command": ["test", "-e", "/dev/shm/ready"]}, "periodSeconds": 1, "timeoutSeconds": 10}});
            let case = Case::start_with(t, "probe", json!({}), container, json!({})).await?;
            case.expect(["PodNotReady", "Pod", "probe-m-0"], "readiness probe").await?;
            t.exec("probe-m-0", "main", &["touch", "/dev/shm/ready"]).await?;
            case.finish().await
        };
        tokio::try_join!(image, crash, memory, root, probe).map(drop)
    });
}

#[test]
fn faults_of_actions() {
    Live::concurrent().run(async |t| {
        let command = |text: &str| json!({"exec": {"command": ["sh", "-c", text]}, "periodSeconds": 1});
        let cure = async |pod: &str| t.exec(pod, "ashlar-agent", &["touch", "/dev/shm/cured"]).await;

        // 50 KB that end in the middle of a character.
        let noisy =
            r"[ -e /dev/shm/cured ] || { yes é | head -c 50001 >&2; printf '\303 the disk is full' >&2; exit 1; }";
        let actions = json!({"lifecycleActions": {"postProvision": {"exec": command(noisy)["exec"]}}});
        let case = Case::start_with(t, "action", actions, json!({}), json!({})).await?;
        let said = case.expect(["ActionFailed", "Pod", "action-m-0"], "the disk is full").await?;
        let message = said["cause"]["message"].as_str().unwrap_or_default();
        assert!(message.starts_with("postProvision failed") && message.chars().count() <= 1000, "{message}");

        // The wait becomes overdue once, and the retries until then write no status.
        let warnings = async || t.kubectl(&["events", "--for=cluster/action", "--types=Warning", "--no-headers"]).await;
        let overdue = t.wait_for("Cluster", "action", 60, |it| it["status"]["waits"][0]["overdue"] == true).await?;
        eventually("a warning and a metric", 30, async || {
            let series = format!(
                r#"ashlar_cluster_overdue_waits{{namespace="{}",cluster="action",reason="ActionFailed"}} 1"#,
                t.namespace
            );
            anyhow::ensure!(
                warnings().await?.contains("ActionFailed") && t.operator_metrics().await?.contains(&series)
            );
            Ok(())
        })
        .await?;
        assert_eq!(warnings().await?.matches("ActionFailed").count(), 1);
        assert_eq!(
            t.get("Cluster", "action").await?["metadata"]["resourceVersion"],
            overdue["metadata"]["resourceVersion"]
        );
        let table = t.kubectl(&["get", "cluster", "action"]).await?;
        assert!(table.contains("WAITING-FOR") && table.contains("ActionFailed: Pod action-m-0"), "{table}");
        cure("action-m-0").await?;
        case.finish().await?;
        assert!(!t.operator_metrics().await?.contains(&format!("waits{{namespace=\"{}", t.namespace)));

        let probe = command("if [ -e /dev/shm/cured ]; then echo leader; else echo confused; fi");
        let roles = json!({"roles": [{"name": "leader"}], "lifecycleActions": {"roleProbe": probe}});
        let case = Case::start_with(t, "role", roles, json!({}), json!({})).await?;
        case.expect(["RoleUnknown", "Pod", "role-m-0"], "confused").await?;
        cure("role-m-0").await?;
        case.finish().await
    });
}

#[test]
fn a_replica_that_never_joined_does_not_leave_and_a_pod_that_never_started_does_not_block_deletion() {
    Live::concurrent().run(async |t| {
        let failing = json!({"exec": {"command": ["false"]}});
        let actions = json!({"lifecycleActions": {"memberLeave": failing, "preTerminate": failing}});
        let nowhere =
            json!([{"name": "far", "replicas": 0, "schedulingPolicy": {"nodeSelector": {"example.test/far": "true"}}}]);
        let case = Case::start_with(t, "scale", actions.clone(), json!({}), json!({"instances": nowhere})).await?;
        t.wait_running("scale").await?;
        let first = t.get("Pod", "scale-m-0").await?;
        let resize = async |far: u32| {
            let patch = json!([
                {"op": "add", "path": "/spec/componentSpecs/0/replicas", "value": 1 + far},
                {"op": "add", "path": "/spec/componentSpecs/0/instances/0/replicas", "value": far},
            ]);
            t.kubectl(&["patch", "cluster", "scale", "--type=json", "--patch", &patch.to_string()]).await
        };
        resize(1).await?;
        case.expect(["Unschedulable", "Pod", "scale-m-far-0"], "node affinity/selector").await?;
        resize(0).await?;
        case.finish().await?;
        assert_eq!(t.pods("scale").await?.iter().map(uid).collect::<Vec<_>>(), [uid(&first)]);

        let mut spec = actions;
        let context = json!({"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}});
        spec["runtime"] =
            json!({"initContainers": [{"name": "first", "image": "local/absent:1", "securityContext": context}]});
        let case = Case::start_with(t, "init", spec, json!({}), json!({})).await?;
        case.expect(["ImagePullFailed", "Pod", "init-m-0"], "local/absent:1").await?;
        t.delete("Cluster", "init").await?;
        t.wait_gone("Cluster", "init").await?;
        eventually("the event", 30, async || {
            anyhow::ensure!(t.kubectl(&["events", "--types=Warning"]).await?.contains("preTerminate was skipped"));
            Ok(())
        })
        .await
    });
}
