//! DatabaseUsers, which are ACL users on every pod and shard.

use anyhow::{Result, ensure};
use ashlar_e2e::{Live, Test, eventually, name};
use serde_json::json;

use super::shards;
use crate::sql::applications::{manifest, wait_ready};

/// The answer of each pod to a command of this login.
async fn answers(t: &Test, password: &str, command: &[&str]) -> Result<Vec<String>> {
    let mut all = Vec::new();
    for pod in t.pods("sharded").await? {
        let variable = format!("REDISCLI_AUTH={password}");
        let words = [&["env", &variable, "sh", "-c", "redis-cli -c --user shop \"$@\" 2>&1", "-"], command].concat();
        all.push(t.exec(name(&pod), "redis-cluster", &words).await?);
    }
    Ok(all)
}

async fn all_answer(t: &Test, password: &str, command: &[&str], words: &str) -> Result<()> {
    let all = answers(t, password, command).await?;
    ensure!(all.iter().all(|answer| answer.contains(words)), "{command:?} gives {all:?}");
    Ok(())
}

#[test]
fn a_database_user_is_an_acl_user_on_every_shard() {
    Live::concurrent().run(async |t| {
        let administrator = shards::start(t, shards::EXAMPLE).await?;
        let spec = json!({"acl": {"keys": ["shop:*"]}, "rotation": {}, "deletionPolicy": "Delete"});
        t.create(manifest("DatabaseUser", "shop", "sharded", spec)).await?;
        wait_ready(t, "DatabaseUser", "shop").await?;
        let old = t.secret("shop-credentials", "password").await?;
        all_answer(t, &old, &["SET", "shop:a", "1"], "OK").await?;
        all_answer(t, &old, &["GET", "blog:a"], "NOPERM").await?;
        all_answer(t, &old, &["FLUSHALL"], "NOPERM").await?;
        let client = redis::cluster::ClusterClient::new([t.secret("shop-credentials", "uri").await?])?;
        let value: String =
            redis::cmd("GET").arg("shop:a").query_async(&mut client.get_async_connection().await?).await?;
        assert_eq!(value, "1");

        t.patch("DatabaseUser", "shop", json!({"spec": {"rotation": {"revision": 1}}})).await?;
        t.wait_for("DatabaseUser", "shop", 30, |user| user["status"]["password"]["changes"] == 1).await?;
        let new = t.secret("shop-credentials", "password").await?;
        for password in [&new, &old] {
            all_answer(t, password, &["GET", "shop:a"], "1").await?;
        }

        let last = t.pods("sharded").await?.pop().unwrap_or_default();
        let host = t.pod_ip(name(&last)).await?;
        let one = super::Target { host, route: super::Route::Direct, ..administrator };
        one.ask::<()>(&["ACL", "SETUSER", "shop", "allkeys"]).await?;
        t.wait_for("DatabaseUser", "shop", 30, |user| user["status"]["lastRepair"].is_string()).await?;
        eventually("the repair", 10, async || all_answer(t, &new, &["GET", "blog:a"], "NOPERM").await).await?;

        t.delete("DatabaseUser", "shop").await?;
        t.wait_gone("DatabaseUser", "shop").await?;
        all_answer(t, &new, &["GET", "shop:a"], "WRONGPASS").await
    });
}
