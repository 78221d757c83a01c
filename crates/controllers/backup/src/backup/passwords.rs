//! The passwords that an add-on's data was backed up with. A built-in engine needs none: its restore sets new ones.
//!
//! They are in a Secret beside the Backup, and in the repository only under the backup's own passphrase.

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

use super::{
    Step, Subject, action_set, definitions, part,
    repository::Access,
    worker::{REPORTER, chore},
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
        for secret in ctx.list::<Secret>(&scope).into_iter().filter(|it| !it.label(label::ACCOUNT).is_empty()) {
            let key = format!("{}.{}", target.target.name, secret.label(label::ACCOUNT));
            passwords.extend(accounts::text(secret, accounts::PASSWORD).map(|password| (key, password.into())));
        }
    }
    ctx.ensure(secret(backup, passwords)).map(drop)
}

impl<'a> Subject<'_, 'a> {
    /// For a Backup that was imported.
    pub(super) fn recover_passwords(&mut self) -> Step {
        let backup = self.backup;
        let crew = self.crew();
        let Some(status) = backup.status.as_ref().filter(|_| backup.annotation(annotation::ORIGIN).is_some()) else {
            return Ok(());
        };
        let encryption = status.encryption_config.as_ref().map(|it| (backup.namespace(), it));
        if encryption.is_none()
            || definitions::is_built_in(action_set(self.ctx, backup)?)
            || saved(self.ctx, backup).is_some()
        {
            return Ok(crew.dismiss(self.ctx, |_| false)?);
        }
        let build = |ctx: &mut Context<'a>, name: &str| {
            let mut worker = chore("accounts", part::paths(backup, status, ""));
            worker.encryption = encryption;
            worker.identity = Some(REPORTER.into());
            worker.build(ctx, &Access::ready(ctx, &status.backup_repo_name)?, crew.namespace, name)
        };
        let report = crew.post(self.ctx, &crew.name("accounts", &()), (REPORTER, Labels::new()), build)?;
        if let Some(WorkerReport::Accounts(passwords)) = report.worker_report.as_deref() {
            self.ctx.ensure(secret(backup, passwords.clone()))?;
        }
        Ok(())
    }
}
