//! Global variables: reverts changes to the driver's, reports others that differ from `my.cnf`, and sets parameters.

use std::{collections::BTreeMap, fs};

use anyhow::{Result, bail};
use serde_json::Value;

use super::{
    MySql,
    launch::DURABLE,
    list,
    retention::AUTO_PURGE,
    session::{Session, identifier, literal},
};

/// Replication and failovers depend on these too. Each value is as `SELECT` gives it.
const REPLICATING: [(&str, &str); 7] = [
    ("rpl_semi_sync_source_wait_point", "AFTER_SYNC"),
    ("binlog_error_action", "ABORT_SERVER"),
    ("enforce_gtid_consistency", "ON"),
    ("gtid_mode", "ON"),
    ("replica_net_timeout", "4"),
    ("relay_log_purge", "1"),
    ("offline_mode", "0"),
];
/// Variables that are watched though they are no parameters.
const OTHERS: [&str; 4] = ["time_zone", "binlog_format", "binlog_order_commits", "server_id"];

pub type Settings = BTreeMap<String, String>;

/// The old names of replication's variables would only repeat the new ones.
fn is_watched(name: &str) -> bool {
    let mut parameters = include_str!("../../parameters.tsv").lines().filter_map(|line| line.split_once('\t'));
    let is_parameter = parameters.any(|(known, rest)| known == name && rest.contains("\tdynamic\t"));
    OTHERS.contains(&name)
        || (is_parameter && name != AUTO_PURGE && !name.contains("slave") && !name.contains("master_"))
}

pub async fn read(session: &Session) -> Result<Settings> {
    let rows = session.rows("SHOW GLOBAL VARIABLES").await?;
    Ok(rows.iter().map(|row| (row["Variable_name"].into(), row["Value"].into())).collect())
}

fn changed<'a>(old: &'a Settings, new: &'a Settings) -> impl Iterator<Item = (&'a String, &'a String)> {
    new.iter().filter(|(name, value)| old.get(*name).is_some_and(|old| old != *value) && is_watched(name))
}

/// The names in `mysqld-auto.cnf`, whose sections differ between versions.
fn persisted(section: &Value) -> Vec<String> {
    let entries = section.as_object().into_iter().flatten();
    entries
        .flat_map(|(name, entry)| if entry["Value"].is_null() { persisted(entry) } else { vec![name.clone()] })
        .collect()
}

impl MySql {
    pub async fn revert_driver_settings(&self) -> Result<()> {
        let kept = || DURABLE.into_iter().chain(REPLICATING);
        let names = Vec::from_iter(kept().map(|(name, _)| format!("@@global.{name} AS {name}"))).join(", ");
        let current = self.probe.row(&format!("SELECT {names}")).await?;
        for (name, value) in Vec::from_iter(kept().filter(|(name, value)| current[name] != **value)) {
            tracing::warn!("{name} is set back to {value}");
            self.control.run(&format!("SET GLOBAL {name} = {value}")).await?;
        }
        // Without the redo log, the server does not start again after it has been killed.
        if &self.probe.row("SHOW GLOBAL STATUS LIKE 'Innodb_redo_log_enabled'").await?["Value"] == "OFF" {
            self.maintenance.run("ALTER INSTANCE ENABLE INNODB REDO_LOG").await?;
        }
        Ok(())
    }

    pub async fn settings_notice(&self) -> Result<Option<String>> {
        let now = read(&self.maintenance).await?;
        let mut names = self.settings.with(|old| Vec::from_iter(changed(old, &now).map(|(name, _)| name.clone())));
        let file = fs::read(self.data.join("mysqld-auto.cnf")).unwrap_or_default();
        names.extend(persisted(&serde_json::from_slice(&file).unwrap_or_default()));
        names.sort();
        names.dedup();
        Ok((!names.is_empty()).then(|| {
            format!(
                "{} has settings from SET GLOBAL or SET PERSIST, which end with its next restart or switchover: {}. \
                 Keep them with `ashlar configure`, and run RESET PERSIST there.",
                self.context.pod().name,
                list(&names)
            )
        }))
    }

    pub async fn set_parameter(&self, name: &str, value: &str) -> Result<()> {
        let session = self.control.another();
        let name = name.replace('-', "_");
        let value = expression(value);
        let before = read(&session).await?;
        // In strict mode, or the server would replace a value that is out of range by the nearest.
        session.run(&format!("SET sql_mode = STRICT_ALL_TABLES; SET GLOBAL {} = {value}", identifier(&name))).await?;
        let after = read(&session).await?;
        // InnoDB replaces a value even so, where one variable limits another. The buffer pool changes its size later.
        if let Some(current) =
            after.get(&name).filter(|current| is_other_number(current, &value) && name != "innodb_buffer_pool_size")
        {
            let old = expression(before.get(&name).unwrap_or(current));
            session.run(&format!("SET GLOBAL {} = {old}", identifier(&name))).await?;
            bail!("the server would use {current} for {name}, since another setting limits it");
        }
        let own = if name == "innodb_buffer_pool_size" { Some(&value) } else { after.get(&name) };
        self.settings.with(|settings| {
            // One variable may set another.
            settings.extend(changed(&before, &after).map(|(name, value)| (name.clone(), value.clone())));
            settings.extend(own.map(|value| (name.clone(), value.clone())));
        });
        Ok(())
    }
}

fn is_other_number(current: &str, wanted: &str) -> bool {
    current
        .parse::<f64>()
        .ok()
        .zip(wanted.parse::<f64>().ok())
        .is_some_and(|(current, wanted)| (current - wanted).abs() > 1e-5)
}

/// Converts a value from `my.cnf`. `SET GLOBAL` accepts no quotes around a number and no units, which the file does.
fn expression(value: &str) -> String {
    let bare = ['"', '\''].into_iter().find_map(|mark| value.strip_prefix(mark)?.strip_suffix(mark)).unwrap_or(value);
    let (digits, unit) = bare.split_at(bare.find(|c: char| !c.is_ascii_digit()).unwrap_or(bare.len()));
    let power =
        ["", "K", "M", "G", "T"].iter().position(|known| unit.to_ascii_uppercase().trim_end_matches('B') == *known);
    let amount = digits.parse::<u64>().ok().zip(power).and_then(|(count, power)| count.checked_mul(1 << (10 * power)));
    match amount {
        Some(amount) => amount.to_string(),
        None if bare.parse::<serde_json::Number>().is_ok() => bare.into(),
        None if ["true", "false"].contains(&&*bare.to_ascii_lowercase()) => bare.into(),
        None => literal(bare),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_value_from_the_file_means_the_same_in_a_statement() {
        assert_eq!(
            ["2M", "'2m'", "0.5", "-1", "ON", "x'; DROP"].map(expression),
            ["2097152", "2097152", "0.5", "-1", "'ON'", r"'x\'; DROP'"]
        );
    }

    #[test]
    fn only_what_a_user_has_set_counts_as_changed() {
        let names = ["max_connections", "time_zone", "gtid_executed", "read_only", "init_slave", AUTO_PURGE];
        let settings = |value: &str| Settings::from(names.map(|name| (name.into(), value.into())));
        let old = settings("1");
        let new = settings("2");
        assert_eq!(
            Vec::from_iter(changed(&old, &new).map(|(name, _)| name.as_str())),
            ["max_connections", "time_zone"]
        );
    }

    #[test]
    fn persisted_settings_are_found_in_any_section() {
        let file =
            json!({"Version": 2, "a": {"back_log": {"Value": "9", "Metadata": {}}, "b": {"x.y": {"Value": "1"}}}});
        let mut names = persisted(&file);
        names.sort();
        assert_eq!(names, ["back_log", "x.y"]);
    }
}
