//! Parses the replication, persistence and memory fields of `INFO`.

use std::{collections::BTreeMap, net::SocketAddr};

/// A replica whose link has been down for longer may lack many writes that are in its primary's AOF.
const FRESH_SECONDS: u64 = 30;

pub const COMMAND: [&str; 6] = ["INFO", "replication", "persistence", "memory", "keyspace", "clients"];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Info {
    pub primary: bool,
    /// `FAILOVER` is under way, and writes are paused.
    pub failover_in_progress: bool,
    /// The address of this replica's primary.
    pub replica_of: Option<SocketAddr>,
    /// This replica's link to its primary is up.
    pub linked: bool,
    /// This replica's link is up, or was within `FRESH_SECONDS`.
    pub fresh: bool,
    /// This replica is in a full sync.
    pub syncing: bool,
    /// `replica-priority` is 0, which is how a driver marks its replica as behind.
    pub has_zero_priority: bool,
    /// The replication offset.
    pub offset: u64,
    /// The offset up to which this replica has read, which may be further than it has applied.
    pub received: u64,
    /// Changes with each start of the server. Only the `server` section has it.
    pub run_id: String,
    /// Changes whenever another server becomes the primary.
    pub replication_id: String,
    /// The announced addresses of the replicas that have finished their initial sync.
    pub replicas: Vec<SocketAddr>,
    pub loading: bool,
    /// An AOF rewrite is running or scheduled. After a full sync, the AOF is unusable until the rewrite ends.
    pub rewriting_aof: bool,
    /// The last write to disk failed, so the server refuses writes.
    pub disk_failing: bool,
    /// The number of keys in all databases.
    pub keys: u64,
    /// The memory that counts against `maxmemory`.
    pub used_memory: u64,
    /// `used_memory` without buffers and without what an empty server takes.
    pub data_memory: u64,
    pub maxmemory: u64,
    /// How many bytes the replication backlog may still grow by.
    pub backlog_headroom: u64,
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
        // The field is -1 if the link was never up.
        let down_for: Option<u64> = get("master_link_down_since_seconds").parse().ok();
        let replicas = fields.iter().filter(|(name, _)| name.starts_with("slave"));
        Self {
            primary: get("role") == "master",
            failover_in_progress: !matches!(get("master_failover_state"), "" | "no-failover"),
            replica_of: address(get("master_host"), get("master_port")),
            linked,
            fresh: linked || down_for.is_some_and(|seconds| seconds < FRESH_SECONDS),
            syncing: get("master_sync_in_progress") == "1",
            has_zero_priority: get("slave_priority") == "0",
            offset: number("master_repl_offset"),
            received: if linked { number("slave_read_repl_offset") } else { 0 },
            run_id: get("run_id").to_owned(),
            replication_id: get("master_replid").to_owned(),
            replicas: replicas.filter_map(|(_, line)| online_replica(line)).collect(),
            loading: get("loading") == "1",
            rewriting_aof: get("aof_rewrite_in_progress") == "1" || get("aof_rewrite_scheduled") == "1",
            disk_failing: get("aof_last_write_status") == "err",
            keys: databases.filter_map(|(_, line)| keys(line)).sum(),
            used_memory,
            data_memory: overhead.into_iter().map(number).fold(used_memory, u64::saturating_sub),
            maxmemory: number("maxmemory"),
            backlog_headroom: backlog.saturating_sub(number("repl_backlog_histlen")),
            out_of_connections: (1..=connections).contains(&number("maxclients")),
        }
    }

    /// Whether this replica has all that its primary had a moment ago.
    pub fn is_current(&self) -> bool {
        self.fresh && !self.has_zero_priority && !self.syncing
    }

    /// Whether a switchover to this replica is safe now.
    pub fn can_be_promoted(&self) -> bool {
        self.linked && !self.loading && !self.rewriting_aof && !self.disk_failing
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
