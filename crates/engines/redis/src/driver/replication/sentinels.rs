//! The Sentinels, as the driver of a server sees and corrects them.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use anyhow::Context as _;
use ashlar_agent::Context;

use crate::driver::{Shared, account::Account, info, link::Link, list, port, sentinel};

/// How long a primary is silent before it is failed over.
const DOWN_AFTER_MILLIS: u32 = 4000;
/// A vote that nobody won is repeated after twice this.
const FAILOVER_TIMEOUT_MILLIS: u32 = 10_000;

type Fields = BTreeMap<String, String>;

pub struct Sentinels {
    context: Context,
    account: Arc<Account>,
    /// The name under which they know the primary.
    name: String,
    known: Shared<BTreeMap<String, Arc<Sentinel>>>,
}

struct Sentinel {
    link: Link,
    /// The password and the quorum that this driver last gave it.
    given: Shared<Option<(String, usize)>>,
}

/// What one Sentinel believes.
pub struct Belief {
    sentinel: Arc<Sentinel>,
    /// None when it watches nothing.
    pub primary: Option<SocketAddr>,
    pub epoch: u64,
    /// It has missed the primary for long enough to start a failover.
    pub suspects: bool,
    pub failing_over: bool,
    pub replicas: usize,
    pub other_sentinels: usize,
}

/// The primary according to the Sentinels with the newest epoch.
pub fn named(beliefs: &[Belief]) -> Option<SocketAddr> {
    let agreeing = |belief: &Belief| beliefs.iter().filter(|other| other.primary == belief.primary).count();
    let watching = beliefs.iter().filter(|belief| belief.primary.is_some());
    watching.max_by_key(|belief| (belief.epoch, agreeing(belief)))?.primary
}

impl Sentinels {
    pub fn new(context: &Context) -> anyhow::Result<Self> {
        let name = match context.var("CUSTOM_SENTINEL_MASTER_NAME").filter(|name| !name.is_empty()) {
            Some(name) => name,
            None => context.require("REDIS_COMPONENT_NAME")?,
        };
        anyhow::ensure!(
            name.chars().all(|c| c.is_ascii_alphanumeric() || ".-_".contains(c)),
            "CUSTOM_SENTINEL_MASTER_NAME may hold only letters, digits and . - _"
        );
        let account = Arc::new(Account::new(context, "SENTINEL_PASSWORD")?);
        Ok(Self { context: context.clone(), account, name, known: Shared::default() })
    }

    fn hosts(&self) -> Vec<String> {
        list(&self.context, "SENTINEL_POD_FQDN_LIST")
    }

    /// How many the Cluster should have.
    pub fn count(&self) -> usize {
        self.hosts().len()
    }

    pub fn quorum(&self) -> usize {
        self.count() / 2 + 1
    }

    /// The beliefs of those that answer.
    pub async fn poll(&self) -> Vec<Belief> {
        let port = port(&self.context, "SENTINEL_HOST_NETWORK_PORT", sentinel::PORT);
        let hosts = self.hosts();
        let sentinels: Vec<_> = self.known.with(|known| {
            let keys: Vec<_> = hosts.iter().map(|host| format!("{host}:{port}")).collect();
            known.retain(|key, _| keys.contains(key));
            let new =
                |host| Arc::new(Sentinel { link: Link::new(host, port, &self.account), given: Shared::default() });
            hosts.iter().zip(keys).map(|(host, key)| known.entry(key).or_insert_with(|| new(host)).clone()).collect()
        });
        let beliefs = futures::future::join_all(sentinels.into_iter().map(|sentinel| self.ask(sentinel))).await;
        beliefs.into_iter().flatten().collect()
    }

    async fn ask(&self, sentinel: Arc<Sentinel>) -> Option<Belief> {
        let watched: Vec<Fields> = sentinel.link.ask(("SENTINEL", "MASTERS")).await.ok()?;
        let ours = watched.into_iter().find(|fields| fields.get("name") == Some(&self.name)).unwrap_or_default();
        let get = |name: &str| ours.get(name).map_or("", String::as_str);
        Some(Belief {
            sentinel,
            primary: info::address(get("ip"), get("port")),
            epoch: get("config-epoch").parse().unwrap_or(0),
            suspects: get("flags").contains("_down"),
            failing_over: get("flags").contains("failover_in_progress"),
            replicas: get("num-slaves").parse().unwrap_or(0),
            other_sentinels: get("num-other-sentinels").parse().unwrap_or(0),
        })
    }

    /// Makes a Sentinel watch `primary`. `epoch` must be newer than that of every Sentinel.
    ///
    /// Removing and adding the primary would reset its epoch, and a Sentinel not yet corrected would win it back.
    /// So it gets the announcement that another Sentinel would send after a failover, which also makes it tell
    /// its subscribers.
    pub async fn point(&self, belief: &Belief, primary: SocketAddr, epoch: u64) -> anyhow::Result<()> {
        let link = &belief.sentinel.link;
        let name = &self.name;
        let ip = primary.ip().to_string();
        let port = primary.port();
        if belief.primary.is_some() {
            let others: Vec<Fields> = link.ask(("SENTINEL", "SENTINELS", name)).await?;
            if let Some(other) = others.first() {
                let sender = ["ip", "port", "runid"].map(|field| other.get(field).map_or("", String::as_str)).join(",");
                let hello = format!("{sender},{epoch},{name},{ip},{port},{epoch}");
                return link.run(("PUBLISH", "__sentinel__:hello", hello)).await;
            }
            link.run(("SENTINEL", "REMOVE", name)).await?;
        }
        belief.sentinel.given.set(None);
        link.run(("SENTINEL", "MONITOR", name, ip, port, self.quorum())).await
    }

    /// Gives a Sentinel the servers' login, the quorum and the timeouts, unless it has them.
    pub async fn equip(&self, belief: &Belief, servers: &Account) -> anyhow::Result<()> {
        let wanted = (servers.established().context("the server has not started")?, self.quorum());
        if belief.sentinel.given.get().as_ref() != Some(&wanted) {
            let login = ("auth-user", &servers.user, "auth-pass", &wanted.0);
            let timeouts = ("down-after-milliseconds", DOWN_AFTER_MILLIS, "failover-timeout", FAILOVER_TIMEOUT_MILLIS);
            belief.sentinel.link.run(("SENTINEL", "SET", &self.name, login, timeouts, "quorum", wanted.1)).await?;
            belief.sentinel.given.set(Some(wanted));
        }
        Ok(())
    }

    /// Makes a Sentinel forget its replicas and peers. It finds the living ones again within seconds.
    pub async fn reset(&self, belief: &Belief) -> anyhow::Result<()> {
        belief.sentinel.link.run(("SENTINEL", "RESET", &self.name)).await
    }
}
