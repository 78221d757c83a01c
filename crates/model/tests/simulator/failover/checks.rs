//! What must hold at every step, and what once the faults have stopped.

use anyhow::{Result, bail, ensure};
use ashlar_api::{Durability, FailoverRecord as Record, FailoverStage as Stage, ReplicaRecord};
use ashlar_planner::failover::{self, Decision, Transition};

use super::{FaultMix, NAMES, Run, replica::Pod};

const MAX_STEPS: u32 = 40_000;
/// For how many steps in a row nothing may change before a run counts as settled.
const STABLE_STEPS: u32 = 400;

impl Run {
    fn lacks(&self, pod: usize) -> Option<u32> {
        let lacking = self.acknowledged.iter().find(|write| !self.pods[pod].volume.has(**write));
        lacking.filter(|_| self.is_strict).map(|(_, id)| *id)
    }

    pub fn holder(&self, recorded: &ReplicaRecord) -> Option<usize> {
        self.pods.iter().position(|pod| pod.volume.data_id == recorded.data_id)
    }

    pub fn acknowledge(&mut self, pod: usize, epoch: i64, place: usize, begun_in: i64) -> Result<()> {
        let name = NAMES[pod];
        let id = self.pods[pod].volume.log[place].id;
        self.narrate(format_args!("{name} acknowledges write {id}"));
        let begun_in = begun_in.min(self.promoted_in);
        ensure!(!self.is_strict || epoch >= begun_in, "{name} of epoch {epoch} acknowledges a write of {begun_in}");
        self.acknowledged.push((place, id));
        Ok(())
    }

    pub fn promote(&mut self, pod: usize, epoch: i64) -> Result<()> {
        if epoch > self.promoted_in {
            self.promoted_in = epoch;
            self.lacks(pod).map_or(Ok(()), |id| bail!("{} is promoted without write {id}", NAMES[pod]))?;
        }
        Ok(())
    }

    pub fn check_store(&self, new: &Record, transition: Option<&Transition>, members: &[String]) -> Result<()> {
        let is_failover = matches!(transition, Some(Transition::Failover(_))) && !new.forced;
        let has_working_primary = matches!(self.fault_mix, FaultMix::OperatorsCutOff | FaultMix::Lagging);
        ensure!(!is_failover || !has_working_primary, "a primary that works is replaced: {transition:?}");
        let has_data = |pod: &Pod| pod.exists && !pod.has_left && !pod.volume.log.is_empty();
        // A scale-out after the decision may bring back a retained volume, which nobody could ask.
        let is_other = |name: &str| name != new.successor && members.iter().any(|member| member == name);
        let is_passed_over = NAMES.iter().zip(&self.pods).any(|(name, pod)| is_other(name) && has_data(pod));
        ensure!(!(new.forced && self.is_strict && is_passed_over), "it starts empty beside a copy");
        // A winner that has lost its volume since it reported cannot become primary, and does no harm.
        let winner = new
            .primary
            .as_ref()
            .filter(|_| transition == Some(&Transition::Elected))
            .and_then(|recorded| self.holder(recorded));
        match winner.and_then(|winner| Some((NAMES[winner], self.lacks(winner)?))) {
            Some((name, id)) => bail!("{name} is elected without write {id}"),
            None => Ok(()),
        }
    }

    pub fn check_volumes(&self) -> Result<()> {
        let newest = self.acknowledged.iter().rev().find(|write| !self.destroyed.contains(write));
        let is_kept = newest.is_none_or(|write| self.pods.iter().any(|pod| pod.keeps(*write)));
        ensure!(is_kept || !self.is_strict, "write {newest:?} is on no volume any more");
        Ok(())
    }

    /// Drops the writes that no volume has. Once the record is lost too, nobody can know of them.
    pub fn forget_lost_writes(&mut self) {
        self.acknowledged.retain(|write| self.pods.iter().any(|pod| pod.keeps(*write)));
        let staying = self.pods.iter().filter(|pod| pod.exists && !pod.has_left);
        let last_primaries = staying.filter_map(|pod| pod.volume.last_primary.as_ref());
        self.promoted_in =
            self.promoted_in.min(last_primaries.map(|last_primary| last_primary.epoch).max().unwrap_or(0));
    }

    fn decide_on_true_state(&self) -> Decision {
        let statuses = self.pods.each_ref().map(Pod::status);
        failover::decide(self.record.as_ref(), &self.view(&statuses, [false; 4], true))
    }

    fn is_healthy(&self) -> bool {
        let Some(record) = self.record.as_ref().filter(|record| record.stage == Stage::Serving) else { return false };
        let primary = record.primary.as_ref().and_then(|recorded| self.holder(recorded));
        let is_placed = |(index, pod): (usize, &Pod)| match index < self.replicas {
            true if primary == Some(index) => pod.is_primary(),
            true => {
                pod.is_ready()
                    && !pod.is_primary()
                    && failover::staying(record).any(|it| it.data_id == pod.volume.data_id)
            }
            false => !pod.exists,
        };
        record.standbys.len() + 1 == self.replicas
            && record.standbys_in_sync == (self.replicas > 1 && self.durability != Durability::Asynchronous)
            && self.pods.iter().enumerate().all(is_placed)
            && self.pods.iter().all(|pod| !pod.is_terminating)
    }

    /// Whether the primary's data is gone, and so is a standby's that may have been the only other copy of a write.
    fn is_unrecoverable(&self) -> bool {
        let is_gone = |recorded: &ReplicaRecord| self.holder(recorded).is_none_or(|it| !self.pods[it].exists);
        self.record.as_ref().is_some_and(|record| {
            // The user may also have promoted a pod that was being scaled away.
            (self.has_lost_volume || self.was_forced)
                && record.primary.as_ref().is_some_and(is_gone)
                && (!record.standbys_in_sync || record.standbys.iter().any(is_gone))
        })
    }

    pub fn settle(&mut self) -> Result<()> {
        self.narrate(format_args!("the faults stop"));
        self.heal();
        let mut stable_steps = 0;
        let mut version = self.version;
        let mut writes = self.acknowledged.len();
        for _ in 0..MAX_STEPS / 50 {
            (0..50).try_for_each(|_| self.step())?;
            let decision = self.decide_on_true_state();
            let is_blocked = matches!(decision, Decision::Blocked(_)) && self.is_unrecoverable();
            stable_steps += 50;
            if version != self.version || !(is_blocked || (decision == Decision::Keep && self.is_healthy())) {
                stable_steps = 0;
                version = self.version;
                writes = self.acknowledged.len();
                self.rebuild_unrelated_replicas();
            } else if stable_steps >= STABLE_STEPS && is_blocked {
                let holders = (0..NAMES.len()).filter(|it| self.pods[*it].exists);
                let best = holders.min_by_key(|it| self.pods[*it].volume.log.is_empty());
                self.force(best.unwrap_or(0));
            } else if stable_steps >= STABLE_STEPS && self.acknowledged.len() > writes {
                let primary = self.pods.iter().position(Pod::is_primary).unwrap_or(0);
                return self.lacks(primary).map_or(Ok(()), |id| bail!("in the end the primary lacks write {id}"));
            }
        }
        bail!("the set does not settle: {:?}, with {:?}", self.decide_on_true_state(), self.record)
    }

    /// Waits for commits without removing any fault. It takes two rounds, since a write that was under way may still be acknowledged.
    pub fn await_commits(&mut self) -> Result<()> {
        for _ in 0..2 {
            (0..STABLE_STEPS).try_for_each(|_| self.step())?;
            let writes = self.acknowledged.len();
            let mut steps = 0;
            while self.acknowledged.len() == writes {
                ensure!(
                    steps < MAX_STEPS,
                    "nothing is committed: {:?}, with {:?}",
                    self.decide_on_true_state(),
                    self.record
                );
                self.step()?;
                steps += 1;
            }
        }
        Ok(())
    }

    /// A second bootstrap leaves replicas with an unrelated database. Only the user may discard those, as here.
    fn rebuild_unrelated_replicas(&mut self) {
        let primary = self.record.as_ref().and_then(|record| self.holder(record.primary.as_ref()?));
        let Some(first) = primary.and_then(|it| self.pods[it].volume.log.first().copied()) else { return };
        for pod in 0..NAMES.len() {
            if self.was_bootstrapped_again && self.pods[pod].volume.log.first().is_some_and(|own| *own != first) {
                self.lose_volume(pod);
            }
        }
    }
}
