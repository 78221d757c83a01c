//! Giving up a replica's data for a new copy of the primary's, and not doing so again and again.

use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use ashlar_engine_kit::driver::waiting;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::{Engine, Member, ReportedRole, Source};

const FIRST_PAUSE_SECONDS: i64 = 30;
const LAST_PAUSE_SECONDS: i64 = 3600;
const FORGOTTEN_AFTER_SECONDS: i64 = 6 * 3600;
/// An attempt that has lasted so long is past what the last one failed at.
const UNDER_WAY_AFTER: Duration = Duration::from_secs(15);
const REPEATED_REMEDY: &str = "Check its disk and its log, and whether it can keep up with the primary.";

/// The copies that replaced whole data in one epoch. Any failover may rightly cost one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Copies {
    epoch: i64,
    count: u32,
    /// When the last one ended, or else began, in Unix time.
    second: i64,
}

impl Copies {
    /// A clock that was set back forgets them too.
    fn recent(self, epoch: i64, now: i64) -> u32 {
        let is_recent = (0..FORGOTTEN_AFTER_SECONDS).contains(&now.saturating_sub(self.second));
        if self.epoch == epoch && is_recent { self.count } else { 0 }
    }

    /// None while it is too early for another.
    fn and_another(self, epoch: i64, now: i64) -> Option<Self> {
        let count = self.recent(epoch, now);
        let pause = |doublings: u32| LAST_PAUSE_SECONDS.min(FIRST_PAUSE_SECONDS << doublings.min(16));
        let is_due = count.checked_sub(1).is_none_or(|doublings| now - self.second >= pause(doublings));
        is_due.then_some(Self { epoch, count: count.saturating_add(1), second: now })
    }
}

/// A primary that has carried out our orders has every acknowledged write. That helps only if it is the same database.
fn ensure_dispensable<H>(own_database: &str, source: &Source<H>) -> Result<()> {
    ensure!(
        !own_database.is_empty() && own_database == source.database,
        "it is not known to hold the same database as the primary"
    );
    ensure!(source.is_healthy, "the primary is not healthy");
    Ok(())
}

impl<E: Engine> Member<E> {
    pub async fn give_up_damaged_data(&self, address: &str) -> Result<()> {
        let source = self.survey(address).await.ok().context("the primary does not answer")?;
        self.ledger.with(|ledger| ensure_dispensable(&ledger.entry().database, &source))?;
        self.engine.allow_copy(&self.upstream(address, &source)?, &source).await?;
        self.give_up_data("its files are damaged")?;
        // No engine may start from these files again, not even to make the copy.
        self.engine.server().kill().await;
        self.engine.server().failed_starts.set(0);
        self.engine.server().forget_errors();
        Ok(())
    }

    pub fn give_up_data(&self, cause: &'static str) -> Result<()> {
        self.ledger.with(|ledger| {
            let entry = ledger.entry();
            let copies =
                entry.copies.and_another(entry.term.epoch, Timestamp::now().as_second()).with_context(|| {
                    format!("it needs another copy soon after the last, since {cause}, and waits longer before each")
                })?;
            ledger.update(|entry| entry.copies = copies)?;
            ledger.rename(false)
        })?;
        self.change(|it| (it.copies_since, it.fault, it.role) = (Some(cause), None, ReportedRole::None));
        Ok(())
    }

    fn is_copied_repeatedly(&self) -> bool {
        let now = Timestamp::now().as_second();
        self.ledger.with(|ledger| ledger.entry().copies.recent(ledger.entry().term.epoch, now) > 1)
    }

    /// It outlasts the copy, which may be over before anybody looks.
    pub fn repeated_copy_notice(&self) -> Option<String> {
        let name = &self.context.pod().name;
        self.is_copied_repeatedly().then(|| format!("{name} has needed one copy after another. {REPEATED_REMEDY}"))
    }

    pub async fn copy_primary(
        &self,
        primary: &str,
        address: &str,
        source: &Source<E::History>,
        rewinds: bool,
    ) -> Result<()> {
        let cause = self.condition.borrow().copies_since.unwrap_or("it has no data");
        let awaited = match (rewinds, self.is_copied_repeatedly()) {
            (true, _) => {
                waiting(format!("it is rewinding from {primary}, since it has writes that the primary lacks"), "")
            }
            (_, true) => waiting(format!("it is copying from {primary} yet again, since {cause}"), REPEATED_REMEDY),
            _ => waiting(format!("it is copying from {primary}, since {cause}"), ""),
        };
        self.change(|condition| (condition.awaited, condition.is_copying) = (Some(awaited), true));
        // The data has its new name by the time that this runs.
        let work = async {
            let upstream = self.upstream(address, source)?;
            self.engine.copy(&upstream, rewinds).await
        };
        let forgive = async {
            sleep(UNDER_WAY_AFTER).await;
            self.change(|condition| condition.fault = None);
            std::future::pending().await
        };
        tokio::select! {
            result = self.replace_data(work) => result?,
            () = forgive => {}
        }
        self.change(|condition| (condition.is_copying, condition.copies_since) = (false, None));
        self.ledger.with(|ledger| {
            ledger.update(|entry| {
                entry.database.clone_from(&source.database);
                entry.copies.second = Timestamp::now().as_second();
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use ashlar_protocol::failover::Position;

    use super::*;

    #[test]
    fn each_further_copy_waits_twice_as_long_up_to_an_hour() {
        let mut copies = Copies::default();
        let mut pauses = Vec::new();
        for now in 0..12_000 {
            if let Some(next) = copies.and_another(3, now) {
                pauses.push(now - std::mem::replace(&mut copies, next).second);
            }
        }
        assert_eq!(pauses, [0, 30, 60, 120, 240, 480, 960, 1920, 3600, 3600]);
        let count = |epoch, later| copies.and_another(epoch, copies.second + later).map(|it| it.count);
        assert_eq!([count(3, 1), count(4, 1), count(3, 86_400), count(3, -5)], [None, Some(1), Some(1), Some(1)]);
    }

    #[test]
    fn damaged_data_goes_only_for_a_healthy_primary_of_the_same_database() {
        let goes = |(own, theirs, is_healthy): (&str, &str, bool)| {
            let position = Position::Log { timeline: 1, offset: 0 };
            let database = theirs.into();
            let source = Source {
                term: Default::default(),
                position,
                has_certificate: false,
                database,
                is_healthy,
                history: (),
            };
            ensure_dispensable(own, &source).is_ok()
        };
        let cases = [("a", "a", true), ("a", "a", false), ("a", "b", true), ("", "", true), ("", "b", true)];
        assert_eq!(cases.map(goes), [true, false, false, false, false]);
    }

    #[test]
    fn the_answer_of_a_first_agent_vouches_for_nothing() {
        let text = r#"{"term":{"epoch":1,"revision":2},"position":{"log":{"branch":1,"offset":0}},"hasCertificate":false,"history":null}"#;
        assert!(ensure_dispensable("a", &serde_json::from_str::<Source<()>>(text).unwrap()).is_err());
    }
}
