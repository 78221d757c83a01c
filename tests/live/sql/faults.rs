//! Faults under writing clients. Each hits both engines at once, so that a round takes the time of one.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ashlar_e2e::{Live, SYSTEM_NAMESPACE, Test, eventually, name, size};
use ashlar_sandbox::Loss;
use futures::future::try_join_all;
use serde_json::json;
use strum::VariantArray;
use tokio::time::sleep;

use super::{Database, ENGINES, Engine, Writers, writers::NODES};

/// How long a partition lasts after the promotion, for the clients on the old primary's side to be misled.
const AFTERMATH: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::EnumString, VariantArray)]
enum Fault {
    Switchover,
    PodDeleted,
    ProcessKilled,
    ContainerKilled,
    ProcessFrozen,
    NodeCut,
    OneWayPartition,
    OperatorKilled,
    ApiServerDown,
    AllPodsDeleted,
    NodeCutWithOperator,
}

struct Subject<'a> {
    database: Database<'a>,
    writers: Writers,
}

struct Suite<'a> {
    t: &'a Test,
    subjects: Vec<Subject<'a>>,
    pauses: BTreeMap<(&'static str, Fault), Vec<Duration>>,
}

/// The pod of the operator that leads, and its node.
pub async fn leading_operator(t: &Test) -> Result<(String, String)> {
    eventually("an operator to lead", 90, async || {
        let leases = t.list_in(SYSTEM_NAMESPACE, "Lease", "").await?;
        let pods = t.list_in(SYSTEM_NAMESPACE, "Pod", "app.kubernetes.io/name=ashlar-operator").await?;
        let pod = pods.iter().find(|pod| leases.iter().any(|it| it["spec"]["holderIdentity"] == name(pod)));
        let pod = pod.filter(|pod| ashlar_e2e::is_pod_ready(pod)).context("none does")?;
        Ok((name(pod).into(), pod["spec"]["nodeName"].as_str().unwrap_or_default().into()))
    })
    .await
}

impl<'a> Suite<'a> {
    async fn start(t: &'a Test) -> Result<Self> {
        let apart = json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [
            {"topologyKey": "kubernetes.io/hostname", "labelSelector": {}, "matchLabelKeys": ["app.kubernetes.io/instance"]},
        ]}});
        let subject = async |engine| {
            let database = Database::create(t, engine, json!({"schedulingPolicy": {"affinity": apart}})).await?;
            anyhow::Ok(Subject { database, writers: database.writers().await? })
        };
        Ok(Self { t, subjects: try_join_all(ENGINES.map(subject)).await?, pauses: BTreeMap::new() })
    }

    async fn each<T>(&self, work: impl AsyncFn(&Subject) -> Result<T>) -> Result<Vec<T>> {
        try_join_all(self.subjects.iter().map(|subject| work(subject))).await
    }

    /// Brings both primaries to one node, with or without the leading operator, and returns its name.
    async fn move_primaries_to_one_node(&self, with_operator: bool) -> Result<String> {
        let t = self.t;
        let (_, operators) = leading_operator(self.t).await?;
        let node_of = async |pod: &str| {
            anyhow::Ok(t.get("Pod", pod).await?["spec"]["nodeName"].as_str().unwrap_or_default().to_owned())
        };
        let held = self.each(async |it| node_of(&it.database.primary().await?).await).await?;
        let mut nodes = held.iter().rev().map(String::as_str).chain(NODES);
        let node = nodes.find(|node| (*node == operators) == with_operator).context("no node will do")?;
        self.each(async |Subject { database, .. }| {
            for replica in database.replicas().await? {
                if node_of(&replica).await? == node {
                    database.switch_to(&replica).await?;
                }
            }
            Ok(())
        })
        .await?;
        Ok(node.into())
    }

    async fn inject(&self, fault: Fault, node: &str, round: usize) -> Result<()> {
        let t = self.t;
        let sandbox = self.t.sandbox.clone();
        let owned = node.to_owned();
        let signal = async |name: &str| {
            // Every process of the container but the agent.
            self.each(async |it| {
                it.database.shell(&it.database.primary().await?, &format!("kill -s {name} -- -1")).await
            })
            .await
        };
        match fault {
            Fault::Switchover => self
                .each(async |it| it.database.switch_to(&it.database.replicas().await?[round % 2]).await)
                .await
                .map(drop),
            Fault::PodDeleted => {
                self.each(async |it| t.delete("Pod", &it.database.primary().await?).await).await.map(drop)
            }
            Fault::ProcessKilled => signal("KILL").await.map(drop),
            Fault::ProcessFrozen => signal("STOP").await.map(drop),
            Fault::ContainerKilled => self
                .each(async |it| t.kill_container(&it.database.primary().await?, it.database.component_name).await)
                .await
                .map(drop),
            Fault::NodeCut | Fault::NodeCutWithOperator => t.connect_node(node, false).await,
            Fault::OneWayPartition => {
                t.on_host(async move { sandbox.lose_packets(&owned, Some([Loss::Inbound, Loss::Outbound][round % 2])) })
                    .await
            }
            Fault::OperatorKilled => {
                let (operator, _) = leading_operator(t).await?;
                let database = self.subjects[round % 2].database;
                let epoch = database.epoch().await?;
                let kill = async {
                    let election = async {
                        while database.epoch().await? == epoch {}
                        anyhow::Ok(())
                    };
                    tokio::time::timeout(Duration::from_secs(60), election).await??;
                    t.on_host(async move { sandbox.kill_container(SYSTEM_NAMESPACE, &operator, "operator").await })
                        .await
                };
                tokio::try_join!(signal("KILL"), kill).map(drop)
            }
            Fault::ApiServerDown => t.on_host(async move { sandbox.kill_api_server() }).await,
            Fault::AllPodsDeleted => {
                let pods = t.list("Pod", "").await?;
                try_join_all(pods.iter().map(|pod| t.delete("Pod", name(pod)))).await?;
                try_join_all(pods.iter().map(|pod| t.wait_replaced(pod))).await.map(drop)
            }
        }
    }

    async fn heal(&self, fault: Fault, node: &str) -> Result<()> {
        let t = self.t;
        let sandbox = self.t.sandbox.clone();
        let owned = node.to_owned();
        match fault {
            Fault::NodeCut | Fault::NodeCutWithOperator => t.connect_node(node, true).await,
            Fault::OneWayPartition => t.on_host(async move { sandbox.lose_packets(&owned, None) }).await,
            Fault::ApiServerDown => {
                eventually("the API server", 120, async || t.kubectl(&["get", "--raw", "/readyz"]).await)
                    .await
                    .map(drop)
            }
            // A new pod has no restarts, so the kubelet's back-off does not grow from round to round.
            Fault::OperatorKilled => {
                self.each(async |it| it.writers.resume_everywhere().await).await?;
                let (operator, _) = leading_operator(t).await?;
                t.kubectl(&["delete", "pod", "--namespace", SYSTEM_NAMESPACE, &operator]).await.map(drop)
            }
            _ => Ok(()),
        }
    }

    /// Returns, for each engine, how many rows are lost and how many the old primary acknowledged too late.
    async fn play(&mut self, fault: Fault, round: usize) -> Result<Vec<(usize, usize)>> {
        let is_partition = matches!(fault, Fault::NodeCut | Fault::OneWayPartition | Fault::NodeCutWithOperator);
        // A primary that is back before the operator is stays.
        let must_move = !matches!(fault, Fault::OperatorKilled | Fault::ApiServerDown | Fault::AllPodsDeleted);
        let node = if is_partition {
            self.move_primaries_to_one_node(fault == Fault::NodeCutWithOperator).await?
        } else {
            String::new()
        };
        self.each(async |it| it.writers.resume_everywhere().await).await?;
        let before = self.each(async |it| Ok((it.database.primary().await?, it.database.epoch().await?))).await?;
        let start = Instant::now();
        let all = || self.subjects.iter().zip(&before);

        self.inject(fault, &node, round).await?;
        let resumed = try_join_all(all().filter(|_| must_move).map(|(it, (former, _))| {
            eventually("a write on a new primary", 90, async move || {
                ensure!(it.writers.since(start).iter().any(|ack| ack.pod != *former));
                Ok(())
            })
        }))
        .await;
        sleep(if is_partition { AFTERMATH } else { Duration::ZERO }).await;
        self.heal(fault, &node).await?;
        resumed?;
        let healthy = all().map(|(it, (_, epoch))| it.database.wait_healthy_after(epoch - i64::from(!must_move)));
        let direct_writers = all().map(async |(it, (former, _))| {
            it.writers.write_directly(it.database.login_at(former).await?, &node).await;
            anyhow::Ok(())
        });
        tokio::select! {
            result = try_join_all(healthy) => result?,
            result = try_join_all(direct_writers), if is_partition => result?,
        };
        self.each(async |it| it.writers.resume_everywhere().await).await?;

        let mut losses = Vec::new();
        let mut pauses = Vec::new();
        for (Subject { database, writers }, (former, epoch)) in all() {
            let pause = writers.longest_pause(start, &node);
            let (rows, lost) = writers.count_lost().await?;
            let elections = database.epoch().await? - epoch;
            let stale = writers.stale_acks(start, former, elections > 1 && database.primary().await? == *former);
            println!(
                "round {round}, {fault:?}, {}: paused {pause:.1?}, healthy after {:.0?}, {elections} elections, {lost} of {rows} rows lost, {stale} stale",
                database.component_name,
                start.elapsed()
            );
            ensure!(fault != Fault::ApiServerDown || elections == 0, "a healthy primary was replaced");
            losses.push((lost, stale));
            pauses.push(((database.component_name, fault), pause));
        }
        for (key, pause) in pauses {
            self.pauses.entry(key).or_default().push(pause);
        }
        Ok(losses)
    }

    async fn survive(&mut self, faults: &[Fault], round: usize) -> Result<()> {
        for &fault in faults {
            let losses = self.play(fault, round).await.with_context(|| format!("round {round} of {fault:?}"))?;
            ensure!(losses == [(0, 0); 2], "round {round} of {fault:?}: lost and stale rows {losses:?}");
        }
        Ok(())
    }

    fn print_pauses(&mut self) {
        for ((engine, fault), pauses) in &mut self.pauses {
            pauses.sort();
            let median = (pauses[(pauses.len() - 1) / 2] + pauses[pauses.len() / 2]) / 2;
            println!(
                "{engine} {fault:?}: {} rounds, median {median:.1?}, longest {:.1?}",
                pauses.len(),
                pauses[pauses.len() - 1]
            );
        }
    }
}

mod exclusive {
    use super::*;

    #[test]
    fn no_acknowledged_row_is_lost_to_a_failover_unless_commits_are_asynchronous() {
        Live::exclusive().run(async |t| {
            let mut suite = Suite::start(t).await?;
            suite.survive(&[Fault::PodDeleted, Fault::ProcessKilled, Fault::NodeCut], 0).await?;
            suite.each(async |it| it.database.set_durability("Asynchronous").await).await?;
            let losses = suite.play(Fault::OneWayPartition, 1).await?;
            assert!(losses.iter().all(|(lost, stale)| *lost > 0 && *stale > 0), "the checker saw only {losses:?}");
            Ok(())
        });
    }

    #[test]
    fn a_lone_replica_restarts_without_the_operator() {
        Live::exclusive().run(async |t| {
            let database = Database::create(t, Engine::Postgres, json!({"replicas": 1})).await?;
            let login = database.login().await?;
            let pod = database.primary().await?;
            let epoch = database.epoch().await?;
            eventually("the Service", 30, async || login.run("CREATE TABLE kept AS SELECT 7 AS n").await).await?;
            t.scale_operator(0).await?;
            let alone = async {
                eventually("the operator to end", 60, async || {
                    let pods = t.list_in(SYSTEM_NAMESPACE, "Pod", "app.kubernetes.io/name=ashlar-operator").await?;
                    pods.is_empty().then_some(()).context("it runs")
                })
                .await?;
                t.kill_container(&pod, database.component_name).await?;
                t.wait_restarted(&pod).await?;
                eventually("a commit", 30, async || login.value("UPDATE kept SET n = n RETURNING n").await).await
            };
            let kept = alone.await;
            t.scale_operator(1).await?;
            assert_eq!(kept?, "7");
            database.wait_healthy_after(epoch - 1).await
        });
    }

    /// `ASHLAR_ROUNDS` sets the number of rounds, and `ASHLAR_FAULTS` chooses faults: `Switchover,NodeCut`.
    #[test]
    fn no_fault_loses_a_row_in_any_round() {
        let rounds = std::env::var("ASHLAR_ROUNDS").map_or(size(1, 20), |rounds| rounds.parse().unwrap());
        let chosen = |names: String| names.split(',').map(|name| name.trim().parse().expect(name)).collect();
        let faults: Vec<Fault> = std::env::var("ASHLAR_FAULTS").map_or(Fault::VARIANTS.into(), chosen);
        Live::exclusive().run(async |t| {
            t.scale_operator(2).await?;
            let mut suite = Suite::start(t).await?;
            let all = async {
                for round in 0..rounds {
                    suite.survive(&faults, round).await?;
                }
                Ok(())
            };
            let outcome = all.await;
            suite.print_pauses();
            t.scale_operator(1).await.and(outcome)
        });
    }

    #[test]
    fn a_saturated_processor_causes_no_failover() {
        Live::exclusive().run(async |t| {
            let suite = Suite::start(t).await?;
            let start = Instant::now();
            let epochs = suite.each(async |it| it.database.epoch().await).await?;
            let seconds = size(60, 600);
            let spin = format!("for i in $(seq 16); do timeout {seconds} sh -c 'while :; do :; done' & done; wait");
            let saturate = async |it: &Subject| {
                let pods = t.pods(it.database.cluster).await?;
                try_join_all(pods.iter().map(|pod| it.database.shell(name(pod), &spin))).await
            };
            suite.each(saturate).await?;
            for Subject { database, writers } in &suite.subjects {
                let pause = writers.longest_pause(start, "");
                let (rows, lost) = writers.count_lost().await?;
                println!("{}: {rows} rows, longest pause {pause:.1?}", database.component_name);
                assert_eq!(lost, 0);
            }
            assert!(start.elapsed().as_secs() >= seconds);
            assert_eq!(suite.each(async |it| it.database.epoch().await).await?, epochs);
            Ok(())
        });
    }
}
