//! A Cluster's `access.requireTLS`, which is the server's `require_secure_transport`.

use anyhow::{Result, ensure};
use ashlar_engine_replication::driver::access;

use super::MySql;

const VARIABLE: &str = "require_secure_transport";

impl MySql {
    /// Where the Cluster does not require TLS, the variable is the user's to set.
    pub async fn reconcile_access(&self) -> Result<()> {
        let is_required = access(&self.context).requires_tls;
        if !self.server.is_running() || !(is_required || self.enforces_tls.get()) {
            return Ok(());
        }
        ensure!(self.server.has_answered(), "the server is starting");
        let options = self.options()?;
        let is_chosen = options.get(VARIABLE).is_some() && !options.is_off(VARIABLE);
        let value = if is_required || is_chosen { "ON" } else { "OFF" };
        self.probe.run(&format!("SET GLOBAL {VARIABLE} = {value}")).await?;
        self.enforces_tls.set(is_required);
        self.settings.with(|settings| {
            if let Some(known) = settings.get_mut(VARIABLE) {
                *known = value.into();
            }
        });
        Ok(())
    }
}
