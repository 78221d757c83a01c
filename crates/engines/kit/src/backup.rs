//! The backup methods of an engine, as a BackupPolicyTemplate and its ActionSets.

use ashlar_protocol::pod::{AGENT_PATH, IMAGE_AGENT_PATH};
use serde_json::{Value, json};

const API: &str = "dataprotection.kubeblocks.io/v1alpha1";

#[derive(Default)]
pub struct Methods {
    /// The driver's name.
    pub engine: &'static str,
    /// A regular expression for its ComponentDefinitions, of every revision. Only those with a driver are matched.
    pub definitions: &'static str,
    /// The role to back up, and the one that will do.
    pub roles: [&'static str; 2],
    pub full: &'static str,
    pub log: Option<&'static str>,
    /// A command that reads all of the data, for an engine that does not do so at its start.
    pub check: &'static [&'static str],
}

impl Methods {
    pub fn manifests(&self) -> Vec<String> {
        let names = || std::iter::once(self.full).chain(self.log);
        let method =
            |name| json!({"name": name, "actionSetName": self.title(name), "targetVolumes": {"volumes": ["data"]}});
        let mut methods = Vec::from_iter(names().map(method));
        methods.iter_mut().skip(1).for_each(|log| log["target"] = json!({"role": "primary"}));
        let schedule = |(name, cron)| json!({"backupMethod": name, "cronExpression": cron, "enabled": false, "retentionPeriod": "7d"});
        let template = json!({
            "apiVersion": API,
            "kind": "BackupPolicyTemplate",
            "metadata": {"name": format!("ashlar-{}", self.engine)},
            "spec": {
                "compDefs": [self.definitions],
                "target": {"role": self.roles[0], "fallbackRole": self.roles[1]},
                "backupMethods": methods,
                "schedules": Vec::from_iter(names().zip(["0 18 * * *", "* * * * *"]).map(schedule)),
                "retentionPolicy": "retainLatestBackup",
            },
        });
        names().map(|name| self.action_set(name)).chain([template]).map(|it| format!("{it:#}\n")).collect()
    }

    fn title(&self, method: &str) -> String {
        format!("ashlar-{}-{method}", self.engine)
    }

    fn action_set(&self, method: &str) -> Value {
        let is_log = Some(method) == self.log;
        let take = [IMAGE_AGENT_PATH, "worker", if is_log { "archive" } else { "take" }];
        let restore = [AGENT_PATH, "worker", "restore", self.engine];
        let mut set = json!({
            "apiVersion": API,
            "kind": "ActionSet",
            "metadata": {"name": self.title(method), "annotations": {"ashlar.dev/restores-one-replica": "true"}},
            "spec": {
                "backupType": if is_log { "Continuous" } else { "Full" },
                "backup": {"backupData": {"image": "$(ASHLAR_IMAGE)", "command": take}},
                "restore": {"prepareData": {"image": "$(ENGINE_IMAGE)", "command": restore}},
            },
        });
        if is_log {
            set["metadata"]["annotations"]["dataprotection.kubeblocks.io/skip-base-backup-restore-in-pitr"] =
                "true".into();
            set["spec"]["env"] = json!([{"name": "DP_ARCHIVE_INTERVAL", "value": "10s"}]);
            set["spec"]["backup"]["backupData"]["syncProgress"] = json!({"enabled": true, "intervalSeconds": 30});
        } else if !self.check.is_empty() {
            set["metadata"]["annotations"]["ashlar.dev/check"] = json!(self.check).to_string().into();
        }
        set
    }
}
