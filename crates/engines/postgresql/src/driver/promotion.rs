//! Turning a standby into the primary.

use anyhow::Result;
use ashlar_agent::Signal;
use ashlar_engine_replication::driver::Engine;

use super::{Postgres, STOP_TIME, history};

/// A consumer may have read past the fork from the former primary. It asks to go on from there, and would miss whatever
/// is committed before that place. A switch does nothing unless a record comes before it.
const SKIP_A_SEGMENT: &str = "SELECT pg_switch_wal(); SELECT pg_create_restore_point('ashlar'); SELECT pg_switch_wal()";

impl Postgres {
    pub async fn promote(&self, epoch: i64) -> Result<()> {
        self.may_be_primary.set(true);
        self.session.row::<1>("SELECT pg_promote(false) WHERE pg_is_in_recovery()").await?;
        self.until("NOT pg_is_in_recovery()").await?;
        history::sign(&self.data, history::newest_timeline(&self.data)?, epoch)?;
        let record = self.slot_record();
        // The first primary to run with the lower limits lets the others have them too.
        if self.raised.get().is_empty() && record.logical.is_empty() {
            return Ok(());
        }
        let (_, history) = self.describe().await?;
        let room = self.room(&record, history.fork().map_or(history.offset, |(_, end)| end)).await?;
        self.server.stop(Signal::SIGINT, STOP_TIME).await;
        // The last checkpoint may have removed segments.
        let room = room.without_removed_log(&self.data)?;
        self.install_slots(&record, &room)?;
        self.record_slots(record.names.clone(), Vec::new(), Default::default())?;
        let notice = |name: &str, cause| {
            let pod = &self.context.pod().name;
            format!("Replication slot {name} was lost when {pod} was promoted, since {cause}. Create the slot again.")
        };
        let lost = record.states(&room).into_iter().filter_map(|(name, state)| Some((name, state.err()?)));
        let lost = lost.map(|(name, cause)| (name.to_owned(), notice(name, cause))).collect();
        self.notices.with(|it| it.lost_slots = lost);
        self.start(false).await?;
        if !record.logical.is_empty() {
            self.session.connect().await?.run(SKIP_A_SEGMENT).await?;
        }
        Ok(())
    }
}
