//! A primary, its replica and their Sentinels.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ashlar_e2e::{Live, Test, eventually, name, uid};
use serde_json::json;

use super::client::{Route, Target, Writes};
use super::{AWKWARD_PASSWORD, assert_not_leaked, replace_pods, set_password, with_role};
use crate::operations;

pub const EXAMPLE: &str = include_str!("../../../examples/redis-sentinel.yaml");

/// Two routes to the primary of the Cluster `pair`: by its Service, and by its Sentinels.
pub async fn targets(t: &Test, engine: &str) -> Result<(Target, Target)> {
    let password = t.secret(&format!("pair-{engine}-account-default"), "password").await?;
    let route = Route::Sentinel {
        name: format!("pair-{engine}"),
        password: t.secret(&format!("pair-{engine}-sentinel-account-default"), "password").await?,
    };
    let service = Target::new(t.host(&format!("pair-{engine}-{engine}")), 6379, &password, Route::Direct);
    Ok((service, Target::new(t.host(&format!("pair-{engine}-sentinel-{engine}-sentinel")), 26379, &password, route)))
}

/// A crash may lose what the replica has not got, so tests crash only once it has everything.
pub async fn wait_replicated(primary: &Target) -> Result<()> {
    eventually("the replica to catch up", 60, async || {
        let mut connection = primary.connect().await?;
        connection.ask::<()>(redis::cmd("INCR").arg("fence")).await?;
        ensure!(connection.ask::<u32>(redis::cmd("WAIT").arg(1).arg(1000)).await? == 1, "it has not");
        Ok(())
    })
    .await
}

fn survives_crashes_updates_and_new_addresses(engine: &'static str) {
    Live::concurrent().run(async |t| {
        t.apply(&EXAMPLE.replace("redis", engine)).await?;
        t.wait_running("pair").await?;
        let (service, sentinels) = targets(t, engine).await?;
        let writes = Writes::default();
        writes.write(&service, 2000).await?;

        let first = with_role(t, "pair", "primary", 1).await?.remove(0);
        wait_replicated(&service).await?;
        t.kill_container(&first, engine).await?;
        writes.write(&sentinels, 100).await?;
        t.wait_restarted(&first).await?;
        t.wait_running("pair").await?;
        assert_eq!(with_role(t, "pair", "secondary", 1).await?, [first]);
        writes.check(&service).await?;

        let before = t.list("Pod", "kubeblocks.io/role").await?;
        let started = Instant::now();
        t.set("Cluster", "pair", "/spec/componentSpecs/0/resources/limits/memory", json!("300Mi")).await?;
        writes.write_during(&service, t.wait_running("pair")).await?;
        println!("the update paused writes for {:.1?} at most", writes.longest_pause(started));
        let after = t.list("Pod", "kubeblocks.io/role").await?;
        assert!(after.len() == 2 && after.iter().zip(&before).all(|(new, old)| uid(new) != uid(old)));
        writes.check(&sentinels).await?;

        replace_pods(t, "pair", &t.pods("pair").await?).await?;
        writes.write(&sentinels, 100).await?;
        writes.check(&service).await
    });
}

#[test]
fn redis_keeps_its_keys_through_a_crash_an_update_and_new_addresses() {
    survives_crashes_updates_and_new_addresses("redis");
}

#[test]
fn valkey_keeps_its_keys_through_a_crash_an_update_and_new_addresses() {
    survives_crashes_updates_and_new_addresses("valkey");
}

#[test]
fn a_primary_that_returns_empty_follows_its_replica_and_a_new_password_reaches_all() {
    Live::concurrent().run(async |t| {
        set_password(t, "the-first-password").await?;
        let account = "replicas: 2\n      systemAccounts: [{name: default, secretRef: {name: mine}}]";
        t.apply(&EXAMPLE.replace("replicas: 2", account)).await?;
        t.wait_running("pair").await?;
        let (old, _) = targets(t, "redis").await?;
        let writes = Writes::default();
        let pods = t.pods("pair").await?;
        writes.write(&old, 2000).await?;

        set_password(t, AWKWARD_PASSWORD).await?;
        let new = Target { password: AWKWARD_PASSWORD.into(), ..old.clone() };
        writes.write(&new, 100).await?;
        old.ask::<()>(&["PING"]).await?;
        // New Sentinels know nothing, and must come to watch the primary while the password changes.
        t.set("Cluster", "pair", "/spec/componentSpecs/1/replicas", json!(5)).await?;
        eventually("the old password to be retired", 90, async || {
            tokio::time::sleep(Duration::from_secs(2)).await;
            ensure!(old.ask::<()>(&["PING"]).await.is_err(), "it is still accepted");
            Ok(())
        })
        .await?;
        t.wait_running("pair").await?;
        let now = t.pods("pair").await?;
        assert!(now.len() == 7 && now[..5].iter().map(uid).eq(pods.iter().map(uid)), "a pod was restarted");
        let sentinels = targets(t, "redis").await?.1;
        for sentinel in &now[2..] {
            writes.write(&Target { host: t.pod_ip(name(sentinel)).await?, ..sentinels.clone() }, 1).await?;
        }

        // The primary is back long before the Sentinels would miss it.
        let primary = with_role(t, "pair", "primary", 1).await?.remove(0);
        wait_replicated(&new).await?;
        t.exec(&primary, "redis", &["sh", "-c", "rm -rf /data/*"]).await?;
        t.kill_container(&primary, "redis").await?;
        t.wait_restarted(&primary).await?;
        t.wait_running("pair").await?;
        assert_eq!(with_role(t, "pair", "secondary", 1).await?, [primary]);
        writes.check(&targets(t, "redis").await?.1).await?;
        wait_replicated(&new).await?;
        assert_not_leaked(t, AWKWARD_PASSWORD).await
    });
}

mod exclusive {
    use super::*;

    #[test]
    fn requests_on_redis_lose_no_write_although_the_operator_is_killed() {
        Live::exclusive().run(async |t| {
        t.apply(&EXAMPLE.replace("replicas: 2", "replicas: 2\n      serviceVersion: 7.2.11")).await?;
        t.wait_running("pair").await?;
        let (service, _) = targets(t, "redis").await?;
        let writes = Writes::default();
        for (kind, spec) in [
            ("Restart", json!({"restart": [{"componentName": "redis"}]})),
            ("VerticalScaling", json!({"verticalScaling": [{"componentName": "redis", "limits": {"memory": "300Mi"}}]})),
            ("Upgrade", json!({"upgrade": {"components": [{"componentName": "redis", "serviceVersion": "8.4.0"}]}})),
        ] {
            let started = Instant::now();
            writes.write_during(&service, operations::roll_through_a_crash(t, "pair", "redis", kind, spec)).await?;
            println!("{kind} took {:.0?}, and paused writes for {:.1?} at most", started.elapsed(), writes.longest_pause(started));
            writes.check(&service).await?;
        }
        assert!(service.ask::<String>(&["INFO", "server"]).await?.contains("redis_version:8."));

        let [primary, secondary] = [with_role(t, "pair", "primary", 1).await?, with_role(t, "pair", "secondary", 1).await?];
        let switchover = json!({"switchover": [{"componentName": "redis", "instanceName": primary[0], "candidateName": secondary[0]}]});
        operations::request(t, "pair", "switch", "Switchover", switchover).await?;
        writes.write_during(&service, operations::ends(t, "switch", "Succeed", "")).await?;
        assert_eq!(with_role(t, "pair", "primary", 1).await?, secondary);

        let started = Instant::now();
        writes.write_during(&service, crate::drain::drain_each_node(t, "pair")).await?;
        println!("the drains took {:.0?}, and paused writes for {:.1?} at most", started.elapsed(), writes.longest_pause(started));
        writes.check(&service).await
    });
    }
}
