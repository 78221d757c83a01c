//! Compares what Ashlar makes of four manifests with what KubeBlocks was seen to make of them.

use std::fs;
use std::process::Command;

use ashlar_e2e::{Live, eventually, name, shared};

fn compare(case: &str) {
    // The cases set no security context, and their facts name the namespace.
    Live::concurrent().in_namespace("observed").unrestricted().run(async |t| {
        let folder = shared("contract/observed");
        t.apply(&fs::read_to_string(folder.join(format!("{case}.yaml")))?).await?;
        for cluster in t.list("Cluster", "").await? {
            t.wait_running(name(&cluster)).await?;
        }
        eventually("the facts to match", 20, async || {
            let mut check = Command::new("python3");
            check.arg(folder.join("facts")).arg("check").arg(folder.join(format!("{case}.facts")));
            t.run(check, "").await?.success()
        })
        .await?;
        // These pods ignore SIGTERM, and the next case needs the namespace.
        t.delete("Namespace", "observed").await?;
        t.kubectl(&["delete", "pods", "--all", "--now", "--wait=false"]).await.map(drop)
    });
}

#[test]
#[ignore = "needs ASHLAR_SHARED"]
fn roles_match_upstream() {
    compare("roles");
}

#[test]
#[ignore = "needs ASHLAR_SHARED"]
fn topology_matches_upstream() {
    compare("topology");
}

#[test]
#[ignore = "needs ASHLAR_SHARED"]
fn shards_match_upstream() {
    compare("shards");
}

#[test]
#[ignore = "needs ASHLAR_SHARED"]
fn instances_match_upstream() {
    compare("instances");
}
