//! Promotes a standby, and installs the former primary's logical slots.

use anyhow::Result;
use ashlar_agent::Signal;
use ashlar_engine_replication::driver::Engine;

use super::{Postgres, STOP_TIME, history, logical::SlotLoss};

/// A consumer may have read past the fork from the former primary. It asks to continue from that LSN, and would miss
/// whatever is committed before it. `pg_switch_wal` does nothing unless a record comes before it.
const SKIP_A_SEGMENT: &str = "SELECT pg_switch_wal(); SELECT pg_create_restore_point('ashlar'); SELECT pg_switch_wal()";

impl Postgres {
    pub async fn promote(&self, epoch: i64) -> Result<()> {
        self.may_be_primary.set(true);
        self.session.row::<1>("SELECT pg_promote(false) WHERE pg_is_in_recovery()").await?;
        self.wait_for_recovery("NOT pg_is_in_recovery()").await?;
        history::mark_with_epoch(&self.data, history::newest_timeline(&self.data)?, epoch)?;
        let record = self.slot_record();
        // Logical slots need a restart. So do lowered limits, which the standbys can have only once a primary runs with
        // them.
        if self.raised.get().is_empty() && record.logical.is_empty() {
            return Ok(());
        }
        let (_, history) = self.describe_primary().await?;
        let capacity = self.slot_capacity(&record, history.fork().map_or(history.offset, |(_, end)| end)).await?;
        self.server.stop(Signal::SIGINT, STOP_TIME).await;
        // The last checkpoint may have removed segments.
        let capacity = capacity.without_removed_wal(&self.data)?;
        self.install_slots(&record, &capacity)?;
        self.record_slots(record.names.clone(), Vec::new(), Default::default())?;
        let notice = |name: &str, cause: SlotLoss| {
            let pod = &self.context.pod().name;
            format!("Replication slot {name} was lost when {pod} was promoted, since {cause}. Create the slot again.")
        };
        let lost = record.states(&capacity).into_iter().filter_map(|(name, state)| Some((name, state.err()?)));
        let lost = lost.map(|(name, cause)| (name.to_owned(), notice(name, cause))).collect();
        self.notices.with(|notices| notices.lost_slots = lost);
        self.start(false).await?;
        if !record.logical.is_empty() {
            self.session.connect().await?.run(SKIP_A_SEGMENT).await?;
        }
        Ok(())
    }
}
