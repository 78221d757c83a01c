//! The pooler's metrics, under the names of `pgbouncer_exporter`.

use anyhow::Result;
use ashlar_agent::Metrics;

use super::console::{Console, Row};

const MICROSECOND: f64 = 1e-6;

/// Each column, its metric, and the column's unit.
const POOLS: [(&str, &str, f64); 7] = [
    ("cl_active", "client_active_connections", 1.0),
    ("cl_waiting", "client_waiting_connections", 1.0),
    ("sv_active", "server_active_connections", 1.0),
    ("sv_idle", "server_idle_connections", 1.0),
    ("sv_used", "server_used_connections", 1.0),
    ("sv_login", "server_login_connections", 1.0),
    ("maxwait", "client_maxwait_seconds", 1.0),
];
const TOTALS: [(&str, &str, f64); 7] = [
    ("total_query_count", "queries_pooled_total", 1.0),
    ("total_xact_count", "sql_transactions_pooled_total", 1.0),
    ("total_received", "received_bytes_total", 1.0),
    ("total_sent", "sent_bytes_total", 1.0),
    ("total_query_time", "queries_duration_seconds_total", MICROSECOND),
    ("total_xact_time", "server_in_transaction_seconds_total", MICROSECOND),
    ("total_wait_time", "client_wait_seconds_total", MICROSECOND),
];

pub async fn collect(console: &Console, metrics: &mut Metrics) -> Result<()> {
    metrics.set("pgbouncer_up", &[], 0.0);
    for (command, prefix, keys, columns) in [
        ("SHOW POOLS", "pgbouncer_pools", &["database", "user"][..], POOLS),
        ("SHOW STATS", "pgbouncer_stats_totals", &["database"], TOTALS),
    ] {
        for row in console.run(command).await? {
            let labels = Vec::from_iter(keys.iter().map(|key| (*key, row.get(*key).map_or("", String::as_str))));
            for (column, name, unit) in columns {
                if let Some(value) = number(&row, column) {
                    metrics.set(&format!("{prefix}_{name}"), &labels, value * unit);
                }
            }
        }
    }
    metrics.set("pgbouncer_up", &[], 1.0);
    Ok(())
}

fn number(row: &Row, column: &str) -> Option<f64> {
    row.get(column)?.parse().ok()
}
