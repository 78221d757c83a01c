//! The passwords that an add-on's data was backed up with. A built-in engine needs none: its restore sets new ones.
//!
//! They are in a Secret beside the Backup, and in the repository only under the backup's own passphrase.

use ashlar_api::{
    Reason, Wait,
    backup::{ActionSet, Backup},
    keys::{annotation, label},
    names::backup_accounts,
};
use ashlar_protocol::backup::WorkerReport;
use k8s_openapi::{
    ByteString,
    api::core::v1::{Pod, Secret},
};

use super::{
    Step, Subject, action_set, definitions, part,
    repository::Access,
    restore::Order,
    worker::{REPORTER, chore},
};
use crate::{
    AnyObject, Key, Kind, Scope, accounts,
    kind::{Labels, labels},
    pass::Pass,
};

fn secret(backup: &Backup, passwords: Labels) -> Secret {
    let metadata = backup.child(&backup_accounts(backup.name()), labels([(label::MANAGED_BY, label::MANAGER)]));
    let data = passwords.into_iter().map(|(key, text)| (key, ByteString(text.into())));
    Secret { metadata, data: Some(data.collect()), ..Default::default() }
}

/// By `TARGET.ACCOUNT`.
pub fn saved(pass: &Pass, backup: &Backup) -> Option<Labels> {
    let secret =
        pass.get::<Secret>(backup.namespace(), &backup_accounts(backup.name())).filter(|it| it.is_owned_by(backup))?;
    let keys = secret.data.iter().flat_map(|data| data.keys());
    Some(keys.filter_map(|key| Some((key.clone(), accounts::text(secret, key)?.into()))).collect())
}

pub fn save(pass: &mut Pass, backup: &Backup, set: &ActionSet) -> Result<(), Wait> {
    if definitions::is_built_in(set) {
        return Ok(());
    }
    let mut passwords = saved(pass, backup).unwrap_or_default();
    for target in backup.status.iter().flat_map(|status| status.all_targets()) {
        let pod = target.selected_target_pods.iter().find_map(|name| pass.get::<Pod>(backup.namespace(), name));
        let scope = Scope::Component(backup.namespace().into(), pod.map_or("", |pod| pod.label(label::SET)).into());
        for secret in pass.list::<Secret>(&scope).into_iter().filter(|it| !it.label(label::ACCOUNT).is_empty()) {
            let key = format!("{}.{}", target.target.name, secret.label(label::ACCOUNT));
            passwords.extend(accounts::text(secret, accounts::PASSWORD).map(|password| (key, password.into())));
        }
    }
    pass.ensure(secret(backup, passwords)).map(drop)
}

/// The password that an account has in the data that is being restored. None if the backup knew no such account.
pub fn inherited_password(pass: &Pass, order: &Order, account: &str) -> Result<Option<String>, Wait> {
    let backup = pass.require::<Backup>(&order.namespace, &order.name)?;
    let lack = || {
        let key = Key::new(Kind::Secret, backup.namespace(), &backup_accounts(backup.name()));
        let wait = key.wait(Reason::MissingObject, "it is to hold the passwords of the backup, and does not exist");
        wait.with_remedy(format!("Give account {account} its old password, with a secretRef."))
    };
    Ok(saved(pass, backup).ok_or_else(lack)?.remove(&format!("{}.{account}", order.target)))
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
            || definitions::is_built_in(action_set(self.pass, backup)?)
            || saved(self.pass, backup).is_some()
        {
            return Ok(crew.dismiss(self.pass, |_| false)?);
        }
        let build = |pass: &mut Pass<'a>, name: &str| {
            let mut worker = chore("accounts", part::paths(backup, status, ""));
            worker.encryption = encryption;
            worker.identity = Some(REPORTER.into());
            worker.build(pass, &Access::ready(pass, &status.backup_repo_name)?, crew.namespace, name)
        };
        let report = crew.post(self.pass, &crew.name("accounts", &()), (REPORTER, Labels::new()), build)?;
        if let Some(WorkerReport::Accounts(passwords)) = report.worker_report.as_deref() {
            self.pass.ensure(secret(backup, passwords.clone()))?;
        }
        Ok(())
    }
}
