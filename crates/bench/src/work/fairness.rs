//! Clusters beside everything that could starve them, and how soon a stuck one says why.

use std::time::Instant;

use anyhow::{Result, ensure};
use ashlar_planner::Kind;
use serde_json::{Value, json};

use super::fleet::{self, Fleet, PROBED, WITH_AGENTS, cluster, member};
use crate::{
    Report,
    rig::{
        Rig,
        agents::{Agents, SILENT},
        board::Board,
        kubelet::NEVER_STARTS,
    },
};

/// More than the operator has objects under way.
const TROUBLEMAKERS: usize = 20;

const REFUSAL: &str = "
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: refuse}
spec:
  matchConstraints: {resourceRules: [{apiGroups: [''], apiVersions: [v1], resources: [pods], operations: [CREATE]}]}
  validations: [{expression: \"!object.metadata.name.startsWith('refused')\"}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: refuse}
spec: {policyName: refuse, validationActions: [Deny]}";

/// Three requests at a time, and a 429 for any more.
const THROTTLE: &str = "
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: PriorityLevelConfiguration
metadata: {name: narrow}
spec: {type: Limited, limited: {nominalConcurrencyShares: 1, borrowingLimitPercent: 0, limitResponse: {type: Reject}}}
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata: {name: narrow}
spec:
  matchingPrecedence: 500
  priorityLevelConfiguration: {name: narrow}
  rules:
    - subjects: [{kind: User, user: {name: contestant}}]
      resourceRules: [{verbs: ['*'], apiGroups: ['*'], resources: ['*'], namespaces: ['*'], clusterScope: true}]";

pub async fn measure(rig: &Rig, count: usize, report: &mut Report) -> Result<()> {
    let mut fleet = Fleet::start(rig, WITH_AGENTS).await?;
    let server = fleet.plane.admin.clone();
    server.create_yaml(REFUSAL).await?;
    fleet::define(&server, PROBED, "probed").await?;
    server.create_all((0..TROUBLEMAKERS).map(|it| cluster(&format!("{SILENT}{it}"), member("probed", 3)))).await?;
    Board::watch(&server, Kind::Pod).until(|states| states.ready.len() == 3 * TROUBLEMAKERS).await?;
    let _agents = Agents::start(&server).await?;
    server.create_all((0..TROUBLEMAKERS).map(|it| cluster(&format!("refused{it}"), member("store", 3)))).await?;
    for reason in ["AgentUnreachable", "WriteRefused"] {
        fleet
            .clusters
            .until(|states| states.waiting.values().filter(|it| *it == reason).count() == TROUBLEMAKERS)
            .await?;
    }

    for (round, title) in ["beside silent agents and refused pods", "and throttled"].into_iter().enumerate() {
        if round == 1 {
            server.create_yaml(THROTTLE).await?;
        }
        fleet.plane.audit.take()?;
        let start = Instant::now();
        server
            .create_all((round * count..).take(count).map(|it| cluster(&fleet::name(it), member("store", 3))))
            .await?;
        let all = async {
            fleet.clusters.until(|states| states.ready.len() == (round + 1) * count).await?;
            Ok(start.elapsed().as_secs_f64())
        };
        let mut lacking = member("store", 3);
        lacking["serviceAccountName"] = json!("none");
        let (all, definition, account, pods) = tokio::try_join!(
            all,
            explain(&fleet, format!("undefined{round}"), member("none", 3), "MissingObject"),
            explain(&fleet, format!("lacking{round}"), lacking, "MissingObject"),
            explain(&fleet, format!("{NEVER_STARTS}{round}"), member("store", 3), "PodStarting"),
        )?;
        let throttled = fleet.plane.audit.take()?.count(|request| request.code == 429);
        ensure!((throttled > 0) == (round == 1), "{throttled} requests were throttled");
        report.add(title, "seconds until all run", all);
        report.add(title, "requests throttled", throttled as f64);
        report.add(title, "seconds until the last in line tells of a missing definition", definition);
        report.add(title, "of a missing ServiceAccount", account);
        report.add(title, "of pods that do not start", pods);
    }
    let alone = explain(&fleet, format!("{NEVER_STARTS}-alone"), member("probed", 3), "PodStarting").await?;
    report.add("with none ahead of it", "seconds until a Cluster tells of pods that do not start", alone);
    Ok(())
}

/// Creates a Cluster, and returns the seconds until it gives the reason.
pub async fn explain(fleet: &Fleet, name: String, member: Value, reason: &str) -> Result<f64> {
    let start = Instant::now();
    fleet.plane.admin.create(&cluster(&name, member)).await?;
    fleet.clusters.until(|states| states.waiting.get(&name).is_some_and(|given| given == reason)).await?;
    Ok(start.elapsed().as_secs_f64())
}
