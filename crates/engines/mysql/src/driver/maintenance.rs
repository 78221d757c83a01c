//! The maintenance that runs every few seconds, and the notices that it produces.

use std::time::Duration;

use anyhow::{Context as _, Result};
use ashlar_engine_replication::driver::certificates;
use tokio::time::{Instant, timeout};

use super::{MySql, unreplicated};

/// The period of the checks that read much.
const INSPECTION_PERIOD: Duration = Duration::from_secs(12);
/// A commit waits for as long as no standby acknowledges it, and must not keep settings from being set back.
const WRITE_TIME: Duration = Duration::from_secs(20);

#[derive(Default)]
pub struct Notices {
    /// When the last inspection ran, and whether on a primary.
    inspected: Option<(Instant, bool)>,
    of_inspection: Vec<String>,
    of_primary: Vec<String>,
}

impl Notices {
    pub fn all(&self) -> Vec<String> {
        [&self.of_inspection[..], &self.of_primary].concat()
    }
}

impl MySql {
    /// Every task runs, even if an earlier one fails.
    pub async fn run_maintenance(&self, is_primary: bool) -> Result<()> {
        let results = [
            self.reconcile_own_login().await,
            self.reconcile_role(is_primary).await,
            self.reconcile_access().await,
            self.revert_driver_settings().await,
            self.handle_gtid_reset(is_primary).await,
            if is_primary { self.read_history(None).await.map(drop) } else { Ok(()) },
            self.reload_certificate().await,
            self.limit_binlogs(is_primary).await,
            if is_primary {
                self.maintain_primary().await
            } else {
                self.stop_user_channels(&self.maintenance, false).await
            },
            self.inspect(is_primary).await,
        ];
        results.into_iter().collect()
    }

    async fn reconcile_role(&self, is_primary: bool) -> Result<()> {
        let current =
            self.probe.row("SELECT @@rpl_semi_sync_source_enabled AS waits, @@super_read_only AS sealed").await?;
        if is_primary && &current["waits"] == "0" && self.waits_for_standby.get() {
            self.control.run("SET GLOBAL rpl_semi_sync_source_enabled = ON").await?;
        }
        if !is_primary {
            self.notices.with(|notices| notices.of_primary.clear());
            if &current["sealed"] == "0" {
                self.control.run("SET GLOBAL super_read_only = ON").await?;
            }
        } else if let Some(data_ids) = self.standbys_to_grant_again().await? {
            // A primary that has no standby is fenced, and would never get one with the old password.
            self.may_be_writable.set(true);
            self.control.run("SET GLOBAL super_read_only = OFF").await?;
            self.grant_replication(&data_ids).await?;
            if &current["sealed"] == "1" {
                self.fence().await;
            }
        }
        Ok(())
    }

    async fn reload_certificate(&self) -> Result<()> {
        let reload = async { self.maintenance.run("ALTER INSTANCE RELOAD TLS").await.map(drop) };
        self.certificate.reload_if_changed(certificates(&self.context).as_ref(), reload).await
    }

    async fn maintain_primary(&self) -> Result<()> {
        if &self.probe.row("SELECT @@read_only AS closed").await?["closed"] == "1" {
            let notice = "The primary takes no writes, since read_only was set on it. Run SET GLOBAL read_only = OFF.";
            let notice = self.may_be_writable.get().then(|| notice.to_owned());
            self.notices.with(|notices| notices.of_primary = Vec::from_iter(notice));
            return Ok(());
        }
        // During a stall the agent's own write would only join those that wait, and again at each maintenance.
        if self.stall.with(|stall| stall.as_ref().is_some_and(super::standbys::Stall::is_long)) {
            return Ok(());
        }
        let writing = async {
            let recorded =
                unreplicated::record(&self.maintenance).await.context("cannot record its events and plugins");
            let notice =
                self.reconcile_passwords().await.context("cannot check the passwords of the system accounts")?;
            self.notices.with(|notices| notices.of_primary = Vec::from_iter(notice));
            if !self.has_zones.get() {
                self.load_zones(true).await?;
                self.has_zones.set(true);
            }
            recorded
        };
        timeout(WRITE_TIME, writing).await.unwrap_or(Ok(()))
    }

    async fn inspect(&self, is_primary: bool) -> Result<()> {
        let last = self.notices.with(|notices| notices.inspected);
        if last.is_some_and(|(time, was_primary)| time.elapsed() < INSPECTION_PERIOD && was_primary == is_primary) {
            return Ok(());
        }
        let mut found = Vec::from_iter(self.settings_notice().await?);
        if is_primary {
            found.extend(self.tables_notice().await?);
            found.extend(self.unreplicated_notices().await?);
        }
        self.notices.with(|notices| {
            notices.inspected = Some((Instant::now(), is_primary));
            notices.of_inspection = found;
        });
        if is_primary { Ok(()) } else { self.compare_if_due().await }
    }
}
