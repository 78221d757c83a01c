//! Clients on every node that write numbered rows through the Service, and the check of what they were told.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ashlar_e2e::{Test, eventually};
use tokio::time::{sleep, timeout};

use super::client::{Client, Login};

pub const NODES: [&str; 3] = ["node1", "node2", "node3"];
/// One client of each node soon tries a new connection. The other waits, and so would hear a late acknowledgement.
const TIMEOUTS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(40)];
const WRITE_INTERVAL: Duration = Duration::from_millis(100);
const MAX_ROWS: u64 = 5_000_000;

#[derive(Clone)]
pub struct Ack {
    pub row: u64,
    pub begun: Instant,
    pub at: Instant,
    pub pod: String,
    /// The client's.
    pub node: &'static str,
}

#[derive(Default)]
struct Shared {
    acks: Mutex<Vec<Ack>>,
    rows: AtomicU64,
    is_over: AtomicBool,
}

/// They stop when this is dropped.
pub struct Writers {
    login: Login,
    shared: Arc<Shared>,
}

impl Writers {
    pub async fn start(t: &Test, login: Login) -> Result<Self> {
        for statement in ["CREATE SCHEMA ledger", "CREATE TABLE ledger.entries (id BIGINT PRIMARY KEY)"] {
            login.run(statement).await?;
        }
        let writers = Self { login, shared: Arc::default() };
        for node in NODES {
            let sandbox = t.sandbox.clone();
            let login = writers.login.clone();
            let shared = writers.shared.clone();
            std::thread::spawn(move || {
                sandbox.enter_node_network(node).unwrap();
                let clients = TIMEOUTS.map(|limit| write(&login, node, limit, &shared));
                let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
                runtime.block_on(futures::future::join_all(clients));
            });
        }
        writers.resume_everywhere().await?;
        Ok(writers)
    }

    /// Writes to one pod, as a client would on a node whose Service rules are out of date. Never returns.
    pub async fn write_directly(&self, login: Login, node: &str) {
        let node = NODES.into_iter().find(|it| *it == node).unwrap();
        write(&login, node, TIMEOUTS[0], &self.shared).await;
    }

    pub fn since(&self, start: Instant) -> Vec<Ack> {
        let acks = self.shared.acks.lock().unwrap();
        acks[acks.partition_point(|ack| ack.at < start)..].to_vec()
    }

    pub async fn resume_everywhere(&self) -> Result<()> {
        let start = Instant::now();
        eventually("a write from every node", 90, async || {
            let acks = self.since(start);
            ensure!(NODES.iter().all(|node| acks.iter().any(|ack| ack.node == *node && ack.begun > start)));
            Ok(())
        })
        .await
    }

    /// The longest time without a commit, for the clients that are not on `lost_node`.
    pub fn longest_pause(&self, start: Instant, lost_node: &str) -> Duration {
        let times = self.since(start).into_iter().filter(|ack| ack.node != lost_node).map(|ack| ack.at);
        let times: Vec<_> = [start].into_iter().chain(times).chain([Instant::now()]).collect();
        times.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or_default()
    }

    /// How many writes `former` acknowledged that began after another pod had acknowledged one.
    /// If `former` was elected again, its new term begins after the other pod's last acknowledgement.
    pub fn stale_acks(&self, start: Instant, former: &str, is_back: bool) -> usize {
        let mut acks = self.since(start);
        if is_back {
            acks.truncate(acks.iter().rposition(|ack| ack.pod != former).unwrap_or(0));
        }
        let promotion = acks.iter().find(|ack| ack.pod != former).map(|ack| ack.at);
        acks.iter().filter(|ack| ack.pod == former && promotion.is_some_and(|time| ack.begun > time)).count()
    }

    /// How many rows were acknowledged in all, and how many of them the primary lacks.
    pub async fn count_lost(&self) -> Result<(usize, usize)> {
        let acked: Vec<u64> = self.shared.acks.lock().unwrap().iter().map(|ack| ack.row).collect();
        let read = async || self.login.connect().await?.column("SELECT id FROM ledger.entries").await;
        let held = eventually("the rows", 60, async || timeout(Duration::from_secs(20), read()).await?).await?;
        let held: HashSet<u64> = held.iter().map(|id| id.parse()).collect::<Result<_, _>>()?;
        Ok((acked.len(), acked.iter().filter(|row| !held.contains(row)).count()))
    }
}

impl Drop for Writers {
    fn drop(&mut self) {
        self.shared.is_over.store(true, Ordering::Relaxed);
    }
}

async fn write(login: &Login, node: &'static str, limit: Duration, shared: &Shared) {
    let mut kept: Option<(Client, String)> = None;
    while !shared.is_over.load(Ordering::Relaxed) && shared.rows.load(Ordering::Relaxed) < MAX_ROWS {
        let attempt = async {
            let (mut client, pod) = match kept.take() {
                Some(kept) => kept,
                None => {
                    let mut client = login.connect().await?;
                    let pod = client.pod().await?;
                    (client, pod)
                }
            };
            let row = shared.rows.fetch_add(1, Ordering::Relaxed);
            let begun = Instant::now();
            client.column(&format!("INSERT INTO ledger.entries VALUES ({row})")).await?;
            let mut acks = shared.acks.lock().unwrap();
            acks.push(Ack { row, begun, at: Instant::now(), pod: pod.clone(), node });
            anyhow::Ok((client, pod))
        };
        kept = timeout(limit, attempt).await.ok().and_then(Result::ok);
        sleep(WRITE_INTERVAL).await;
    }
}
