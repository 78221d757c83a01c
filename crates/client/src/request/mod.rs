//! A change that a user asks for, in the commands or in the console, and the OpsRequests that make it.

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
use crate::status::{Member, Status};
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
    /// No value takes a setting back.
    Configure {
        values: Vec<(String, Option<String>)>,
    },
    Backup {
        name: Option<String>,
        method: Option<String>,
        retention: Option<String>,
    },
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Wish {
    /// Without one, restart, stop and start concern all, and the others the main one.
    pub member: Option<String>,
    pub change: Change,
}

/// Requests that are made one after the other.
pub struct Errand {
    pub title: String,
    pub requests: Vec<OpsRequest>,
    member: String,
    /// As far as the spec and the queue tell.
    loss: Option<Loss>,
}

#[derive(Clone, Copy)]
enum Loss {
    /// Every pod ends, and none has a volume.
    Everything,
    Volumes(usize),
}

impl Errand {
    /// The data that it destroys. A plan that runs to its end knows best.
    pub fn loss(&self, forecast: Option<&Forecast>) -> Option<String> {
        let loss = match (self.loss, forecast) {
            (_, Some(it)) if !it.deleted_volumes.is_empty() && it.waits.is_empty() => {
                Loss::Volumes(it.deleted_volumes.len())
            }
            (Some(Loss::Volumes(_)), Some(it)) if it.waits.is_empty() => return None,
            (Some(Loss::Everything), Some(it)) if it.waits.iter().any(|wait| wait.reason == Reason::LastCopy) => {
                return None;
            }
            (loss, _) => loss?,
        };
        Some(match loss {
            Loss::Everything => "it has no volumes, so any data ends with its pods".into(),
            Loss::Volumes(number) => format!("this deletes {} of {}", count(number, "volume"), self.member),
        })
    }
}

pub fn request(namespace: &str, cluster: &str, spec: OpsSpec) -> Result<OpsRequest> {
    let name =
        format!("{cluster:.30}-{}-{}", spec.r#type.to_string().to_lowercase(), crate::random::random_hex::<3>()?);
    let mut request = OpsRequest::new(&name, OpsSpec { cluster_name: cluster.into(), ..spec });
    request.metadata.namespace = Some(namespace.into());
    Ok(request)
}

fn spec(r#type: OpsType) -> OpsSpec {
    OpsSpec { r#type, ..Default::default() }
}

impl Wish {
    pub fn errand(&self, status: &Status) -> Result<Errand> {
        let member = status.member(self.member.as_deref())?;
        let cluster = &status.summary.name;
        let all = status.members.iter().filter(|it| self.member.is_none() || it.name == member.name);
        let all = Vec::from_iter(all.map(|it| ComponentName { component_name: it.name.clone() }));
        let whole = self.member.as_ref().unwrap_or(cluster);
        let component_name = member.name.clone();
        let (title, specs) = match self.change.clone() {
            Change::Restart => (format!("Restart {whole}"), vec![OpsSpec { restart: all, ..spec(OpsType::Restart) }]),
            Change::Stop => (format!("Stop {whole}"), vec![OpsSpec { stop: all, ..spec(OpsType::Stop) }]),
            Change::Start => (format!("Start {whole}"), vec![OpsSpec { start: all, ..spec(OpsType::Start) }]),
            Change::Scale { replicas, shards, amounts } => scaling(status, member, replicas, shards, &amounts)?,
            Change::Switchover { to } => {
                let switchover = switchover(status, member, to.as_deref())?;
                let title = format!(
                    "Switch over from {} to {}",
                    switchover.instance_name,
                    if to.is_some() { &switchover.candidate_name } else { "a replica" }
                );
                (title, vec![OpsSpec { switchover: vec![switchover], ..spec(OpsType::Switchover) }])
            }
            Change::Upgrade { version } => {
                let title = format!("Take {component_name} from {} to {version}", member.version);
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
                let policy =
                    self.member.as_ref().map(|member| format!("{}-backup-policy", names::join(cluster, member)));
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
                    format!("Back up {whole} as {}", backup.backup_name),
                    vec![OpsSpec { backup: Some(backup), ..spec(OpsType::Backup) }],
                )
            }
        };
        let requests = specs.into_iter().map(|spec| request(&status.summary.namespace, cluster, spec));
        Ok(Errand {
            title,
            requests: requests.collect::<Result<_>>()?,
            member: member.name.clone(),
            loss: self.loss(status, member),
        })
    }

    fn loss(&self, status: &Status, member: &Member) -> Option<Loss> {
        let settings = status.settings(&member.name)?;
        // A helper, such as a Sentinel, needs no volume if the one that clients talk to has some.
        let main = status.member(None).ok().and_then(|main| status.settings(&main.name));
        let has_volumes = settings.has_volumes() || main.is_some_and(|main| main.has_volumes());
        let ends_every_pod = match &self.change {
            Change::Stop | Change::Scale { replicas: Some(0), .. } => true,
            Change::Restart | Change::Upgrade { .. } | Change::Configure { .. } => settings.replicas == 1,
            Change::Scale { amounts, .. } => {
                settings.replicas == 1 && (amounts.cpu.is_some() || amounts.memory.is_some())
            }
            _ => false,
        };
        let pods = match self.change {
            _ if ends_every_pod && !has_volumes => return Some(Loss::Everything),
            Change::Scale { replicas, shards, .. } => {
                // The most that the requests ahead of it may leave.
                let mut now = settings.replicas;
                let mut groups = member.components.len();
                for queued in
                    pending(status).flat_map(|it| &it.horizontal_scaling).filter(|it| it.component_name == member.name)
                {
                    let added = queued.scale_out.as_ref().map_or(0, |it| it.replica_changes.unwrap_or(1));
                    now = now.saturating_add(added).max(queued.replicas.unwrap_or(0));
                    groups = groups.max(queued.shards.and_then(|it| it.try_into().ok()).unwrap_or(0));
                }
                let now = usize::try_from(now).ok()?;
                pods_that_lose_claims(&settings.retention(), (now, replicas), (groups, shards))
            }
            _ => 0,
        };
        let volumes = pods * settings.volume_claim_templates.len();
        (volumes > 0).then_some(Loss::Volumes(volumes))
    }
}

/// Each pair is the present number and the wanted one. A shard goes as a whole, so `whenDeleted` counts for it.
fn pods_that_lose_claims(
    policy: &RetentionPolicy,
    replicas: (usize, Option<i32>),
    shards: (usize, Option<i32>),
) -> usize {
    let kept = |(now, wanted): (usize, Option<i32>)| {
        wanted.and_then(|it| usize::try_from(it).ok()).map_or(now, |it| it.min(now))
    };
    let unless_retained = |rule, pods| if rule == Some(Retention::Retain) { 0 } else { pods };
    unless_retained(policy.when_scaled, (replicas.0 - kept(replicas)) * shards.0)
        + unless_retained(policy.when_deleted, kept(replicas) * (shards.0 - kept(shards)))
}

/// The requests whose change is not in the Cluster's spec yet, in their order.
fn pending(status: &Status) -> impl Iterator<Item = &OpsSpec> {
    status.queue.iter().filter(|it| matches!(it.phase(), OpsPhase::Pending | OpsPhase::Creating)).map(|it| &it.spec)
}

fn scaling(
    status: &Status,
    member: &Member,
    replicas: Option<i32>,
    shards: Option<i32>,
    amounts: &Amounts,
) -> Result<(String, Vec<OpsSpec>)> {
    let name = &member.name;
    let settings =
        status.settings(name).with_context(|| format!("{name} is not in the Cluster's spec; add it there"))?;
    ensure!(shards.is_none() || member.is_sharding, "{name} has no shards");
    let mut specs = Vec::new();
    let mut goals = Vec::new();
    if let Some(storage) = amounts.storage.clone() {
        let claims = &settings.volume_claim_templates;
        let claim = claims
            .iter()
            .find(|it| it.name == "data")
            .or(claims.first())
            .with_context(|| format!("{name} has no volume"))?;
        goals.push(format!("{} of storage", storage.0));
        let volume_claim_templates = vec![VolumeSize { name: claim.name.clone(), storage }];
        let volume_expansion = vec![VolumeExpansion { component_name: name.clone(), volume_claim_templates }];
        specs.push(OpsSpec { volume_expansion, ..spec(OpsType::VolumeExpansion) });
    }
    if amounts.cpu.is_some() || amounts.memory.is_some() {
        goals.extend(
            [("CPU", &amounts.cpu), ("memory", &amounts.memory)]
                .iter()
                .filter_map(|(name, it)| Some(format!("{} of {name}", it.as_ref()?.0))),
        );
        // A request replaces the resources as a whole, so it must carry what those ahead of it set.
        let queued = pending(status).flat_map(|it| &it.vertical_scaling).filter(|it| it.component_name == *name);
        let queued = queued.map(|it| it.resources.clone()).filter(|it| *it != Resources::default()).last();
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
    let plain = HorizontalScaling { component_name: name.clone(), ..Default::default() };
    let by_replicas = replicas.map(|_| HorizontalScaling { replicas, ..plain.clone() });
    let scalings = by_replicas.into_iter().chain(shards.map(|_| HorizontalScaling { shards, ..plain.clone() }));
    specs.extend(scalings.map(|it| OpsSpec { horizontal_scaling: vec![it], ..spec(OpsType::HorizontalScaling) }));
    goals.extend(
        [("replica", replicas), ("shard", shards)]
            .iter()
            .filter_map(|(noun, it)| Some(count((*it)?.try_into().ok()?, noun))),
    );
    Ok((format!("Scale {name} to {}", goals.join(", ")), specs))
}

fn switchover(status: &Status, member: &Member, to: Option<&str>) -> Result<Switchover> {
    let (member, group, candidate) = match (to, &member.components[..]) {
        (Some(name), _) => {
            status.pod(Some(&member.name), name).map(|(member, group, pod)| (member, group, Some(pod)))?
        }
        (None, [only]) => (member, only, None),
        (None, _) => anyhow::bail!(
            "{} has {}; name the new primary with --to",
            member.name,
            count(member.components.len(), "shard")
        ),
    };
    let leader =
        group.pods.iter().find(|pod| pod.is_leader).with_context(|| format!("no pod of {} leads", group.name))?;
    ensure!(candidate.is_none_or(|pod| !pod.is_leader), "{} leads already", leader.name);
    Ok(Switchover {
        component_name: member.name.clone(),
        instance_name: leader.name.clone(),
        candidate_name: candidate.map(|pod| pod.name.clone()).unwrap_or_default(),
        ..Default::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shard_that_is_removed_loses_its_claims_unless_they_outlive_a_deletion() {
        let scaled = RetentionPolicy { when_scaled: Some(Retention::Retain), when_deleted: None };
        assert_eq!(pods_that_lose_claims(&scaled, (2, None), (4, Some(3))), 2);
        assert_eq!(pods_that_lose_claims(&scaled, (2, Some(1)), (4, None)), 0);
        assert_eq!(pods_that_lose_claims(&RetentionPolicy::default(), (2, Some(1)), (4, Some(3))), 5);
    }
}
