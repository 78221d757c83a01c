//! What is done every few seconds, and the notices that come of it.

use std::time::Duration;

use anyhow::{Context as _, Result};
use ashlar_engine_replication::driver::certificates;
use tokio::time::{Instant, timeout};

use super::{MySql, unreplicated};

/// For what reads much.
const SURVEY_PERIOD: Duration = Duration::from_secs(12);
/// A commit waits for as long as no standby acknowledges it, and must not keep settings from being set back.
const WRITE_TIME: Duration = Duration::from_secs(20);

#[derive(Default)]
pub struct Notices {
    surveyed: Option<(Instant, bool)>,
    of_survey: Vec<String>,
    of_primary: Vec<String>,
}

impl Notices {
    pub fn all(&self) -> Vec<String> {
        [&self.of_survey[..], &self.of_primary].concat()
    }
}

impl MySql {
    /// One chore that fails holds up no other.
    pub async fn keep_up(&self, is_leading: bool) -> Result<()> {
        let results = [
            self.keep_own_login().await,
            self.keep_part(is_leading).await,
            self.set_drivers_settings_back().await,
            self.notice_reset(is_leading).await,
            if is_leading { self.read_history(None).await.map(drop) } else { Ok(()) },
            self.reload_certificate().await,
            self.limit_logs(is_leading).await,
            if is_leading { self.keep_primary().await } else { self.stop_users_channels(&self.chores, false).await },
            self.survey(is_leading).await,
        ];
        results.into_iter().collect()
    }

    async fn keep_part(&self, is_leading: bool) -> Result<()> {
        let held =
            self.probe.row("SELECT @@rpl_semi_sync_source_enabled AS waits, @@super_read_only AS sealed").await?;
        if is_leading && &held["waits"] == "0" && self.waits_for_standby.get() {
            self.control.run("SET GLOBAL rpl_semi_sync_source_enabled = ON").await?;
        }
        if !is_leading {
            self.notices.with(|notices| notices.of_primary.clear());
            if &held["sealed"] == "0" {
                self.control.run("SET GLOBAL super_read_only = ON").await?;
            }
        } else if let Some(copies) = self.copies_to_admit_again().await? {
            // One that has no standby is sealed, and would never get one with the old password.
            self.may_be_writable.set(true);
            self.control.run("SET GLOBAL super_read_only = OFF").await?;
            self.admit(&copies).await?;
            if &held["sealed"] == "1" {
                self.seal().await;
            }
        }
        Ok(())
    }

    async fn reload_certificate(&self) -> Result<()> {
        let reload = async { self.chores.run("ALTER INSTANCE RELOAD TLS").await.map(drop) };
        self.certificate.reload_if_changed(certificates(&self.context).as_ref(), reload).await
    }

    async fn keep_primary(&self) -> Result<()> {
        if &self.probe.row("SELECT @@read_only AS closed").await?["closed"] == "1" {
            let notice = "The primary takes no writes, since read_only was set on it. Run SET GLOBAL read_only = OFF.";
            let notice = self.may_be_writable.get().then(|| notice.to_owned());
            self.notices.with(|notices| notices.of_primary = Vec::from_iter(notice));
            return Ok(());
        }
        // Its own write would only join those that wait, and be made again at each turn.
        if self.stall.with(|stall| stall.as_ref().is_some_and(super::standbys::Stall::is_long)) {
            return Ok(());
        }
        let writing = async {
            let recorded = unreplicated::record(&self.chores).await.context("cannot record its events and plugins");
            let notice = self.keep_passwords().await.context("cannot check the passwords of the system accounts")?;
            self.notices.with(|notices| notices.of_primary = Vec::from_iter(notice));
            if !self.has_zones.get() {
                self.load_zones(true).await?;
                self.has_zones.set(true);
            }
            recorded
        };
        timeout(WRITE_TIME, writing).await.unwrap_or(Ok(()))
    }

    async fn survey(&self, is_leading: bool) -> Result<()> {
        let last = self.notices.with(|notices| notices.surveyed);
        if last.is_some_and(|(time, was_leading)| time.elapsed() < SURVEY_PERIOD && was_leading == is_leading) {
            return Ok(());
        }
        let mut found = Vec::from_iter(self.settings_notice().await?);
        if is_leading {
            found.extend(self.tables_notice().await?);
            found.extend(self.unreplicated_notices().await?);
        }
        self.notices
            .with(|notices| (notices.surveyed, notices.of_survey) = (Some((Instant::now(), is_leading)), found));
        if is_leading { Ok(()) } else { self.compare_if_due().await }
    }
}
