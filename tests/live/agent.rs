//! The agent as a sidecar: its HTTP and data actions, and its duties as the container's first process.

use std::time::Duration;

use anyhow::{Result, ensure};
use ashlar_e2e::{Live, eventually};
use serde_json::json;

use crate::causes::Case;

#[test]
fn a_new_replica_starts_with_another_replicas_data_and_an_http_probe_gives_roles() {
    Live::concurrent().run(async |t| {
        let shell = |text: &str| json!({"exec": {"command": ["sh", "-c", text]}});
        let spec = json!({
            "roles": [{"name": "web"}],
            "lifecycleActions": {
                "roleProbe": {"http": {"port": "web", "path": "/role"}, "periodSeconds": 1},
                "dataDump": shell("cat /data/blob"),
                "dataLoad": shell("cat >/data/blob"),
            },
        });
        let container = json!({
            "command": ["sh", "-c", "echo web >/data/role; trap exit TERM; httpd -f -p 8080 -h /data & wait"],
            "ports": [{"name": "web", "containerPort": 8080}],
            "volumeMounts": [{"name": "data", "mountPath": "/data"}],
        });
        let case = Case::start_with(t, "copy", spec, container, json!({})).await?;
        t.wait_running("copy").await?;
        let sum = t
            .exec("copy-m-0", "main", &["sh", "-c", "head -c 5000000 /dev/urandom >/data/blob; md5sum /data/blob"])
            .await?;
        case.change("replicas", json!(2)).await?;
        t.wait_running("copy").await?;
        assert_eq!(t.exec("copy-m-1", "main", &["md5sum", "/data/blob"]).await?, sum);
        assert_eq!(t.list("Pod", "kubeblocks.io/role=web").await?.len(), 2);
        Ok(())
    });
}

#[test]
fn a_thousand_children_of_probes_that_time_out_leave_nothing_behind() {
    Live::concurrent().run(async |t| {
        let script = "for n in $(seq 50); do (sleep 900 &); echo >>/dev/shm/children; done; sleep 900";
        let probe = json!({"exec": {"command": ["sh", "-c", script]}, "periodSeconds": 1, "timeoutSeconds": 1});
        Case::start_with(t, "leak", json!({"lifecycleActions": {"availableProbe": probe}}), json!({}), json!({}))
            .await?;
        t.wait_running("leak").await?;
        let count = async |script: &str| -> Result<usize> {
            Ok(t.exec("leak-m-0", "ashlar-agent", &["sh", "-c", script]).await?.trim().parse()?)
        };
        eventually("a thousand children", 240, async || {
            tokio::time::sleep(Duration::from_secs(3)).await;
            ensure!(count("wc -l </dev/shm/children").await? >= 1000);
            Ok(())
        })
        .await?;
        // One probe may be running, and the last one dying.
        assert!(count("ls -d /proc/[0-9]* | wc -l").await? < 120);
        Ok(())
    });
}
