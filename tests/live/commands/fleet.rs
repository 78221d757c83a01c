//! Every engine under the commands, the console and Prometheus, and the console over a large fleet.

use std::time::Instant;

use anyhow::Result;
use ashlar_e2e::{Live, is_full_size};
use futures::{StreamExt, TryStreamExt};
use serde_json::{Value, json};

use super::browser::{Browser, ESCAPE};
use super::console::MARKUP;
use super::{User, monitoring};

const ROUTES: [(&str, &str, &str); 5] = [
    ("events", "payment.*", "billing"),
    ("events", "order.shipped", "emails"),
    ("retries", "emails", "emails"),
    ("events", "#", "audit"),
    ("retries", "dead", MARKUP),
];

async fn declare_routes(user: &User<'_>) -> Result<()> {
    user.t.apply(include_str!("../../../examples/rabbitmq-topology.yaml")).await?;
    let declare = async |kind: &str, name: String, mut spec: Value| {
        spec["vhost"] = "shop".into();
        spec["rabbitmqClusterReference"] = json!({"name": "broker"});
        let object =
            json!({"apiVersion": "rabbitmq.com/v1beta1", "kind": kind, "metadata": {"name": name}, "spec": spec});
        user.t.apply(&object.to_string()).await
    };
    declare("Exchange", "retries".into(), json!({"name": "retries", "durable": true})).await?;
    for (index, (source, key, queue)) in ROUTES.into_iter().enumerate() {
        if queue != MARKUP {
            declare("Queue", queue.into(), json!({"name": queue, "type": "quorum"})).await?;
        }
        let binding = json!({"source": source, "routingKey": key, "destination": queue, "destinationType": "queue"});
        declare("Binding", format!("route-{index}"), binding).await?;
    }
    Ok(())
}

mod exclusive {
    use super::*;

    #[test]
    fn every_engine_is_reached_shown_and_scraped() {
        Live::exclusive().in_namespace("shop").run(async |t| {
        let user = User::new(t).await?;
        user.ok("ashlar sandbox s3").await?;
        t.apply(
            &include_str!("../../../examples/backup.yaml")
                .replace("name: shop", "name: orders")
                .replace("\"true\"", "\"false\""),
        )
        .await?;
        t.apply(include_str!("../../../examples/redis-shards.yaml")).await?;
        t.apply(include_str!("../../../examples/camellia.yaml")).await?;
        user.ok("ashlar create rabbitmq broker --replicas 1 --memory 512Mi --no-wait && ashlar create mysql billing")
            .await?;
        declare_routes(&user).await?;
        let secure =
            "ashlar create valkey sessions --version 8.1.3 --dry-run | sed 's/^\\( *\\)replicas:/\\1tls: true\\n&/'";
        user.ok(&format!("{secure} | kubectl create -f -")).await?;
        for cluster in ["orders", "sharded", "front", "broker", "sessions"] {
            t.wait_running(cluster).await?;
        }
        for (line, answer) in [
            ("billing -- select 6*7", "42"),
            ("broker -- list_vhosts", "shop"),
            ("sharded -- incrby a 42", "42"),
            ("sessions -- ping", "PONG"),
        ] {
            assert!(user.ok(&format!("set -f; ashlar connect {line}")).await?.contains(answer));
        }
        assert!(user.start("ashlar connect front").await?.line.starts_with("redis://127.0.0.1:"));
        user.ok("ashlar stop sessions && ashlar start sessions && ashlar upgrade sessions").await?;
        assert_ne!(user.status("sessions").await?["version"], "8.1.3");
        user.ok("ashlar restart sessions && ashlar scale sessions --storage 20Gi --cpu 1 && ashlar status sharded")
            .await?;

        let console = user.start("ashlar console").await?;
        let browser = Browser::start(t).await?;
        browser.open(&console.line).await?;
        browser.click("[id='shop/orders']").await?;
        for (button, step, kind) in
            [("#back-up", "create Backup", "Backup"), ("#restart-postgresql", "restart 2 pods", "Restart")]
        {
            browser.click(button).await?;
            browser.shows("dialog", step).await?;
            browser.screenshot(kind).await?;
            browser.click("#run").await?;
            browser.shows("#history li", kind).await?;
            browser.shows("#history li", "Succeed").await?;
        }
        browser.shows("p.window", "Restores to any time").await?;
        let time = jiff::Timestamp::now();
        user.ok(&format!("ashlar restore earlier --from orders --time {time} && ashlar delete earlier --yes")).await?;
        let primary = user.primary("orders").await?;
        t.kill_container(&primary, "postgresql").await?;
        t.wait_restarted(&primary).await?;
        t.wait_running("orders").await?;
        let metrics = [
            "ashlar_failovers_total",
            "ashlar_switchovers_total",
            "ashlar_certificate_expiry_timestamp_seconds",
            "mysql_slave_status_slave_io_running",
            "mysql_global_status_commands_total",
            "redis_cluster_state",
        ];
        monitoring::check(t, &["pg_", "mysql_", "redis_", "rabbitmq_"], &metrics).await?;

        user.ok("ashlar scale orders --replicas 3 && ashlar scale orders --memory 900Gi --no-wait").await?;
        browser.shows("#cause", "longer than normal").await?;
        browser.screenshot("cluster").await?;
        user.ok("ashlar status orders && ashlar list").await?;
        for (cluster, selector, words) in [("sharded", ".neighbour", "front"), ("broker", "#routing", "<img src=x")] {
            browser.press(&ESCAPE.to_string()).await?;
            browser.click(&format!("[id='shop/{cluster}']")).await?;
            browser.shows(selector, words).await?;
            browser.screenshot(cluster).await?;
        }
        browser.press(&ESCAPE.to_string()).await?;
        browser.shows("tbody tr", "Unschedulable").await?;
        browser.screenshot("fleet").await?;
        assert_eq!(browser.errors().await?, [(); 0].map(|()| Value::Null));
        Ok(())
    });
    }

    #[test]
    fn the_console_is_quick_with_a_thousand_clusters() {
        Live::exclusive().run(async |t| {
            let user = User::new(t).await?;
            user.ok("ashlar create redis real").await?;
            // Each waits for a definition, so that it has a status and costs no pod.
            let component = json!({"name": "store", "componentDef": "absent", "replicas": 3});
            let clusters = (0..1000)
                .map(|index| Ok(crate::store::cluster(&format!("db{index}"), std::slice::from_ref(&component))));
            futures::stream::iter(clusters).boxed().try_for_each_concurrent(8, |cluster| t.create(cluster)).await?;
            t.wait_reason("db999", &["absent"]).await?;
            let console = user.start("ashlar console").await?;
            let browser = Browser::start(t).await?;
            let timed = async |what: &str, work: std::pin::Pin<&mut dyn Future<Output = Result<()>>>| {
                let began = Instant::now();
                work.await?;
                println!("{what} took {:.1?}", began.elapsed());
                assert!(began.elapsed().as_secs() < 10 || !is_full_size());
                anyhow::Ok(())
            };
            timed(
                "the first page",
                std::pin::pin!(async {
                    browser.open(&console.line).await.and(browser.shows("#more", "801 more").await)
                }),
            )
            .await?;
            timed(
                "all rows",
                std::pin::pin!(async {
                    browser.click("#more").await.and(browser.shows("tbody tr:last-child", "real").await)
                }),
            )
            .await?;
            timed(
                "a search",
                std::pin::pin!(async { browser.press("/real").await.and(browser.shows("tbody tr", "real").await) }),
            )
            .await?;
            timed(
                "a Cluster",
                std::pin::pin!(async { browser.click("a.row").await.and(browser.shows(".pod", "Ready").await) }),
            )
            .await?;
            timed(
                "a plan",
                std::pin::pin!(async {
                    browser.click("#restart-redis").await.and(browser.shows("dialog", "restart 1 pod").await)
                }),
            )
            .await?;
            t.renew_sandbox(&[]).await
        });
    }
}
