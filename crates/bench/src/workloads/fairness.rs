//! Creates Clusters next to others that could starve them, and measures how soon a stuck Cluster reports why.

use std::time::Instant;

use anyhow::{Result, ensure};
use ashlar_planner::Kind;
use serde_json::{Value, json};

use super::fleet::{self, Fleet, PROBED, WITH_AGENTS, cluster, component};
use crate::{
    Report,
    harness::{
        Harness,
        agents::{Agents, SILENT},
        kubelet::NEVER_STARTS,
        tracker::Tracker,
    },
};

/// The number of Clusters of each stuck kind. It is more than the operator reconciles at once.
const STUCK_CLUSTERS: usize = 20;

const REFUSE_PODS: &str = "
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

/// Limits the operator to three requests at a time. Any more get a 429.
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
    - subjects: [{kind: User, user: {name: operator}}]
      resourceRules: [{verbs: ['*'], apiGroups: ['*'], resources: ['*'], namespaces: ['*'], clusterScope: true}]";

pub async fn measure(harness: &Harness, count: usize, report: &mut Report) -> Result<()> {
    let mut fleet = Fleet::start(harness, WITH_AGENTS).await?;
    let server = fleet.plane.admin.clone();
    server.create_yaml(REFUSE_PODS).await?;
    fleet::define(&server, PROBED, "probed").await?;
    server
        .create_all((0..STUCK_CLUSTERS).map(|number| cluster(&format!("{SILENT}{number}"), component("probed", 3))))
        .await?;
    Tracker::watch(&server, Kind::Pod).until(|states| states.ready.len() == 3 * STUCK_CLUSTERS).await?;
    let _agents = Agents::start(&server).await?;
    server
        .create_all((0..STUCK_CLUSTERS).map(|number| cluster(&format!("refused{number}"), component("store", 3))))
        .await?;
    for reason in ["AgentUnreachable", "WriteRefused"] {
        fleet
            .clusters
            .until(|states| states.waiting.values().filter(|given| *given == reason).count() == STUCK_CLUSTERS)
            .await?;
    }

    for (round, title) in ["beside silent agents and refused pods", "and throttled"].into_iter().enumerate() {
        if round == 1 {
            server.create_yaml(THROTTLE).await?;
        }
        fleet.plane.audit.take()?;
        let start = Instant::now();
        server
            .create_all(
                (round * count..).take(count).map(|number| cluster(&fleet::name(number), component("store", 3))),
            )
            .await?;
        let all = async {
            fleet.clusters.until(|states| states.ready.len() == (round + 1) * count).await?;
            Ok(start.elapsed().as_secs_f64())
        };
        let mut lacking = component("store", 3);
        lacking["serviceAccountName"] = json!("none");
        let (all, definition, account, pods) = tokio::try_join!(
            all,
            seconds_until_reason(&fleet, format!("undefined{round}"), component("none", 3), "MissingObject"),
            seconds_until_reason(&fleet, format!("lacking{round}"), lacking, "MissingObject"),
            seconds_until_reason(&fleet, format!("{NEVER_STARTS}{round}"), component("store", 3), "PodStarting"),
        )?;
        let throttled = fleet.plane.audit.take()?.count(|request| request.code == 429);
        ensure!((throttled > 0) == (round == 1), "{throttled} requests were throttled");
        report.add(title, "seconds until all run", all);
        report.add(title, "requests throttled", throttled as f64);
        report.add(title, "seconds until the last in line tells of a missing definition", definition);
        report.add(title, "of a missing ServiceAccount", account);
        report.add(title, "of pods that do not start", pods);
    }
    let alone =
        seconds_until_reason(&fleet, format!("{NEVER_STARTS}-alone"), component("probed", 3), "PodStarting").await?;
    report.add("with none ahead of it", "seconds until a Cluster tells of pods that do not start", alone);
    Ok(())
}

/// Creates a Cluster, and returns the seconds until its status gives `reason` as its first wait.
pub async fn seconds_until_reason(fleet: &Fleet, name: String, component: Value, reason: &str) -> Result<f64> {
    let start = Instant::now();
    fleet.plane.admin.create(&cluster(&name, component)).await?;
    fleet.clusters.until(|states| states.waiting.get(&name).is_some_and(|given| given == reason)).await?;
    Ok(start.elapsed().as_secs_f64())
}
