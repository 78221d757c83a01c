//! The `Available` condition, as the definition defines it.

use ashlar_api::{
    Component, ComponentDefinitionSpec, InstanceSetStatus, Phase, ProbeCondition, Quantified, ReplicaTest, ResultTest,
    TextTest,
};
use ashlar_kinds::AnyObject;
use ashlar_protocol::ProbeResult;
use ashlar_runtime::Context;
use ashlar_shared::pods;

/// Why the Component is not available, as a reason and a message.
pub fn unavailability(
    ctx: &Context,
    component: &Component,
    defined: &ComponentDefinitionSpec,
    set: Option<&InstanceSetStatus>,
    phase: Phase,
) -> Option<(&'static str, String)> {
    let rule = defined.available.clone().unwrap_or_default();
    let has_probe = defined.lifecycle_actions.as_ref().is_some_and(|actions| actions.available_probe.is_some());
    if has_probe && (rule.with_probe.is_some() || defined.available.is_none()) {
        let pods = pods::of_set(ctx, component.namespace(), component.name());
        let results = pods.iter().map(|pod| ctx.agent(pod.uid())?.report.as_ref()?.available.as_ref());
        let replicas = usize::try_from(component.spec.settings.replicas).unwrap_or_default();
        let results: Vec<_> = results.chain(std::iter::repeat(None)).take(replicas.max(pods.len())).collect();
        let holds = match rule.with_probe.and_then(|probe| probe.condition) {
            Some(condition) => condition_holds(&condition, &results),
            None => results.iter().all(|result| result.is_some_and(|result| result.succeeded)),
        };
        return (!holds).then(|| ("ProbeCheckFail", "the results of availableProbe do not meet the condition".into()));
    }
    let phases = if rule.with_phases.is_empty() && rule.with_role.is_empty() { "Running" } else { &rule.with_phases };
    if !phases.is_empty() && !phases.split(',').any(|allowed| allowed.trim().eq_ignore_ascii_case(&phase.to_string())) {
        return Some(("PhaseCheckFail", format!("the phase is {phase}")));
    }
    let mut pods = set.iter().flat_map(|set| &set.instance_status);
    let has_role =
        rule.with_role.is_empty() || pods.any(|pod| pod.ready && pod.role.eq_ignore_ascii_case(&rule.with_role));
    (!has_role).then(|| ("RoleCheckFail", format!("no ready pod is {}", rule.with_role)))
}

/// Whether `own` holds, and all of `and`, one of `or` if it has any, and not `not`.
fn combine<T>(own: &T, and: &[T], or: &[T], not: &Option<T>, holds: impl Fn(&T) -> bool) -> bool {
    holds(own) && and.iter().all(&holds) && (or.is_empty() || or.iter().any(&holds)) && !not.iter().any(&holds)
}

fn condition_holds(condition: &ProbeCondition, results: &[Option<&ProbeResult>]) -> bool {
    let ProbeCondition { own, and, not, or } = condition;
    combine(own, and, or, not, |Quantified { all, any, majority, none }| {
        let check = |test: &Option<ReplicaTest>, is_enough: fn(usize, usize) -> bool| {
            test.as_ref().is_none_or(|test| {
                let passed = results.iter().flatten().filter(|result| replica_passes(test, result)).count();
                is_enough(passed, if test.strict { results.len() } else { results.iter().flatten().count() })
            })
        };
        check(all, |passed, total| passed == total && total > 0)
            && check(any, |passed, _| passed > 0)
            && check(majority, |passed, total| passed > total / 2)
            && check(none, |passed, _| passed == 0)
    })
}

fn replica_passes(test: &ReplicaTest, result: &ProbeResult) -> bool {
    let text_passes = |test: &Option<TextTest>, text: &str| {
        test.as_ref().is_none_or(|TextTest { contains, equal_to }| {
            contains.as_ref().is_none_or(|part| text.contains(part))
                && equal_to.as_ref().is_none_or(|expected| text.trim() == expected)
        })
    };
    combine(&test.own, &test.and, &test.or, &test.not, |ResultTest { stderr, stdout, succeed }| {
        succeed.is_none_or(|succeed| succeed == result.succeeded)
            && text_passes(stdout, &result.stdout)
            && text_passes(stderr, &result.stderr)
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_replica_without_a_result_counts_only_for_a_strict_test() {
        let result = |stdout: &str| ProbeResult { succeeded: true, stdout: stdout.into(), stderr: String::new() };
        let leader = result("leader\n");
        let follower = result("follower");
        let holds = |condition| {
            condition_holds(&serde_json::from_value(condition).unwrap(), &[Some(&leader), Some(&follower), None])
        };
        assert!(holds(json!({"all": {"succeed": true}, "any": {"stdout": {"equalTo": "leader"}}})));
        assert!(!holds(json!({"all": {"succeed": true, "strict": true}})));
        assert!(holds(json!({"majority": {"succeed": true, "strict": true}})));
        assert!(!holds(json!({"not": {"any": {"stdout": {"contains": "follow"}}}})));
    }
}
