//! Upstream's own manifests.

use anyhow::Result;
use ashlar_e2e::{Live, Test, name, shared};
use serde_json::{Value, json};

use crate::operations::ends;

fn read(engine: &str, file: &str) -> Result<Value> {
    Ok(serde_saphyr::from_str(&std::fs::read_to_string(shared(&format!("corpus/kubeblocks/{engine}/{file}.yaml")))?)?)
}

async fn run_requests(t: &Test, engine: &str, cluster: &str, requests: &[&str]) -> Result<()> {
    let cluster = read(engine, cluster)?;
    t.create(cluster.clone()).await?;
    t.wait_running(name(&cluster)).await?;
    for file in requests {
        let mut request = read(engine, file)?;
        let own = format!("{engine}-{file}");
        request["metadata"] = json!({"name": own});
        t.create(request).await?;
        ends(t, &own, "Succeed", "").await?;
        println!("{own} has succeeded");
    }
    t.delete("Cluster", name(&cluster)).await
}

#[test]
#[ignore = "needs ASHLAR_SHARED"]
fn upstreams_manifests_run_or_name_what_is_lacking() {
    Live::concurrent().in_namespace("demo").run(async |t| {
        let postgres = [
            "switchover",
            "expose-enable",
            "volumeexpand",
            "scale-out",
            "scale-in",
            "upgrade",
            "verticalscale",
            "restart",
            "start",
        ];
        let mysql = [
            "switchover",
            "configure",
            "expose-enable",
            "expose-disable",
            "volumeexpand",
            "scale-out",
            "scale-in",
            "restart",
            "stop",
        ];
        tokio::try_join!(
            run_requests(t, "postgresql", "cluster", &postgres),
            run_requests(t, "mysql", "cluster-tls", &mysql)
        )?;

        for (file, lack) in [("cluster-mgr", "mysql-mgr-8.0"), ("cluster-proxysql", "proxysql")] {
            let cluster = read("mysql", file)?;
            t.create(cluster.clone()).await?;
            t.wait_reason(name(&cluster), &[lack, "no definition matches"]).await?;
            t.delete("Cluster", name(&cluster)).await?;
        }
        let cluster = read("postgresql", "cluster-with-etcd")?;
        t.create(cluster.clone()).await?;
        let status = t.wait_running(name(&cluster)).await?["status"].to_string();
        assert!(status.contains("ETCD3_HOST has no effect"), "{status}");
        Ok(())
    });
}
