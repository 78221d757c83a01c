//! Replaces a replica's data with a clone of the primary's, and backs off when that is needed repeatedly.

use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use ashlar_engine_kit::driver::waiting;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::{Engine, PrimaryInfo, ReplicationDriver, ReportedRole};

const FIRST_PAUSE_SECONDS: i64 = 30;
const LAST_PAUSE_SECONDS: i64 = 3600;
const FORGOTTEN_AFTER_SECONDS: i64 = 6 * 3600;
/// An attempt that has lasted this long has passed the point where the last one failed.
const UNDER_WAY_AFTER: Duration = Duration::from_secs(15);
const REPEATED_REMEDY: &str = "Check its disk and its log, and whether it can keep up with the primary.";

/// The clones that replaced complete data in one epoch. The count starts over with each epoch, because any failover may
/// make one clone necessary.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct CloneHistory {
    epoch: i64,
    count: u32,
    /// When the last clone ended, or began if it has not ended, in Unix time.
    second: i64,
}

impl CloneHistory {
    /// The count is zero in another epoch, after a long time, and after the clock was set back.
    fn recent_count(self, epoch: i64, now: i64) -> u32 {
        let is_recent = (0..FORGOTTEN_AFTER_SECONDS).contains(&now.saturating_sub(self.second));
        if self.epoch == epoch && is_recent { self.count } else { 0 }
    }

    /// The history with one more clone, or None while it is too early for another.
    fn with_another(self, epoch: i64, now: i64) -> Option<Self> {
        let count = self.recent_count(epoch, now);
        let pause = |doublings: u32| LAST_PAUSE_SECONDS.min(FIRST_PAUSE_SECONDS << doublings.min(16));
        let is_due = count.checked_sub(1).is_none_or(|doublings| now - self.second >= pause(doublings));
        is_due.then_some(Self { epoch, count: count.saturating_add(1), second: now })
    }
}

/// A primary that has reached this replica's term has every acknowledged write. That makes the replica's data safe to
/// discard only if both hold the same database.
fn ensure_safe_to_discard<H>(own_database: &str, source: &PrimaryInfo<H>) -> Result<()> {
    ensure!(
        !own_database.is_empty() && own_database == source.database,
        "it is not known to hold the same database as the primary"
    );
    ensure!(source.is_healthy, "the primary is not healthy");
    Ok(())
}

impl<E: Engine> ReplicationDriver<E> {
    pub async fn discard_damaged_data(&self, address: &str) -> Result<()> {
        let source = self.poll_primary(address).await.ok().context("the primary does not answer")?;
        self.state_file.with(|state_file| ensure_safe_to_discard(&state_file.stored().database, &source))?;
        self.engine.check_clone(&self.upstream(address, &source)?, &source).await?;
        self.discard_data("its files are damaged")?;
        // No engine may start from these files again, not even to run the clone.
        self.engine.server().kill().await;
        self.engine.server().failed_starts.set(0);
        self.engine.server().forget_errors();
        Ok(())
    }

    /// Marks the data as incomplete under a new data ID, so that it can no longer be elected. Fails during the
    /// back-off.
    pub fn discard_data(&self, cause: &'static str) -> Result<()> {
        self.state_file.with(|state_file| {
            let stored = state_file.stored();
            let clones =
                stored.clones.with_another(stored.term.epoch, Timestamp::now().as_second()).with_context(|| {
                    format!("it needs another copy soon after the last, since {cause}, and waits longer before each")
                })?;
            state_file.update(|stored| stored.clones = clones)?;
            state_file.renew_data_id(false)
        })?;
        self.update_status(|status| {
            status.clone_cause = Some(cause);
            status.fault = None;
            status.role = ReportedRole::None;
        });
        Ok(())
    }

    fn is_cloned_repeatedly(&self) -> bool {
        let now = Timestamp::now().as_second();
        self.state_file.with(|file| file.stored().clones.recent_count(file.stored().term.epoch, now) > 1)
    }

    /// The notice stays after the clone has ended, since a clone may be over before anybody looks.
    pub fn repeated_clone_notice(&self) -> Option<String> {
        let name = &self.context.pod().name;
        self.is_cloned_repeatedly().then(|| format!("{name} has needed one copy after another. {REPEATED_REMEDY}"))
    }

    pub async fn clone_primary(
        &self,
        primary: &str,
        address: &str,
        source: &PrimaryInfo<E::History>,
        rewind: bool,
    ) -> Result<()> {
        let cause = self.status.borrow().clone_cause.unwrap_or("it has no data");
        let waiting_for = if rewind {
            waiting(format!("it is rewinding from {primary}, since it has writes that the primary lacks"), "")
        } else if self.is_cloned_repeatedly() {
            waiting(format!("it is copying from {primary} yet again, since {cause}"), REPEATED_REMEDY)
        } else {
            waiting(format!("it is copying from {primary}, since {cause}"), "")
        };
        self.update_status(|status| {
            status.waiting_for = Some(waiting_for);
            status.is_cloning = true;
        });
        // `replace_data` renews the data ID before this runs, so `upstream` has the new ID.
        let work = async {
            let upstream = self.upstream(address, source)?;
            self.engine.clone_or_rewind(&upstream, rewind).await
        };
        let clear_fault = async {
            sleep(UNDER_WAY_AFTER).await;
            self.update_status(|status| status.fault = None);
            std::future::pending().await
        };
        tokio::select! {
            result = self.replace_data(work) => result?,
            () = clear_fault => {}
        }
        self.update_status(|status| {
            status.is_cloning = false;
            status.clone_cause = None;
        });
        self.state_file.with(|state_file| {
            state_file.update(|stored| {
                stored.database.clone_from(&source.database);
                stored.clones.second = Timestamp::now().as_second();
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use ashlar_protocol::failover::Position;

    use super::*;

    #[test]
    fn each_further_clone_waits_twice_as_long_up_to_an_hour() {
        let mut clones = CloneHistory::default();
        let mut pauses = Vec::new();
        for now in 0..12_000 {
            if let Some(next) = clones.with_another(3, now) {
                pauses.push(now - std::mem::replace(&mut clones, next).second);
            }
        }
        assert_eq!(pauses, [0, 30, 60, 120, 240, 480, 960, 1920, 3600, 3600]);
        let count = |epoch, later| clones.with_another(epoch, clones.second + later).map(|clones| clones.count);
        assert_eq!([count(3, 1), count(4, 1), count(3, 86_400), count(3, -5)], [None, Some(1), Some(1), Some(1)]);
    }

    #[test]
    fn damaged_data_is_discarded_only_for_a_healthy_primary_of_the_same_database() {
        let discards = |(own, theirs, is_healthy): (&str, &str, bool)| {
            let position = Position::Log { timeline: 1, offset: 0 };
            let database = theirs.into();
            let source = PrimaryInfo {
                term: Default::default(),
                position,
                has_certificate: false,
                database,
                is_healthy,
                history: (),
            };
            ensure_safe_to_discard(own, &source).is_ok()
        };
        let cases = [("a", "a", true), ("a", "a", false), ("a", "b", true), ("", "", true), ("", "b", true)];
        assert_eq!(cases.map(discards), [true, false, false, false, false]);
    }

    #[test]
    fn an_older_agents_answer_never_allows_discarding_data() {
        let text = r#"{"term":{"epoch":1,"revision":2},"position":{"log":{"branch":1,"offset":0}},"hasCertificate":false,"history":null}"#;
        assert!(ensure_safe_to_discard("a", &serde_json::from_str::<PrimaryInfo<()>>(text).unwrap()).is_err());
    }
}
