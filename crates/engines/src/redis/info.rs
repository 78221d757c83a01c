//! What `INFO` says about replication and persistence.

use std::{collections::BTreeMap, net::SocketAddr};

/// A replica that lost its primary longer ago than this may lack much that the primary's own log holds.
const FRESH_SECONDS: u64 = 30;

pub const COMMAND: [&str; 3] = ["INFO", "replication", "persistence"];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Info {
    pub primary: bool,
    /// `FAILOVER` is under way, and writes are paused.
    pub handing_over: bool,
    pub follows: Option<SocketAddr>,
    pub linked: bool,
    /// A replica whose link is up, or was a moment ago.
    pub fresh: bool,
    pub offset: u64,
    /// Changes whenever another server becomes the source of the data.
    pub history: String,
    /// The replicas that are past their first synchronisation, by the address that they announce.
    pub replicas: Vec<SocketAddr>,
    pub loading: bool,
    /// After a full synchronisation, the log on disk is useless until this has ended.
    pub rewriting_log: bool,
    /// The last write to disk failed, so the server refuses writes.
    pub disk_failing: bool,
}

impl Info {
    pub fn parse(text: &str) -> Self {
        let fields: BTreeMap<_, _> = text.lines().filter_map(|line| line.split_once(':')).collect();
        let get = |name: &str| fields.get(name).copied().unwrap_or_default();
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
            offset: get("master_repl_offset").parse().unwrap_or(0),
            history: get("master_replid").to_owned(),
            replicas: replicas.filter_map(|(_, line)| online_replica(line)).collect(),
            loading: get("loading") == "1",
            rewriting_log: get("aof_rewrite_in_progress") == "1" || get("aof_rewrite_scheduled") == "1",
            disk_failing: get("aof_last_write_status") == "err",
        }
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
    fn a_replica_is_fresh_only_shortly_after_its_link_was_up() {
        for (seconds, fresh) in [(-1, false), (0, true), (29, true), (30, false)] {
            let text = format!("role:slave\r\nmaster_link_status:down\r\nmaster_link_down_since_seconds:{seconds}\r\n");
            assert_eq!(Info::parse(&text).fresh, fresh, "{seconds}");
        }
    }
}
