//! One chosen fault at a time, with the steps around it in any order.

use anyhow::{Context, Result, ensure};
use ashlar_api::Durability;
use ashlar_planner::failover::{self, Decision, Transition};
use ashlar_protocol::failover::{Link, ReplicaStatus, State};

use super::{FaultMix, Pod, Run};
use crate::seeds;

const SEEDS: u64 = 20;

fn settled(seed: u64, prints: bool, replicas: usize, durability: Durability) -> Result<Run> {
    let mut run = Run { replicas, durability, ..Run::new(seed, FaultMix::Unattended, prints) };
    run.settle().map(|()| run)
}

fn send_operators_away(run: &mut Run) {
    run.operators.iter_mut().for_each(|operator| operator.is_frozen = true);
}

#[test]
fn a_paused_set_commits_after_the_loss_of_any_one_pod() {
    seeds::play_some(SEEDS, |seed, prints| {
        let mut run = settled(seed, prints, 2, Durability::Preferred)?;
        let pod = run.rng.usize(..2);
        run.is_paused = true;
        run.pods[pod].is_terminating = true;
        run.await_commits()?;
        run.settle()
    });
}

#[test]
fn commits_go_on_after_any_container_restarts_without_an_operator() {
    seeds::play_some(SEEDS, |seed, prints| {
        let replicas = [1, 2, 3][seed as usize % 3];
        let mut run = settled(seed, prints, replicas, Durability::Preferred)?;
        send_operators_away(&mut run);
        for pod in 0..replicas {
            run.pods[pod].agent = None;
            run.await_commits()?;
        }
        run.settle()
    });
}

#[test]
fn a_lone_primary_that_never_hears_of_a_scale_out_gets_no_rival() {
    seeds::play_some(SEEDS, |seed, prints| {
        let mut run = settled(seed, prints, 1, Durability::Asynchronous)?;
        run.cuts[4][0] = true;
        run.cuts[5][0] = true;
        run.replicas = 3;
        for _ in 0..2 {
            run.await_commits()?;
            run.pods[0].agent = None;
        }
        run.await_commits()?;
        ensure!(run.pods[1..].iter().all(|pod| pod.volume.log.is_empty()), "a replica has copied it");
        run.settle()
    });
}

#[test]
fn a_primary_that_needs_no_standby_and_may_have_a_successor_waits_for_a_desired_role() {
    seeds::play_some(SEEDS, |seed, prints| {
        let mut run = settled(seed, prints, 2, Durability::Asynchronous)?;
        send_operators_away(&mut run);
        run.pods[0].agent = None;
        run.operators.iter_mut().for_each(|operator| operator.desired_roles = Default::default());
        (0..1000).try_for_each(|_| run.step())?;
        ensure!(!run.pods.iter().any(Pod::is_primary), "it leads again");
        // A failover may lose asynchronous writes.
        run.is_strict = false;
        run.settle()
    });
}

/// One operator has brought the record up to date. The other has that record, and one report from before.
#[test]
fn a_report_from_before_the_record_replaces_no_primary() -> Result<()> {
    let lost = |it: &mut ReplicaStatus| it.state = State::Replicating { link: Link::Lost, lag_seconds: 0 };
    let empty = |status: &mut ReplicaStatus| {
        status.has_data = false;
        status.state = State::Detached(None);
    };
    for durability in [Durability::Preferred, Durability::Asynchronous] {
        let run = settled(0, false, 2, durability)?;
        for (pod, change) in [(1, lost as fn(&mut ReplicaStatus)), (0, empty)] {
            for age in [0, 1] {
                let mut statuses = run.pods.each_ref().map(Pod::status);
                let report = statuses[pod].as_mut().context("it has no agent")?;
                change(report);
                report.term.revision -= age;
                let decision = failover::decide(run.record.as_ref(), &run.view(&statuses, [false; 4], true));
                let is_replaced = matches!(decision, Decision::Store(_, Some(Transition::Failover(_))));
                ensure!(is_replaced == (age == 0), "{statuses:?} lead to {decision:?}");
            }
        }
    }
    Ok(())
}

/// A standby's link may break while it begins to acknowledge, and a report of that must not count afterwards.
#[test]
fn a_record_has_its_standbys_in_sync_only_with_a_new_revision() -> Result<()> {
    let mut run = settled(0, false, 2, Durability::Preferred)?;
    let old = run.record.as_mut().context("there is no record")?;
    old.standbys_in_sync = false;
    let revision = old.revision;
    let statuses = run.pods.each_ref().map(Pod::status);
    let decision = failover::decide(run.record.as_ref(), &run.view(&statuses, [false; 4], true));
    ensure!(
        matches!(&decision, Decision::Store(new, _) if new.standbys_in_sync && new.revision > revision),
        "{decision:?}"
    );
    Ok(())
}
