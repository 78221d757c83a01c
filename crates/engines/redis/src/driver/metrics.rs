//! Metrics from `INFO`, under the names that redis_exporter gives them.

use std::collections::BTreeMap;

use ashlar_agent::Metrics;

use super::connection::Connection;

/// Fields of `INFO` that keep their names.
const SAME_NAME: [&str; 15] = [
    "aof_enabled",
    "aof_last_bgrewrite_status",
    "aof_last_write_status",
    "blocked_clients",
    "cluster_enabled",
    "connected_clients",
    "connected_slaves",
    "master_last_io_seconds_ago",
    "master_repl_offset",
    "mem_fragmentation_ratio",
    "rdb_changes_since_last_save",
    "rdb_last_bgsave_status",
    "sentinel_masters",
    "sentinel_tilt",
    "uptime_in_seconds",
];
const RENAMED: [(&str, &str); 18] = [
    ("evicted_keys", "evicted_keys_total"),
    ("expired_keys", "expired_keys_total"),
    ("keyspace_hits", "keyspace_hits_total"),
    ("keyspace_misses", "keyspace_misses_total"),
    ("loading", "loading_dump_file"),
    ("maxclients", "config_maxclients"),
    ("maxclients", "max_clients"),
    ("maxmemory", "config_maxmemory"),
    ("maxmemory", "memory_max_bytes"),
    ("rdb_last_save_time", "rdb_last_save_timestamp_seconds"),
    ("rejected_connections", "rejected_connections_total"),
    ("total_commands_processed", "commands_processed_total"),
    ("total_connections_received", "connections_received_total"),
    ("total_net_input_bytes", "net_input_bytes_total"),
    ("total_net_output_bytes", "net_output_bytes_total"),
    ("used_memory", "memory_used_bytes"),
    ("used_memory_peak", "memory_used_peak_bytes"),
    ("used_memory_rss", "memory_used_rss_bytes"),
];

pub async fn collect(connection: &Connection, metrics: &mut Metrics) -> anyhow::Result<()> {
    metrics.set("redis_up", &[], 0.0);
    let info: String = connection.ask("INFO").await?;
    metrics.set("redis_up", &[], 1.0);
    read(&info, metrics);
    if info.contains("cluster_enabled:1") {
        let cluster: String = connection.ask(["CLUSTER", "INFO"].as_slice()).await?;
        for (name, value) in cluster.lines().filter_map(|line| line.split_once(':')) {
            if let Some(value) = number(value) {
                metrics.set(&format!("redis_{name}"), &[], value);
            }
        }
    }
    Ok(())
}

fn number(text: &str) -> Option<f64> {
    match text {
        "ok" | "up" => Some(1.0),
        "err" | "fail" | "down" | "sdown" | "odown" => Some(0.0),
        digits => digits.parse().ok(),
    }
}

fn read(info: &str, metrics: &mut Metrics) {
    let fields = BTreeMap::from_iter(info.lines().filter_map(|line| line.split_once(':')));
    let field = |name: &str| fields.get(name).copied().unwrap_or_default();
    let mut set = |name: &str, labels: &[(&str, &str)], text: &str| {
        if let Some(value) = number(text) {
            metrics.set(&format!("redis_{name}"), labels, value);
        }
    };
    for (name, metric) in SAME_NAME.map(|name| (name, name)).into_iter().chain(RENAMED) {
        set(metric, &[], field(name));
    }
    set("instance_info", &["role", "redis_version", "redis_mode"].map(|name| (name, field(name))), "1");
    set("master_link_up", &["master_host", "master_port"].map(|name| (name, field(name))), field("master_link_status"));
    for (name, list) in &fields {
        let parts = BTreeMap::from_iter(list.split(',').filter_map(|part| part.split_once('=')));
        let part = |name: &str| parts.get(name).copied().unwrap_or_default();
        if name.starts_with("db") {
            set("db_keys", &[("db", name)], part("keys"));
            set("db_keys_expiring", &[("db", name)], part("expires"));
        } else if name.starts_with("master") {
            let labels = [("master_name", part("name")), ("master_address", part("address"))];
            set("sentinel_master_status", &[labels[0], labels[1], ("master_status", part("status"))], part("status"));
            set("sentinel_master_slaves", &labels, part("slaves"));
            set("sentinel_master_sentinels", &labels, part("sentinels"));
        }
    }
}
