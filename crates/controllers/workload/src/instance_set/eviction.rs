//! What a set does about nodes that are drained: it spreads its pods, lets one go at a time, and moves the leader
//! first.
//!
//! A leader has a budget that allows no eviction. When its node is cordoned it switches over, and can then be evicted.

use ashlar_api::{
    Membership, Reason, Wait,
    keys::{annotation, label},
    names,
};
use ashlar_kinds::{AnyObject, Kind, labels};
use ashlar_runtime::Context;
use ashlar_shared::{deletion, index, overdue};
use k8s_openapi::{
    api::{
        core::v1::{Node, PodAffinityTerm, PodSpec, WeightedPodAffinityTerm},
        policy::v1::{PodDisruptionBudget, PodDisruptionBudgetSpec},
    },
    apimachinery::pkg::{
        apis::meta::v1::{LabelSelector, LabelSelectorRequirement},
        util::intstr::IntOrString,
    },
};
use kube::core::{Selector, SelectorExt};

use super::{Replica, Set, membership, own_labels, roles, scope, update};

/// What autoscalers put on a node in place of a cordon.
const DRAINING_TAINTS: [&str; 2] = ["karpenter.sh/disrupted", "ToBeDeletedByClusterAutoscaler"];
const SWITCHOVER_TIMEOUT_SECONDS: i64 = 60;
const SPREAD: [(&str, i32); 2] = [("kubernetes.io/hostname", 100), ("topology.kubernetes.io/zone", 50)];

fn own_pods(set: &Set) -> LabelSelector {
    let match_labels = labels([(label::MANAGED_BY, label::MANAGER), (label::SET, set.object.name())]);
    LabelSelector { match_labels: Some(match_labels), match_expressions: None }
}

/// Adds preferred anti-affinity by node and by zone, unless the user has a rule for that topology key.
///
/// A spread constraint would not do: it rules out nodes that have no zone.
pub fn spread(set: &Set, spec: &mut PodSpec) {
    for (key, weight) in SPREAD {
        let affinity = spec.affinity.iter();
        let together = affinity.clone().flat_map(|affinity| &affinity.pod_affinity).map(|rules| {
            (
                &rules.required_during_scheduling_ignored_during_execution,
                &rules.preferred_during_scheduling_ignored_during_execution,
            )
        });
        let apart = affinity.flat_map(|affinity| &affinity.pod_anti_affinity).map(|rules| {
            (
                &rules.required_during_scheduling_ignored_during_execution,
                &rules.preferred_during_scheduling_ignored_during_execution,
            )
        });
        let terms = together.chain(apart).flat_map(|(required, preferred)| {
            required.iter().flatten().chain(preferred.iter().flatten().map(|weighted| &weighted.pod_affinity_term))
        });
        let constraints = spec.topology_spread_constraints.iter().flatten().map(|constraint| &constraint.topology_key);
        if terms.map(|term| &term.topology_key).chain(constraints).all(|ruled| ruled != key) {
            let pod_affinity_term =
                PodAffinityTerm { label_selector: Some(own_pods(set)), topology_key: key.into(), ..Default::default() };
            let apart = spec.affinity.get_or_insert_default().pod_anti_affinity.get_or_insert_default();
            let preferred = apart.preferred_during_scheduling_ignored_during_execution.get_or_insert_default();
            preferred.push(WeightedPodAffinityTerm { pod_affinity_term, weight });
        }
    }
}

/// The roles that a switchover moves.
fn leading_roles(set: &Set) -> Vec<String> {
    let all = set.object.spec.roles.iter().filter(|_| update::switchover_action(set.object).is_some());
    let all = all.filter(|role| {
        !set.replicas.iter().any(|replica| replica.role == role.name && membership::skips_actions(replica))
    });
    all.filter(|role| roles::is_leading(set.object, &role.name)).map(|role| role.name.clone()).collect()
}

/// Kubernetes evicts no pod that has two budgets, so ours give way to the user's.
fn has_foreign_budget(ctx: &Context, set: &Set) -> bool {
    let budgets = ctx.list::<PodDisruptionBudget>(&index::foreign_budgets(set.object.namespace()));
    let mut selectors =
        budgets.into_iter().filter_map(|budget| Selector::try_from(budget.spec.as_ref()?.selector.clone()?).ok());
    let wanted = set.templates.values().map(|template| &template.labels);
    let all = wanted.chain(set.pods.iter().flat_map(|pod| &pod.metadata.labels));
    selectors.any(|selector| all.clone().any(|labels| selector.matches(labels)))
}

pub fn apply_budgets(ctx: &mut Context, set: &Set) {
    let object = set.object;
    let leading = leading_roles(set);
    let budget = |suffix: &str, relation: &str, least: i32| {
        let role = LabelSelectorRequirement {
            key: label::ROLE.into(),
            operator: relation.into(),
            values: Some(leading.clone()),
        };
        let spec = PodDisruptionBudgetSpec {
            min_available: Some(IntOrString::Int(least)),
            selector: Some(LabelSelector {
                match_expressions: (!leading.is_empty()).then(|| vec![role]),
                ..own_pods(set)
            }),
            unhealthy_pod_eviction_policy: Some("AlwaysAllow".into()),
            max_unavailable: None,
        };
        PodDisruptionBudget {
            metadata: object.child(&names::join(object.name(), suffix), own_labels(object)),
            spec: Some(spec),
            status: None,
        }
    };
    // Replicas that are to be removed still count in the engine's majorities.
    let replicas = set.replicas.iter().filter(|replica| {
        replica.wanted || replica.recorded().is_some_and(|membership| membership != Membership::Left)
    });
    let replicas = i32::try_from(replicas.count()).unwrap_or(i32::MAX);
    let budgets = if replicas < 2 || has_foreign_budget(ctx, set) {
        Vec::new()
    } else if leading.is_empty() {
        vec![budget("members", "", replicas - 1)]
    } else {
        vec![budget("members", "NotIn", replicas - 2), budget("leader", "In", 1)]
    };
    for live in deletion::owned(ctx, object, &scope(object), &[Kind::PodDisruptionBudget]) {
        if budgets.iter().all(|budget| budget.name() != live.name()) {
            ctx.delete(live, None);
        }
    }
    for budget in budgets {
        ctx.apply(budget);
    }
}

fn is_draining(ctx: &Context, replica: &Replica) -> bool {
    let node = replica.pod.and_then(|pod| ctx.get::<Node>("", pod.spec.as_ref()?.node_name.as_ref()?));
    node.and_then(|node| node.spec.as_ref()).is_some_and(|spec| {
        spec.unschedulable == Some(true)
            || spec.taints.iter().flatten().any(|taint| DRAINING_TAINTS.contains(&taint.key.as_str()))
    })
}

/// A leader whose node is being drained, and the replica that can take over, if any.
fn evacuation<'s, 'a>(ctx: &Context, set: &'s Set<'a>) -> Option<(&'s Replica<'a>, Option<&'s Replica<'a>>)> {
    let leading = leading_roles(set);
    let serves = |replica: &&Replica| {
        replica.health.is_available && !replica.health.is_assumed && replica.recorded() == Some(Membership::Member)
    };
    let leader =
        set.wanted().filter(serves).find(|replica| leading.contains(&replica.role) && is_draining(ctx, replica))?;
    let others =
        set.wanted().filter(serves).filter(|replica| !leading.contains(&replica.role) && !is_draining(ctx, replica));
    let successor = others.min_by_key(|replica| std::cmp::Reverse(roles::priority(set.object, &replica.role)));
    (set.object.spec.replicas > 1).then_some((leader, successor))
}

/// Moves the leader off a drained node, and fails until it has moved. A switchover that takes too long counts as
/// failed.
pub fn evacuate(ctx: &mut Context, set: &Set) -> Result<(), Wait> {
    let Some((leader, Some(successor))) = evacuation(ctx, set) else { return Ok(()) };
    let obstacle = update::switch(ctx, set, leader, Some(successor)).err();
    let cause = obstacle.as_ref().map_or("switchover has run, and the role has not moved", |wait| &wait.message);
    let mut wait =
        set.key(Kind::Pod, leader.name()).wait(Reason::ActionRunning, format!("its node is cordoned: {cause}"));
    overdue::date(ctx, &mut wait, set.object.status.as_ref().map_or(&[], |status| &status.waits));
    let is_late = wait.since.as_ref().is_some_and(|since| ctx.has_elapsed(since.0, SWITCHOVER_TIMEOUT_SECONDS));
    if is_late || obstacle.is_some_and(|wait| wait.reason == Reason::ActionFailed) {
        wait.reason = Reason::ActionFailed;
        wait.remedy =
            format!("Switch over to another pod, or annotate this one with {}=true.", annotation::SKIP_ACTIONS);
    }
    Err(Wait { overdue: false, ..wait })
}

pub fn notice(ctx: &Context, set: &Set) -> Option<String> {
    let (leader, _) = evacuation(ctx, set).filter(|(_, successor)| successor.is_none())?;
    Some(format!(
        "{} leads on a cordoned node, and cannot be evicted until a pod on another node can take over.",
        leader.name()
    ))
}
