//! Upstream's example manifests for Redis and Valkey.

use std::fs;
use std::time::Instant;

use ashlar_e2e::{Live, name, shared};

#[test]
#[ignore = "needs ASHLAR_SHARED"]
fn upstream_examples_run_or_say_what_they_lack() {
    Live::concurrent().in_namespace("demo").run(async |t| {
        let folders = ["redis", "valkey"].map(|engine| shared("corpus/kubeblocks").join(engine));
        let mut count = 0;
        for file in folders.iter().flat_map(|folder| fs::read_dir(folder).unwrap()) {
            let path = file?.path();
            let text = fs::read_to_string(&path)?;
            if !text.lines().any(|line| line == "kind: Cluster") {
                continue;
            }
            t.apply(&text).await?;
            let cluster = name(&t.list("Cluster", "").await?[0]).to_owned();
            let started = Instant::now();
            if text.contains("valkey-custom-account") && t.find("Secret", "valkey-custom-account").await?.is_none() {
                t.wait_reason(&cluster, &["valkey-custom-account"]).await?;
                t.kubectl(&["create", "secret", "generic", "valkey-custom-account", "--from-literal=password=example"])
                    .await?;
            }
            let lack = [("twemproxy", "no definition matches"), ("\n  restore:", "it does not exist")];
            match lack.iter().find(|(sign, _)| text.contains(sign)) {
                Some((_, words)) => t.wait_reason(&cluster, &[words]).await?,
                None => t.wait_running(&cluster).await?,
            };
            println!("{}: {:.0?}", path.display(), started.elapsed());
            t.delete("Cluster", &cluster).await?;
            t.wait_gone("Cluster", &cluster).await?;
            count += 1;
        }
        assert!(count >= 10, "only {count} examples were found");
        Ok(())
    });
}
