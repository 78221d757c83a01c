//! The metrics of mysqld_exporter's global status, global variables and replica status.

use anyhow::Result;
use ashlar_agent::Metrics;

use super::session::Session;

/// The start of a status variable's name, with the metric and the label that the rest of it goes into.
const GROUPS: [(&str, &str, &str); 4] = [
    ("com_", "commands_total", "command"),
    ("handler_", "handlers_total", "handler"),
    ("connection_errors_", "connection_errors_total", "error"),
    ("innodb_rows_", "innodb_row_ops_total", "operation"),
];
const PAGES: &str = "innodb_buffer_pool_pages_";

fn number(text: &str) -> Option<f64> {
    match text.to_lowercase().as_str() {
        "yes" | "on" => Some(1.0),
        "no" | "off" | "disabled" | "connecting" => Some(0.0),
        digits => digits.parse().ok().filter(|number: &f64| number.is_finite()),
    }
}

pub async fn collect(session: &Session, metrics: &mut Metrics) -> Result<()> {
    metrics.set("mysql_up", &[], 0.0);
    let status = session.rows("SHOW GLOBAL STATUS").await?;
    metrics.set("mysql_up", &[], 1.0);
    for row in &status {
        let Some(value) = number(&row["Value"]) else { continue };
        let name = row["Variable_name"].to_lowercase();
        let group = GROUPS.iter().find_map(|(start, metric, label)| Some((*metric, *label, name.strip_prefix(start)?)));
        let (metric, label) = match (group, name.strip_prefix(PAGES)) {
            (Some((metric, label, rest)), _) => (metric, Some((label, rest))),
            (_, Some(state @ ("data" | "free" | "misc"))) => ("buffer_pool_pages", Some(("state", state))),
            (_, Some("dirty")) => ("buffer_pool_dirty_pages", None),
            _ => (name.as_str(), None),
        };
        metrics.set(&format!("mysql_global_status_{metric}"), label.as_slice(), value);
    }
    for row in session.rows("SHOW GLOBAL VARIABLES").await? {
        let name = format!("mysql_global_variables_{}", &row["Variable_name"]);
        if let Some(value) = number(&row["Value"]) {
            metrics.set(&name, &[], value);
        }
    }
    for row in session.rows("SHOW REPLICA STATUS").await? {
        let labels = [("master_host", &row["Source_Host"]), ("master_uuid", &row["Source_UUID"])];
        for (name, value) in row.columns().filter_map(|(name, text)| Some((name.to_lowercase(), number(text)?))) {
            // Alerts were written against the names of MySQL 8.0 and against those of 8.4.
            for name in [name.replace("replica_", "slave_").replace("source", "master"), name] {
                metrics.set(&format!("mysql_slave_status_{name}"), &labels, value);
            }
        }
    }
    session.close().await
}
