//! Saves the passwords that an add-on's data was backed up with. A built-in engine's restore sets new ones instead.
//!
//! The passwords are in a Secret beside the Backup. The repository has them only if the backup is encrypted.

use ashlar_api::{
    Wait,
    backup::{ActionSet, Backup},
    keys::{annotation, label},
    names::backup_accounts,
};
use ashlar_kinds::{AnyObject, Labels, labels};
use ashlar_protocol::backup::WorkerReport;
use ashlar_runtime::Context;
use ashlar_shared::{
    accounts::{self, backed_up::saved},
    index,
};
use k8s_openapi::{
    ByteString,
    api::core::v1::{Pod, Secret},
};

use super::BackupContext;
use crate::{
    catalog::{action_set, paths},
    definitions,
    step::Step,
    storage::Access,
    worker::{DEFAULT_IDENTITY, agent_task},
};

fn secret(backup: &Backup, passwords: Labels) -> Secret {
    let metadata = backup.child(&backup_accounts(backup.name()), labels([(label::MANAGED_BY, label::MANAGER)]));
    let data = passwords.into_iter().map(|(key, text)| (key, ByteString(text.into())));
    Secret { metadata, data: Some(data.collect()), ..Default::default() }
}

pub fn save(ctx: &mut Context, backup: &Backup, set: &ActionSet) -> Result<(), Wait> {
    if definitions::is_built_in(set) {
        return Ok(());
    }
    let mut passwords = saved(ctx, backup).unwrap_or_default();
    for target in backup.status.iter().flat_map(|status| status.all_targets()) {
        let pod = target.selected_target_pods.iter().find_map(|name| ctx.get::<Pod>(backup.namespace(), name));
        let scope = index::component(backup.namespace(), pod.map_or("", |pod| pod.label(label::SET)));
        for secret in ctx.list::<Secret>(&scope).into_iter().filter(|secret| !secret.label(label::ACCOUNT).is_empty()) {
            let key = format!("{}.{}", target.target.name, secret.label(label::ACCOUNT));
            passwords.extend(accounts::text(secret, accounts::PASSWORD).map(|password| (key, password.into())));
        }
    }
    ctx.ensure(secret(backup, passwords)).map(drop)
}

impl<'a> BackupContext<'_, 'a> {
    /// Recreates the Secret of an imported Backup from the repository.
    pub(super) fn recover_passwords(&mut self) -> Step {
        let backup = self.backup;
        let workers = self.workers();
        let Some(status) = backup.status.as_ref().filter(|_| backup.annotation(annotation::ORIGIN).is_some()) else {
            return Ok(());
        };
        let encryption = status.encryption_config.as_ref().map(|encryption| (backup.namespace(), encryption));
        if encryption.is_none()
            || definitions::is_built_in(action_set(self.ctx, backup)?)
            || saved(self.ctx, backup).is_some()
        {
            return Ok(workers.delete_except(self.ctx, |_| false)?);
        }
        let build = |ctx: &mut Context<'a>, name: &str| {
            let mut worker = agent_task("accounts", paths::env(backup, status, ""));
            worker.encryption = encryption;
            worker.identity = Some(DEFAULT_IDENTITY.into());
            worker.build(ctx, &Access::ready(ctx, &status.backup_repo_name)?, workers.namespace, name)
        };
        let report =
            workers.keep_running(self.ctx, &workers.name("accounts", &()), (DEFAULT_IDENTITY, Labels::new()), build)?;
        if let Some(WorkerReport::Accounts(passwords)) = report.worker_report.as_deref() {
            self.ctx.ensure(secret(backup, passwords.clone()))?;
        }
        Ok(())
    }
}
