//! What `INFO` says about replication, persistence and memory.

use std::{collections::BTreeMap, net::SocketAddr};

/// A replica that lost its primary longer ago than this may lack much that the primary's own log holds.
const FRESH_SECONDS: u64 = 30;

pub const COMMAND: [&str; 6] = ["INFO", "replication", "persistence", "memory", "keyspace", "clients"];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Info {
    pub primary: bool,
    /// `FAILOVER` is under way, and writes are paused.
    pub handing_over: bool,
    pub follows: Option<SocketAddr>,
    pub linked: bool,
    /// A replica whose link is up, or was a moment ago.
    pub fresh: bool,
    /// A replica that is being sent a whole new copy.
    pub syncing: bool,
    /// A replica that its driver knows to be behind, which shows as a priority of 0.
    pub held_back: bool,
    pub offset: u64,
    /// How far a replica has read, which may be further than it has applied.
    pub received: u64,
    /// Differs for each start of the server. It is in the section `server`.
    pub run: String,
    /// Changes whenever another server becomes the source of the data.
    pub history: String,
    /// The replicas that are past their first synchronisation, by the address that they announce.
    pub replicas: Vec<SocketAddr>,
    pub loading: bool,
    /// After a full synchronisation, the log on disk is useless until this has ended.
    pub rewriting_log: bool,
    /// The last write to disk failed, so the server refuses writes.
    pub disk_failing: bool,
    /// In all databases.
    pub keys: u64,
    /// What counts against `maxmemory`.
    pub used_memory: u64,
    /// The same without buffers and what an empty server takes.
    pub data_memory: u64,
    pub maxmemory: u64,
    /// By how much the backlog for replicas may yet grow.
    pub backlog_room: u64,
    /// `maxclients` is reached.
    pub out_of_connections: bool,
}

impl Info {
    pub fn parse(text: &str) -> Self {
        let fields: BTreeMap<_, _> = text.lines().filter_map(|line| line.split_once(':')).collect();
        let get = |name: &str| fields.get(name).copied().unwrap_or_default();
        let number = |name: &str| get(name).parse::<u64>().unwrap_or(0);
        let databases = fields.iter().filter(|(name, _)| name.starts_with("db"));
        let keys = |line: &str| line.split(',').next()?.strip_prefix("keys=")?.parse::<u64>().ok();
        let overhead = ["used_memory_startup", "mem_clients_normal", "mem_replication_backlog", "mem_cluster_links"];
        let used_memory = number("used_memory").saturating_sub(number("mem_not_counted_for_evict"));
        let backlog = if get("repl_backlog_active") == "1" { number("repl_backlog_size") } else { 0 };
        let connections = number("connected_clients") + number("cluster_connections") + number("connected_slaves");
        let linked = get("master_link_status") == "up";
        // It is -1 when the link was never up.
        let down_for: Option<u64> = get("master_link_down_since_seconds").parse().ok();
        let replicas = fields.iter().filter(|(name, _)| name.starts_with("slave"));
        Self {
            primary: get("role") == "master",
            handing_over: !matches!(get("master_failover_state"), "" | "no-failover"),
            follows: address(get("master_host"), get("master_port")),
            linked,
            fresh: linked || down_for.is_some_and(|seconds| seconds < FRESH_SECONDS),
            syncing: get("master_sync_in_progress") == "1",
            held_back: get("slave_priority") == "0",
            offset: number("master_repl_offset"),
            received: if linked { number("slave_read_repl_offset") } else { 0 },
            run: get("run_id").to_owned(),
            history: get("master_replid").to_owned(),
            replicas: replicas.filter_map(|(_, line)| online_replica(line)).collect(),
            loading: get("loading") == "1",
            rewriting_log: get("aof_rewrite_in_progress") == "1" || get("aof_rewrite_scheduled") == "1",
            disk_failing: get("aof_last_write_status") == "err",
            keys: databases.filter_map(|(_, line)| keys(line)).sum(),
            used_memory,
            data_memory: overhead.into_iter().map(number).fold(used_memory, u64::saturating_sub),
            maxmemory: number("maxmemory"),
            backlog_room: backlog.saturating_sub(number("repl_backlog_histlen")),
            out_of_connections: (1..=connections).contains(&number("maxclients")),
        }
    }

    /// Whether this replica has all that its primary had a moment ago.
    pub fn is_current(&self) -> bool {
        self.fresh && !self.held_back && !self.syncing
    }

    /// Whether a planned handover to this replica is safe now.
    pub fn can_succeed(&self) -> bool {
        self.linked && !self.loading && !self.rewriting_log && !self.disk_failing
    }
}

pub fn address(ip: &str, port: &str) -> Option<SocketAddr> {
    Some(SocketAddr::new(ip.parse().ok()?, port.parse().ok()?))
}

fn online_replica(line: &str) -> Option<SocketAddr> {
    let fields: BTreeMap<_, _> = line.split(',').filter_map(|field| field.split_once('=')).collect();
    address(fields.get("ip")?, fields.get("port")?).filter(|_| fields.get("state") == Some(&"online"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_online_replicas_count() {
        let info = Info::parse(
            "role:master\r\nslave0:ip=fd00::2,port=6379,state=online,offset=9,lag=0\r\n\
             slave1:ip=10.0.0.3,port=6379,state=wait_bgsave,offset=0,lag=0\r\nslave_priority:100\r\n",
        );
        assert!(info.primary && !info.fresh);
        assert_eq!(info.replicas, ["[fd00::2]:6379".parse().unwrap()]);
    }

    #[test]
    fn keys_of_all_databases_count_and_buffers_for_replicas_do_not() {
        let info = Info::parse(
            "used_memory:900\r\nused_memory_startup:100\r\nmem_not_counted_for_evict:200\r\n\
             db0:keys=3,expires=1,avg_ttl=0\r\ndb7:keys=4,expires=0,avg_ttl=0\r\n",
        );
        assert_eq!((info.keys, info.used_memory, info.data_memory), (7, 700, 600));
    }

    #[test]
    fn a_replica_is_fresh_only_shortly_after_its_link_was_up() {
        for (seconds, fresh) in [(-1, false), (0, true), (29, true), (30, false)] {
            let text = format!("role:slave\r\nmaster_link_status:down\r\nmaster_link_down_since_seconds:{seconds}\r\n");
            assert_eq!(Info::parse(&text).fresh, fresh, "{seconds}");
        }
    }
}
