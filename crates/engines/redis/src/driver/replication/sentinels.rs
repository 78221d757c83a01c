//! Reading and correcting the Sentinels' configuration, from the driver of a server.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use anyhow::Context as _;
use ashlar_agent::Context;

use crate::driver::{Shared, account::Account, connection::Connection, info, list, port, sentinel};

/// How long a primary may be unreachable before the Sentinels fail it over.
const DOWN_AFTER_MILLIS: u32 = 4000;
/// Sentinel repeats an election that nobody won after twice this time.
const FAILOVER_TIMEOUT_MILLIS: u32 = 10_000;

type Fields = BTreeMap<String, String>;

pub struct Sentinels {
    context: Context,
    account: Arc<Account>,
    /// The master name under which the Sentinels monitor the primary.
    name: String,
    known: Shared<BTreeMap<String, Arc<Sentinel>>>,
}

struct Sentinel {
    connection: Connection,
    /// The password and the quorum that this driver last set on the Sentinel.
    configured: Shared<Option<(String, usize)>>,
}

/// What one Sentinel reports in `SENTINEL MASTERS` for this master name.
pub struct SentinelView {
    sentinel: Arc<Sentinel>,
    /// None if the Sentinel does not monitor this master name.
    pub primary: Option<SocketAddr>,
    /// The config epoch.
    pub epoch: u64,
    /// The Sentinel flags the primary as `s_down` or `o_down`.
    pub primary_down: bool,
    pub failing_over: bool,
    pub replicas: usize,
    pub other_sentinels: usize,
}

/// The primary according to the Sentinels with the highest config epoch.
pub fn named_primary(views: &[SentinelView]) -> Option<SocketAddr> {
    let agreeing = |view: &SentinelView| views.iter().filter(|other| other.primary == view.primary).count();
    let watching = views.iter().filter(|view| view.primary.is_some());
    watching.max_by_key(|view| (view.epoch, agreeing(view)))?.primary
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

    /// How many Sentinels the Cluster should have.
    pub fn count(&self) -> usize {
        self.hosts().len()
    }

    pub fn quorum(&self) -> usize {
        self.count() / 2 + 1
    }

    /// The views of the Sentinels that answer.
    pub async fn poll(&self) -> Vec<SentinelView> {
        let port = port(&self.context, "SENTINEL_HOST_NETWORK_PORT", sentinel::PORT);
        let hosts = self.hosts();
        let sentinels: Vec<_> = self.known.with(|known| {
            let keys: Vec<_> = hosts.iter().map(|host| format!("{host}:{port}")).collect();
            known.retain(|key, _| keys.contains(key));
            let new = |host| {
                Arc::new(Sentinel {
                    connection: Connection::new(host, port, &self.account),
                    configured: Shared::default(),
                })
            };
            hosts.iter().zip(keys).map(|(host, key)| known.entry(key).or_insert_with(|| new(host)).clone()).collect()
        });
        let views = futures::future::join_all(sentinels.into_iter().map(|sentinel| self.ask(sentinel))).await;
        views.into_iter().flatten().collect()
    }

    async fn ask(&self, sentinel: Arc<Sentinel>) -> Option<SentinelView> {
        let watched: Vec<Fields> = sentinel.connection.ask(("SENTINEL", "MASTERS")).await.ok()?;
        let ours = watched.into_iter().find(|fields| fields.get("name") == Some(&self.name)).unwrap_or_default();
        let get = |name: &str| ours.get(name).map_or("", String::as_str);
        Some(SentinelView {
            sentinel,
            primary: info::address(get("ip"), get("port")),
            epoch: get("config-epoch").parse().unwrap_or(0),
            primary_down: get("flags").contains("_down"),
            failing_over: get("flags").contains("failover_in_progress"),
            replicas: get("num-slaves").parse().unwrap_or(0),
            other_sentinels: get("num-other-sentinels").parse().unwrap_or(0),
        })
    }

    /// Makes a Sentinel monitor `primary`. `epoch` must be higher than every Sentinel's config epoch.
    ///
    /// `SENTINEL REMOVE` and `MONITOR` would reset the epoch, and a Sentinel that is not corrected yet would spread the
    /// old address again. So the driver publishes the hello message that another Sentinel would send after a failover,
    /// which also makes this Sentinel notify its subscribers.
    pub async fn set_primary(&self, view: &SentinelView, primary: SocketAddr, epoch: u64) -> anyhow::Result<()> {
        let connection = &view.sentinel.connection;
        let name = &self.name;
        let ip = primary.ip().to_string();
        let port = primary.port();
        if view.primary.is_some() {
            let others: Vec<Fields> = connection.ask(("SENTINEL", "SENTINELS", name)).await?;
            if let Some(other) = others.first() {
                let sender = ["ip", "port", "runid"].map(|field| other.get(field).map_or("", String::as_str)).join(",");
                let hello = format!("{sender},{epoch},{name},{ip},{port},{epoch}");
                return connection.run(("PUBLISH", "__sentinel__:hello", hello)).await;
            }
            connection.run(("SENTINEL", "REMOVE", name)).await?;
        }
        view.sentinel.configured.set(None);
        connection.run(("SENTINEL", "MONITOR", name, ip, port, self.quorum())).await
    }

    /// Sets the servers' credentials, the quorum and the timeouts on a Sentinel, unless they are set already.
    pub async fn configure(&self, view: &SentinelView, servers: &Account) -> anyhow::Result<()> {
        let desired = (servers.established().context("the server has not started")?, self.quorum());
        if view.sentinel.configured.get().as_ref() != Some(&desired) {
            let login = ("auth-user", &servers.user, "auth-pass", &desired.0);
            let timeouts = ("down-after-milliseconds", DOWN_AFTER_MILLIS, "failover-timeout", FAILOVER_TIMEOUT_MILLIS);
            view.sentinel.connection.run(("SENTINEL", "SET", &self.name, login, timeouts, "quorum", desired.1)).await?;
            view.sentinel.configured.set(Some(desired));
        }
        Ok(())
    }

    /// Makes a Sentinel forget its replicas and the other Sentinels. It rediscovers the live ones within seconds.
    pub async fn reset(&self, view: &SentinelView) -> anyhow::Result<()> {
        view.sentinel.connection.run(("SENTINEL", "RESET", &self.name)).await
    }
}
