//! The user's `my.cnf`, and the defaults that go before it.

use std::fs;

use anyhow::{Context as _, Result};
use ashlar_engine_kit::driver::disk_space;

use super::{MySql, VOLUME};

const USERS_FILE: &str = "/etc/mysql/conf.d/my.cnf";
/// The first two differ between builds of the server. A standby syncs its relay log after each event, so large events
/// let a large transaction through sooner.
const DEFAULTS: &str =
    "[mysqld]\nsecure_file_priv=NULL\ncharacter_set_server=utf8mb4\nbinlog_row_event_max_size=256K\n";
/// A clone leaves the tables of these engines empty, and a dump does not read them consistently.
const UNSAFE_ENGINES: [&str; 6] = ["MyISAM", "MRG_MYISAM", "CSV", "ARCHIVE", "MEMORY", "FEDERATED"];
const SERVERS_REDO_MEBIBYTES: u64 = 100;

pub struct Options(String);

impl Options {
    fn all(&self) -> impl DoubleEndedIterator<Item = (String, &str)> {
        self.0.lines().map(|line| {
            let (name, value) = line.split_once('=').unwrap_or((line, ""));
            let name = name.trim().replace('-', "_");
            (name.trim_start_matches("loose_").to_owned(), value.trim().trim_matches(['"', '\'']))
        })
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.all().rfind(|(key, _)| key == name).map(|(_, value)| value)
    }

    pub fn is_off(&self, name: &str) -> bool {
        self.get(name).is_some_and(|value| ["0", "off", "false"].contains(&&*value.to_lowercase()))
    }

    /// Whether replicas are meant to lack some tables.
    pub fn has_filters(&self) -> bool {
        self.all().any(|(name, _)| name.starts_with("replicate_"))
    }

    /// The storage engines in which no table can be created.
    pub fn refused_engines(&self) -> Vec<&str> {
        if let Some(list) = self.get("disabled_storage_engines") {
            return list.split(',').map(str::trim).collect();
        }
        let chosen = ["default_storage_engine", "default_tmp_storage_engine"].map(|name| self.get(name));
        let is_chosen = |engine: &&str| chosen.iter().flatten().any(|name| name.eq_ignore_ascii_case(engine));
        UNSAFE_ENGINES.into_iter().filter(|engine| !is_chosen(engine)).collect()
    }

    /// None leaves the size of the redo log to the server, or to the user.
    fn redo_mebibytes(&self, memory: u64, (volume, free): (u64, u64)) -> Option<u64> {
        let own = ["innodb_log_file_size", "innodb_log_files_in_group", "innodb_dedicated_server"];
        let is_open = memory >= 2 << 30 && free > volume / 10 && own.iter().all(|name| self.get(name).is_none());
        Some(((memory / 4).min(volume / 20) >> 20).min(4096)).filter(|size| is_open && *size > SERVERS_REDO_MEBIBYTES)
    }

    fn with_defaults(&self, memory: u64, room: (u64, u64)) -> String {
        let redo = self.redo_mebibytes(memory, room).map(|size| format!("innodb_redo_log_capacity={size}M\n"));
        format!(
            "{DEFAULTS}disabled_storage_engines={}\n{}{}",
            self.refused_engines().join(","),
            redo.unwrap_or_default(),
            // Plugins are not loaded while the data directory is created.
            self.0.replace("\nclone_", "\nloose_clone_")
        )
    }
}

impl MySql {
    pub fn options(&self) -> Result<Options> {
        fs::read_to_string(self.context.path(USERS_FILE)).map(Options).context("cannot read my.cnf")
    }

    /// The whole file that the server reads.
    pub fn options_file(&self) -> Result<String> {
        let memory = self.context.var("MEMORY_LIMIT").and_then(|bytes| bytes.parse().ok()).unwrap_or(0);
        Ok(self.options()?.with_defaults(memory, disk_space(&self.context.path(VOLUME)).unwrap_or_default()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(text: &str, memory: u64, room: (u64, u64)) -> Options {
        Options(Options(format!("[mysqld]\n{text}\n")).with_defaults(memory, room))
    }

    #[test]
    fn engines_that_a_clone_leaves_empty_are_refused_unless_the_user_has_chosen_them() {
        let refused = |text| file(text, 0, (0, 0)).get("disabled_storage_engines").map(String::from).unwrap();
        assert_eq!(refused(""), "MyISAM,MRG_MYISAM,CSV,ARCHIVE,MEMORY,FEDERATED");
        assert_eq!(refused("default-storage-engine = 'myisam'"), "MRG_MYISAM,CSV,ARCHIVE,MEMORY,FEDERATED");
        assert_eq!(refused("disabled_storage_engines=\"\""), "");
    }

    #[test]
    fn the_redo_log_grows_with_the_memory_as_far_as_the_volume_allows() {
        let size = |text, memory: u64, volume: u64, free: u64| {
            file(text, memory << 30, (volume << 30, free << 30)).get("innodb_redo_log_capacity").map(String::from)
        };
        assert_eq!(size("", 4, 100, 50).unwrap(), "1024M");
        assert_eq!(size("", 64, 10, 5).unwrap(), "512M");
        assert_eq!(size("innodb_redo_log_capacity=8M", 4, 100, 50).unwrap(), "8M");
        assert_eq!(
            [size("", 1, 100, 50), size("", 4, 100, 5), size("innodb_log_file_size=1G", 4, 100, 50)],
            [None, None, None]
        );
    }
}
