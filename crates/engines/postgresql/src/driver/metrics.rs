//! The main metrics of postgres_exporter.

use std::collections::BTreeMap;

use anyhow::Result;
use ashlar_agent::Metrics;
use serde_json::Value;

use super::session::Session;

/// A prefix and its query. Text columns are labels, and each number is a metric. The slowest comes last.
const FAMILIES: [(&str, &str); 9] = [
    ("pg_postmaster", "SELECT extract(epoch FROM pg_postmaster_start_time()) AS start_time_seconds"),
    (
        "pg_settings",
        "SELECT current_setting('max_connections')::int AS max_connections, \
         current_setting('superuser_reserved_connections')::int AS superuser_reserved_connections",
    ),
    (
        "pg_replication",
        "SELECT pg_is_in_recovery()::int AS is_replica, CASE WHEN NOT pg_is_in_recovery() \
         OR pg_last_wal_receive_lsn() = pg_last_wal_replay_lsn() THEN 0 \
         ELSE greatest(0, extract(epoch FROM now() - pg_last_xact_replay_timestamp())) END AS lag_seconds",
    ),
    (
        "pg_stat_replication",
        "SELECT application_name, client_addr, state, pg_current_wal_lsn() - replay_lsn AS pg_wal_lsn_diff \
         FROM pg_stat_replication WHERE NOT pg_is_in_recovery() AND application_name <> 'ashlar-agent'",
    ),
    ("pg_replication_slots", "SELECT slot_name, active::int FROM pg_replication_slots"),
    (
        "pg_stat_activity",
        "SELECT d.datname, s.state, count(a.pid), \
         coalesce(max(extract(epoch FROM now() - a.xact_start)), 0) AS max_tx_duration \
         FROM pg_database d CROSS JOIN unnest(ARRAY['active', 'idle', 'idle in transaction', \
         'idle in transaction (aborted)', 'fastpath function call', 'disabled']) s(state) \
         LEFT JOIN pg_stat_activity a ON a.datid = d.oid AND a.state = s.state GROUP BY 1, 2",
    ),
    (
        "pg_stat_database",
        "SELECT datid::text, datname, numbackends, xact_commit, xact_rollback, blks_read, blks_hit, tup_returned, \
         tup_fetched, tup_inserted, tup_updated, tup_deleted, conflicts, temp_files, temp_bytes, deadlocks \
         FROM pg_stat_database WHERE datname IS NOT NULL",
    ),
    (
        "pg_locks",
        "SELECT datname, lower(mode) AS mode, count(*) FROM pg_locks JOIN pg_database d ON d.oid = database GROUP BY 1, 2",
    ),
    ("pg_database", "SELECT datname, pg_database_size(oid) AS size_bytes FROM pg_database"),
];

pub async fn collect(session: &Session, metrics: &mut Metrics) -> Result<()> {
    metrics.set("pg_up", &[], 0.0);
    metrics.set("pg_exporter_last_scrape_error", &[], 1.0);
    let connection = session.connect().await?;
    // The query would otherwise outlast the agent's timeout, and hold a connection.
    connection.run("SET statement_timeout = '4s'").await?;
    metrics.set("pg_up", &[], 1.0);
    for (prefix, query) in FAMILIES {
        for row in connection.rows::<BTreeMap<String, Value>>(query).await? {
            let labels = Vec::from_iter(row.iter().filter_map(|(name, value)| Some((name.as_str(), value.as_str()?))));
            for (name, number) in row.iter().filter_map(|(name, value)| Some((name, value.as_f64()?))) {
                metrics.set(&format!("{prefix}_{name}"), &labels, number);
            }
        }
    }
    metrics.set("pg_exporter_last_scrape_error", &[], 0.0);
    Ok(())
}
