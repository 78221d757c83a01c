//! The backup of one target pod: which pod to read, and what its workers are given.

use ashlar_api::{
    Cluster, InstanceSet, Reason,
    backup::{ActionSet, Backup, BackupPolicy, BackupStatus, BackupTarget, JobStep, SelectedTarget, TargetSelector},
    keys::label,
    ops_definition::PodChoice,
};
use ashlar_kinds::{AnyObject, Key, Kind};
use ashlar_protocol::{
    REPLICA_BACKUP_REVISION,
    backup::{TOO_FAR_BEHIND, env},
    pod::agent_identity,
};
use ashlar_runtime::Context;
use ashlar_shared::{
    index, period,
    pods::{self, literal},
};
use k8s_openapi::{
    api::core::v1::{EnvVar, Pod, Volume, VolumeMount},
    apimachinery::pkg::apis::meta::v1::LabelSelectorRequirement,
};

use crate::{
    catalog::{is_continuous, paths},
    definitions,
    step::{Step, Stop},
    storage::Access,
    worker::{WorkerSpec, escaped, reports, resources, targets},
};

const INFO_DIR: &str = "/dp-manager";

/// One selected pod of one target of a Backup.
pub struct PodBackup<'a> {
    pub backup: &'a Backup,
    pub status: &'a BackupStatus,
    pub set: &'a ActionSet,
    pub target: &'a SelectedTarget,
    pub pod: &'a str,
}

impl<'a> PodBackup<'a> {
    pub fn all(backup: &'a Backup, set: &'a ActionSet) -> Vec<Self> {
        let Some(status) = &backup.status else { return Vec::new() };
        let parts = |target: &'a SelectedTarget| {
            target.selected_target_pods.iter().map(move |pod| Self { backup, status, set, target, pod })
        };
        status.all_targets().flat_map(parts).collect()
    }

    pub fn folder(&self) -> String {
        paths::relative_path(self.status, self.target, self.pod)
    }

    /// The pod to read. If any pod will do, one that has lost its role is replaced, unless hooks must run on the same pod.
    pub fn find_pod(&self, ctx: &Context<'a>) -> Step<&'a Pod> {
        self.find_among(ctx, self.selector(ctx))
    }

    /// The pod for a retry. A replica that lagged is skipped, and the last attempt uses the fallback: the primary.
    pub fn find_pod_after(&self, ctx: &Context<'a>, failures: &[&Pod], is_last: bool) -> Step<&'a Pod> {
        let mut selector = self.selector(ctx);
        let behind = failures.iter().filter(|worker| reports::termination_message(worker).contains(TOO_FAR_BEHIND));
        let behind = Vec::from_iter(
            behind.filter_map(|worker| reports::variable(worker, "DP_TARGET_POD_NAME")).map(String::from),
        );
        let needs_primary =
            (is_last && !failures.is_empty()) || self.find_pod(ctx).is_ok_and(|pod| self.may_lag_unnoticed(ctx, pod));
        match selector.fallback_label_selector.clone() {
            Some(fallback) if needs_primary && selector.strategy != Some(PodChoice::All) => {
                let preferred = selector.labels();
                let labels = fallback.match_labels.unwrap_or_default();
                selector.match_labels.retain(|name, _| name == label::INSTANCE);
                selector.match_labels.extend(labels);
                selector.match_expressions = fallback.match_expressions.unwrap_or_default();
                selector.fallback_label_selector = Some(preferred);
            }
            Some(_) if !behind.is_empty() => selector.match_expressions.push(LabelSelectorRequirement {
                key: label::POD.into(),
                operator: "NotIn".into(),
                values: Some(behind),
            }),
            _ => {}
        }
        self.find_among(ctx, selector)
    }

    /// Whether the pod's agent is too old to check that a replica is current. The agents under Ashlar's failover
    /// have always done so, or refused.
    fn may_lag_unnoticed(&self, ctx: &Context, pod: &Pod) -> bool {
        let set = ctx.get::<InstanceSet>(pod.namespace(), pod.label(label::SET));
        let has_failover = set.and_then(|set| set.spec.agent.as_ref()).is_some_and(|agent| agent.failover.is_some());
        let revision = ctx.agent(pod.uid()).and_then(|agent| agent.report.as_ref()).map(|report| report.revision);
        definitions::is_built_in(self.set)
            && !has_failover
            && revision.is_none_or(|revision| revision < REPLICA_BACKUP_REVISION)
    }

    /// Gives a built-in engine's worker its cores, and room for the checksums of the parent.
    pub fn equip_for_transfer(&self, ctx: &Context, worker: &mut WorkerSpec, access: &Access) {
        if definitions::is_built_in(self.set) {
            let cluster = ctx.get::<Cluster>(self.backup.namespace(), self.backup.label(label::INSTANCE));
            let cores = cluster.and_then(|cluster| cluster.spec.backup.as_ref()?.cores);
            worker.container().resources.get_or_insert(resources::for_transfer(cores.unwrap_or(1)));
            worker.attach_scratch();
            worker.wait_for_store(access);
        }
    }

    /// A target pod that is terminating while its agent still runs.
    pub fn stopping_pod(&self, ctx: &Context<'a>) -> Option<&'a Pod> {
        let labels = self.selector(ctx).match_labels;
        let scope = index::cluster(self.backup.namespace(), labels.get(label::INSTANCE)?);
        let fits = |pod: &&Pod| labels.iter().all(|(name, value)| pod.label(name) == value);
        ctx.list::<Pod>(&scope)
            .into_iter()
            .filter(fits)
            .find(|pod| pod.is_terminating() && pods::running_agent(pod).is_some())
    }

    fn selector(&self, ctx: &Context<'a>) -> TargetSelector {
        self.current_target(ctx).unwrap_or(&self.target.target).pod_selector.clone().unwrap_or_default()
    }

    fn find_among(&self, ctx: &Context<'a>, selector: TargetSelector) -> Step<&'a Pod> {
        let key = Key::new(Kind::Cluster, self.backup.namespace(), self.backup.label(label::INSTANCE));
        if ctx.get_any(&key).is_none_or(|cluster| cluster.uid() != self.backup.label(label::BACKUP_CLUSTER_UID)) {
            return Err(Stop::Fail(key.wait(Reason::Overtaken, "it has been deleted")));
        }
        let has_hooks =
            self.set.spec.backup.iter().any(|steps| !steps.pre_backup.is_empty() || !steps.post_backup.is_empty());
        if selector.strategy == Some(PodChoice::All) || selector.use_parent_selected_pods || has_hooks {
            return Ok(ctx.require(self.backup.namespace(), self.pod)?);
        }
        Ok(targets::select(ctx, &self.backup.key(), &selector)?[0])
    }

    /// The target as the policy has it now. An archive outlives changes of its policy, which names no role while the
    /// component has one replica.
    fn current_target(&self, ctx: &Context<'a>) -> Option<&'a BackupTarget> {
        let policy = ctx.get::<BackupPolicy>(self.backup.namespace(), &self.backup.spec.backup_policy_name);
        let policy = policy.filter(|_| is_continuous(self.backup))?;
        let method = definitions::find_method(policy, &self.backup.spec.backup_method).ok()?;
        targets::of_method(policy, method).iter().find(|target| target.name == self.target.target.name)
    }

    pub fn worker_spec(
        &self,
        ctx: &Context<'a>,
        pod: &'a Pod,
        step: &JobStep,
        extra_env: Vec<EnvVar>,
    ) -> WorkerSpec<'a> {
        let backup = self.backup;
        let status = self.status;
        let target = &self.target.target;
        let encryption = status.encryption_config.as_ref().map(|encryption| (backup.namespace(), encryption));
        let mut worker = WorkerSpec {
            program: step.program.clone(),
            database_pod: pod.spec.as_ref(),
            encryption,
            ..Default::default()
        };
        if definitions::is_built_in(self.set) {
            let address = pod.status.as_ref().and_then(|status| status.pod_ip.as_ref()?.parse().ok());
            let agent =
                address.zip(pods::agent_port(pod)).map(|(address, port)| std::net::SocketAddr::new(address, port));
            worker.set(agent.map(|agent| literal(env::SOURCE, agent.to_string())));
            worker.identity = Some(agent_identity(pod.namespace(), pod.label(label::SET)));
        } else {
            targets::connect(
                ctx,
                &mut worker,
                pod,
                target.connection_credential.as_ref(),
                target.container_port.as_ref(),
            );
            let volume =
                Volume { name: "ashlar-info".into(), empty_dir: Some(Default::default()), ..Default::default() };
            let mount = VolumeMount { name: volume.name.clone(), mount_path: INFO_DIR.into(), ..Default::default() };
            worker.attach(volume, [mount]);
        }
        worker.set(paths::env(backup, status, &self.folder()));
        let retention = period::parse(&backup.spec.retention_period).ok().flatten();
        let variables = [
            (env::INFO_FILE, &*format!("{INFO_DIR}/backup.info")),
            ("DP_TARGET_POD_NAME", pod.name()),
            ("DP_TARGET_POD_ROLE", pod.label(label::ROLE)),
            ("DP_TTL", &backup.spec.retention_period),
            ("DP_TTL_SECONDS", &retention.map(|retention| retention.as_secs().to_string()).unwrap_or_default()),
            (env::PARENT, &status.parent_backup_name),
            ("DP_BASE_BACKUP_NAME", &status.base_backup_name),
            ("KB_CLUSTER_UID", backup.label(label::BACKUP_CLUSTER_UID)),
            ("KB_CLUSTER_NAME", backup.label(label::INSTANCE)),
            ("KB_COMP_NAME", pod.label(label::COMPONENT)),
            ("KB_NAMESPACE", backup.namespace()),
        ];
        worker.set(
            variables.into_iter().filter(|(_, value)| !value.is_empty()).map(|(name, value)| literal(name, value)),
        );
        worker.set(extra_env.into_iter().chain(self.set.spec.env.clone()));
        worker.set(backup.spec.parameters.iter().map(|parameter| escaped(&parameter.name, &parameter.value)));
        worker.container().env_from.get_or_insert_default().extend(self.set.spec.env_from.clone());
        worker.spec.service_account_name = Some(target.service_account_name.clone());
        if let Some(method) = &status.backup_method {
            worker.set(method.env.clone());
            worker.container().resources =
                method.basics.runtime_settings.as_ref().and_then(|settings| settings.resources.clone());
            if step.run_on_target_pod_node {
                targets::share_volumes(
                    &mut worker,
                    pod,
                    method.basics.target_volumes.as_ref().map_or(&[], |volumes| &volumes.volume_mounts),
                );
            }
        }
        worker
    }
}
