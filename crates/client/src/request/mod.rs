//! A change that a user asks for with a command or in the console, and the OpsRequests that carry it out.

mod amounts;
pub mod submission;

use anyhow::{Context, Result, ensure};
use ashlar_api::operations::{
    Amounts as Resources, Assignment, BackupOps, ComponentName, ComponentUpgrade, HorizontalScaling, OpsPhase,
    OpsRequest, OpsSpec, OpsType, Reconfigure, Switchover, Upgrade, VerticalScaling, VolumeExpansion, VolumeSize,
};
use ashlar_api::{Reason, Retention, RetentionPolicy, names};
use k8s_openapi::api::core::v1::ResourceRequirements;
use serde::{Deserialize, Serialize};

pub use self::amounts::Amounts;
use crate::plan::Forecast;
use crate::status::{Component, Status};
use crate::text::count;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Change {
    Restart,
    Stop,
    Start,
    Scale {
        replicas: Option<i32>,
        shards: Option<i32>,
        amounts: Amounts,
    },
    Switchover {
        to: Option<String>,
    },
    Upgrade {
        version: String,
    },
    /// A setting without a value goes back to its default.
    Configure {
        values: Vec<(String, Option<String>)>,
    },
    Backup {
        name: Option<String>,
        method: Option<String>,
        retention: Option<String>,
    },
}

/// A change, and the component that it is for.
#[derive(Clone, Serialize, Deserialize)]
pub struct ChangeRequest {
    /// With `None`, restart, stop and start apply to all components, and the other changes to the main one.
    pub component: Option<String>,
    pub change: Change,
}

/// The OpsRequests of one change, to be created one after the other.
pub struct RequestBatch {
    pub title: String,
    pub requests: Vec<OpsRequest>,
    component: String,
    /// The data loss that the spec and the queued requests predict.
    loss: Option<Loss>,
}

#[derive(Clone, Copy)]
enum Loss {
    /// Every pod is stopped or replaced at once, and none has a volume.
    Everything,
    Volumes(usize),
}

impl RequestBatch {
    /// Describes the data that the requests destroy. A forecast that ran to its end overrides the estimate from the
    /// spec.
    pub fn loss(&self, forecast: Option<&Forecast>) -> Option<String> {
        let loss = match (self.loss, forecast) {
            (_, Some(forecast)) if !forecast.deleted_volumes.is_empty() && forecast.waits.is_empty() => {
                Loss::Volumes(forecast.deleted_volumes.len())
            }
            (Some(Loss::Volumes(_)), Some(forecast)) if forecast.waits.is_empty() => return None,
            (Some(Loss::Everything), Some(forecast))
                if forecast.waits.iter().any(|wait| wait.reason == Reason::LastCopy) =>
            {
                return None;
            }
            (loss, _) => loss?,
        };
        Some(match loss {
            Loss::Everything => "it has no volumes, so any data ends with its pods".into(),
            Loss::Volumes(number) => format!("this deletes {} of {}", count(number, "volume"), self.component),
        })
    }
}

/// An OpsRequest for the Cluster, with a random name.
pub fn ops_request(namespace: &str, cluster: &str, spec: OpsSpec) -> Result<OpsRequest> {
    let name =
        format!("{cluster:.30}-{}-{}", spec.r#type.to_string().to_lowercase(), crate::random::random_hex::<3>()?);
    let mut request = OpsRequest::new(&name, OpsSpec { cluster_name: cluster.into(), ..spec });
    request.metadata.namespace = Some(namespace.into());
    Ok(request)
}

fn spec(r#type: OpsType) -> OpsSpec {
    OpsSpec { r#type, ..Default::default() }
}

impl ChangeRequest {
    /// Builds the OpsRequests for a Cluster in this status. Nothing is created yet.
    pub fn prepare(&self, status: &Status) -> Result<RequestBatch> {
        let component = status.component(self.component.as_deref())?;
        let cluster = &status.summary.name;
        let all = status.components.iter().filter(|other| self.component.is_none() || other.name == component.name);
        let all = Vec::from_iter(all.map(|other| ComponentName { component_name: other.name.clone() }));
        let subject = self.component.as_ref().unwrap_or(cluster);
        let component_name = component.name.clone();
        let (title, specs) = match self.change.clone() {
            Change::Restart => (format!("Restart {subject}"), vec![OpsSpec { restart: all, ..spec(OpsType::Restart) }]),
            Change::Stop => (format!("Stop {subject}"), vec![OpsSpec { stop: all, ..spec(OpsType::Stop) }]),
            Change::Start => (format!("Start {subject}"), vec![OpsSpec { start: all, ..spec(OpsType::Start) }]),
            Change::Scale { replicas, shards, amounts } => scaling(status, component, replicas, shards, &amounts)?,
            Change::Switchover { to } => {
                let switchover = switchover(status, component, to.as_deref())?;
                let title = format!(
                    "Switch over from {} to {}",
                    switchover.instance_name,
                    if to.is_some() { &switchover.candidate_name } else { "a replica" }
                );
                (title, vec![OpsSpec { switchover: vec![switchover], ..spec(OpsType::Switchover) }])
            }
            Change::Upgrade { version } => {
                let title = format!("Take {component_name} from {} to {version}", component.version);
                let components =
                    vec![ComponentUpgrade { component_name, service_version: Some(version), ..Default::default() }];
                (title, vec![OpsSpec { upgrade: Some(Upgrade { components }), ..spec(OpsType::Upgrade) }])
            }
            Change::Configure { values } => {
                let title = format!("Change {} of {component_name}", count(values.len(), "setting"));
                let parameters = values.into_iter().map(|(key, value)| Assignment { key, value }).collect();
                (
                    title,
                    vec![OpsSpec {
                        reconfigures: vec![Reconfigure { component_name, parameters }],
                        ..spec(OpsType::Reconfiguring)
                    }],
                )
            }
            Change::Backup { name, method, retention } => {
                let policy = self
                    .component
                    .as_ref()
                    .map(|component| format!("{}-backup-policy", names::join(cluster, component)));
                let time = jiff::Timestamp::now().strftime("%Y%m%d-%H%M%S");
                let tag = crate::random::random_hex::<2>()?;
                let backup = BackupOps {
                    backup_name: name.unwrap_or(format!("{cluster}-{time}-{tag}")),
                    backup_method: method.unwrap_or_default(),
                    backup_policy_name: policy.unwrap_or_default(),
                    deletion_policy: "Delete".into(),
                    retention_period: retention.unwrap_or_default(),
                    ..Default::default()
                };
                (
                    format!("Back up {subject} as {}", backup.backup_name),
                    vec![OpsSpec { backup: Some(backup), ..spec(OpsType::Backup) }],
                )
            }
        };
        let requests = specs.into_iter().map(|spec| ops_request(&status.summary.namespace, cluster, spec));
        Ok(RequestBatch {
            title,
            requests: requests.collect::<Result<_>>()?,
            component: component.name.clone(),
            loss: self.loss(status, component),
        })
    }

    fn loss(&self, status: &Status, component: &Component) -> Option<Loss> {
        let settings = status.settings(&component.name)?;
        // An auxiliary component, such as Sentinel, loses no data without volumes if the main component has some.
        let main = status.component(None).ok().and_then(|main| status.settings(&main.name));
        let has_volumes = settings.has_volumes() || main.is_some_and(|main| main.has_volumes());
        let ends_every_pod = match &self.change {
            Change::Stop | Change::Scale { replicas: Some(0), .. } => true,
            Change::Restart | Change::Upgrade { .. } | Change::Configure { .. } => settings.replicas == 1,
            Change::Scale { amounts, .. } => {
                settings.replicas == 1 && (amounts.cpu.is_some() || amounts.memory.is_some())
            }
            _ => false,
        };
        if ends_every_pod && !has_volumes {
            return Some(Loss::Everything);
        }
        let Change::Scale { replicas, shards, .. } = self.change else { return None };
        // The queued requests may scale out first, so count the most replicas and shards that they can leave.
        let mut most_replicas = settings.replicas;
        let mut most_shards = component.groups.len();
        let queued = pending(status).flat_map(|spec| &spec.horizontal_scaling);
        for scaling in queued.filter(|scaling| scaling.component_name == component.name) {
            let added = scaling.scale_out.as_ref().map_or(0, |scale_out| scale_out.replica_changes.unwrap_or(1));
            most_replicas = most_replicas.saturating_add(added).max(scaling.replicas.unwrap_or(0));
            most_shards = most_shards.max(scaling.shards.and_then(|shards| shards.try_into().ok()).unwrap_or(0));
        }
        let replicas = Resize { current: usize::try_from(most_replicas).ok()?, desired: replicas };
        let shards = Resize { current: most_shards, desired: shards };
        let pods = pods_that_lose_volumes(&settings.retention(), replicas, shards);
        let volumes = pods * settings.volume_claim_templates.len();
        (volumes > 0).then_some(Loss::Volumes(volumes))
    }
}

/// A number of replicas or of shards, and what the user wants it to be.
#[derive(Clone, Copy)]
struct Resize {
    current: usize,
    desired: Option<i32>,
}

impl Resize {
    fn kept(self) -> usize {
        let desired = self.desired.and_then(|desired| usize::try_from(desired).ok());
        desired.map_or(self.current, |desired| desired.min(self.current))
    }

    fn removed(self) -> usize {
        self.current - self.kept()
    }
}

/// A removed shard is deleted as a whole, so `whenDeleted` applies to its volumes, and not `whenScaled`.
fn pods_that_lose_volumes(policy: &RetentionPolicy, replicas: Resize, shards: Resize) -> usize {
    let unless_retained = |rule, pods| if rule == Some(Retention::Retain) { 0 } else { pods };
    unless_retained(policy.when_scaled, replicas.removed() * shards.current)
        + unless_retained(policy.when_deleted, replicas.kept() * shards.removed())
}

/// The requests whose change is not in the Cluster's spec yet, in their order.
fn pending(status: &Status) -> impl Iterator<Item = &OpsSpec> {
    status
        .queue
        .iter()
        .filter(|request| matches!(request.phase(), OpsPhase::Pending | OpsPhase::Creating))
        .map(|request| &request.spec)
}

/// The title and the requests of a scaling: storage first, then CPU and memory, then replicas and shards.
fn scaling(
    status: &Status,
    component: &Component,
    replicas: Option<i32>,
    shards: Option<i32>,
    amounts: &Amounts,
) -> Result<(String, Vec<OpsSpec>)> {
    let name = &component.name;
    let settings =
        status.settings(name).with_context(|| format!("{name} is not in the Cluster's spec; add it there"))?;
    ensure!(shards.is_none() || component.is_sharding, "{name} has no shards");
    let mut specs = Vec::new();
    let mut goals = Vec::new();
    if let Some(storage) = amounts.storage.clone() {
        let claims = &settings.volume_claim_templates;
        let claim = claims
            .iter()
            .find(|claim| claim.name == "data")
            .or(claims.first())
            .with_context(|| format!("{name} has no volume"))?;
        goals.push(format!("{} of storage", storage.0));
        let volume_claim_templates = vec![VolumeSize { name: claim.name.clone(), storage }];
        let volume_expansion = vec![VolumeExpansion { component_name: name.clone(), volume_claim_templates }];
        specs.push(OpsSpec { volume_expansion, ..spec(OpsType::VolumeExpansion) });
    }
    if amounts.cpu.is_some() || amounts.memory.is_some() {
        for (resource, amount) in [("CPU", &amounts.cpu), ("memory", &amounts.memory)] {
            if let Some(amount) = amount {
                goals.push(format!("{} of {resource}", amount.0));
            }
        }
        // A request replaces all resources, so this one must repeat what the queued requests set.
        let queued =
            pending(status).flat_map(|spec| &spec.vertical_scaling).filter(|scaling| scaling.component_name == *name);
        let queued = queued
            .map(|scaling| scaling.resources.clone())
            .filter(|resources| *resources != Resources::default())
            .last();
        let queued = queued.map(|Resources { claims, limits, requests }| ResourceRequirements {
            claims: Some(claims),
            limits: Some(limits),
            requests: Some(requests),
        });
        let new = amounts.applied_to(queued.or(settings.resources.clone()).unwrap_or_default());
        let resources = Resources {
            claims: new.claims.unwrap_or_default(),
            limits: new.limits.unwrap_or_default(),
            requests: new.requests.unwrap_or_default(),
        };
        let vertical_scaling = vec![VerticalScaling { component_name: name.clone(), resources, instances: Vec::new() }];
        specs.push(OpsSpec { vertical_scaling, ..spec(OpsType::VerticalScaling) });
    }
    for (noun, number, scaling) in [
        ("replica", replicas, HorizontalScaling { replicas, ..Default::default() }),
        ("shard", shards, HorizontalScaling { shards, ..Default::default() }),
    ] {
        let Some(number) = number else { continue };
        let horizontal_scaling = vec![HorizontalScaling { component_name: name.clone(), ..scaling }];
        specs.push(OpsSpec { horizontal_scaling, ..spec(OpsType::HorizontalScaling) });
        if let Ok(number) = usize::try_from(number) {
            goals.push(count(number, noun));
        }
    }
    Ok((format!("Scale {name} to {}", goals.join(", ")), specs))
}

fn switchover(status: &Status, component: &Component, to: Option<&str>) -> Result<Switchover> {
    let (component, group, candidate) = match (to, &component.groups[..]) {
        (Some(name), _) => {
            status.pod(Some(&component.name), name).map(|(component, group, pod)| (component, group, Some(pod)))?
        }
        (None, [only]) => (component, only, None),
        (None, _) => anyhow::bail!(
            "{} has {}; name the new primary with --to",
            component.name,
            count(component.groups.len(), "shard")
        ),
    };
    let leader = group
        .pods
        .iter()
        .find(|pod| pod.is_leader)
        .with_context(|| format!("no pod of {} is the primary", group.name))?;
    ensure!(candidate.is_none_or(|pod| !pod.is_leader), "{} is already the primary", leader.name);
    Ok(Switchover {
        component_name: component.name.clone(),
        instance_name: leader.name.clone(),
        candidate_name: candidate.map(|pod| pod.name.clone()).unwrap_or_default(),
        ..Default::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_removed_shard_loses_its_volumes_unless_they_are_retained_on_deletion() {
        let scaled = RetentionPolicy { when_scaled: Some(Retention::Retain), when_deleted: None };
        let resize = |current, desired| Resize { current, desired };
        assert_eq!(pods_that_lose_volumes(&scaled, resize(2, None), resize(4, Some(3))), 2);
        assert_eq!(pods_that_lose_volumes(&scaled, resize(2, Some(1)), resize(4, None)), 0);
        assert_eq!(pods_that_lose_volumes(&RetentionPolicy::default(), resize(2, Some(1)), resize(4, Some(3))), 5);
    }
}
