//! The administrator's account: `root` in a Cluster, and the default user in a RabbitmqCluster.

use std::fs;

use anyhow::Context as _;
use ashlar_api::topology::server::{self, PASSWORD_SETTING, USER_SETTING};
use sha2::{Digest, Sha256};

use super::{
    Layout, PASSWORD, RabbitMq, USER,
    bridge::Repair,
    layout::LOGIN_FOLDER,
    volume::{unless_absent, write_privately},
};

#[derive(Clone, Default, PartialEq)]
pub struct Login {
    pub user: String,
    password: String,
}

impl RabbitMq {
    /// None for the restored copy of a RabbitmqCluster whose Secret is gone. It has the users of its backup.
    pub(super) fn login(&self) -> anyhow::Result<Option<Login>> {
        if self.layout == Layout::Cluster {
            return Ok(Some(Login { user: self.context.require(USER)?, password: self.context.require(PASSWORD)? }));
        }
        let text = self.login_file()?.unwrap_or_default();
        let found = server::setting(&text, USER_SETTING).zip(server::setting(&text, PASSWORD_SETTING));
        let found = found.inspect(|(_, password)| self.context.add_secret(password));
        Ok(found.map(|(user, password)| Login { user: user.into(), password: password.into() }))
    }

    pub(super) fn login_file(&self) -> anyhow::Result<Option<String>> {
        for (folder, name) in [(server::SETTINGS_FOLDER, server::VAULT_LOGIN_FILE), (LOGIN_FOLDER, server::LOGIN_FILE)]
        {
            if let Some(text) = unless_absent(fs::read_to_string(self.context.path(folder).join(name)))? {
                return Ok(Some(text));
            }
        }
        Ok(None)
    }

    /// Brings the broker in line with the login. `applied` is the login of the last call in this run of the broker.
    pub(super) async fn apply_account(&self, applied: &mut Option<Login>) -> anyhow::Result<()> {
        let login = self.login()?;
        match self.layout {
            // The operator logs in with this account, so any change to it by hand is reverted.
            Layout::Cluster => drop(self.ensure_account(*applied != login).await?),
            Layout::RabbitmqCluster => self.follow_default_user(login.clone().unwrap_or_default(), applied).await?,
        }
        *applied = login;
        Ok(())
    }

    /// Sets the default user when its Secret changes, and only then: people change or delete that user on purpose.
    async fn follow_default_user(&self, login: Login, applied: &Option<Login>) -> anyhow::Result<()> {
        let Login { user, password } = &login;
        // The node's name is the salt.
        let digest = hex::encode(Sha256::digest(format!("{}\n{user}\n{password}", self.node.0)));
        let known = self.volume.record().login;
        if !known.is_empty() && known != digest {
            self.ensure_account(true).await?;
        }
        if !user.is_empty() && applied.as_ref() != Some(&login) {
            let text = format!("[default]\nusername = {user}\npassword = {password}\n");
            write_privately(&self.context.path(self.layout.home()).join(".rabbitmqadmin.conf"), &text)?;
        }
        self.volume.update(|record| record.login = digest)
    }

    /// Makes the login's user an administrator of every virtual host.
    pub(super) async fn ensure_account(&self, is_new: bool) -> anyhow::Result<Vec<Repair>> {
        let Some(Login { user, password }) = self.login()? else { return Ok(Vec::new()) };
        let repairs = self.bridge.ensure_account(&user, &password, is_new).await;
        let repairs = repairs.with_context(|| format!("cannot set the account {user}"))?;
        if !repairs.is_empty() {
            tracing::info!("set for the user {user}: {repairs:?}");
        }
        Ok(repairs)
    }
}
