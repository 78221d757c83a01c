//! One pod's part of a backup: where its files are, and what its workers are given.

use ashlar_api::{
    Reason,
    backup::{ActionSet, Backup, BackupPolicy, BackupStatus, BackupTarget, JobStep, SelectedTarget, TargetSelector},
    keys::label,
    ops_definition::PodChoice,
};
use ashlar_kinds::{AnyObject, Key, Kind};
use ashlar_protocol::{
    backup::{TOO_FAR_BEHIND, env},
    pod::agent_identity,
};
use ashlar_runtime::Context;
use ashlar_shared::{
    index,
    pods::{self, literal},
};
use k8s_openapi::{
    api::core::v1::{EnvVar, Pod, Volume, VolumeMount},
    apimachinery::pkg::apis::meta::v1::LabelSelectorRequirement,
};

use super::{
    Step, Stop, definitions, is_log, origin, period, reports, targets,
    worker::{Blueprint, escaped},
};

const INFO_DIR: &str = "/dp-manager";
/// Where in a backup's folder the files of one pod are.
pub fn relative_path(status: &BackupStatus, target: &SelectedTarget, pod: &str) -> String {
    let has_all = target.target.pod_selector.as_ref().is_some_and(|it| it.strategy == Some(PodChoice::All));
    let parts = [(!status.targets.is_empty()).then_some(target.target.name.as_str()), has_all.then_some(pod)];
    Vec::from_iter(parts.into_iter().flatten().filter(|part| !part.is_empty())).join("/")
}

pub fn paths(backup: &Backup, status: &BackupStatus, relative: &str) -> Vec<EnvVar> {
    vec![
        literal("DP_BACKUP_NAME", backup.name()),
        literal(env::BASE_PATH, format!("{}/{relative}", status.path).trim_end_matches('/')),
        literal("DP_BACKUP_ROOT_PATH", status.path.rsplit_once('/').map_or("", |(root, _)| root)),
        literal("DP_TARGET_RELATIVE_PATH", relative),
        literal(env::FOLDER, &status.path),
        literal(env::UID, origin(backup)),
    ]
}

pub struct Part<'a> {
    pub backup: &'a Backup,
    pub status: &'a BackupStatus,
    pub set: &'a ActionSet,
    pub target: &'a SelectedTarget,
    pub pod: &'a str,
}

impl<'a> Part<'a> {
    pub fn all(backup: &'a Backup, set: &'a ActionSet) -> Vec<Self> {
        let Some(status) = &backup.status else { return Vec::new() };
        let parts = |target: &'a SelectedTarget| {
            target.selected_target_pods.iter().map(move |pod| Self { backup, status, set, target, pod })
        };
        status.all_targets().flat_map(parts).collect()
    }

    pub fn folder(&self) -> String {
        relative_path(self.status, self.target, self.pod)
    }

    /// Where any pod will do, one that has lost its role is given up, unless hooks have to meet the same one.
    pub fn find_pod(&self, ctx: &Context<'a>) -> Step<&'a Pod> {
        self.find_among(ctx, self.selector(ctx))
    }

    /// A replica that was behind is passed over, and the last attempt goes to the fallback, which is the primary.
    pub fn find_pod_after(&self, ctx: &Context<'a>, failures: &[&Pod], is_last: bool) -> Step<&'a Pod> {
        let mut selector = self.selector(ctx);
        let behind = failures.iter().filter(|worker| reports::last_words(worker).contains(TOO_FAR_BEHIND));
        let behind =
            Vec::from_iter(behind.filter_map(|it| reports::variable(it, "DP_TARGET_POD_NAME")).map(String::from));
        match selector.fallback_label_selector.clone() {
            Some(fallback) if is_last && !failures.is_empty() && selector.strategy != Some(PodChoice::All) => {
                let usual = selector.labels();
                let labels = fallback.match_labels.unwrap_or_default();
                selector.match_labels.retain(|name, _| name == label::INSTANCE);
                selector.match_labels.extend(labels);
                selector.match_expressions = fallback.match_expressions.unwrap_or_default();
                selector.fallback_label_selector = Some(usual);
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

    pub fn stopping_pod(&self, ctx: &Context<'a>) -> Option<&'a Pod> {
        let labels = self.selector(ctx).match_labels;
        let scope = index::cluster(self.backup.namespace(), labels.get(label::INSTANCE)?);
        let fits = |pod: &&Pod| labels.iter().all(|(name, value)| pod.label(name) == value);
        ctx.list::<Pod>(&scope)
            .into_iter()
            .filter(fits)
            .find(|it| it.is_terminating() && pods::running_agent(it).is_some())
    }

    fn selector(&self, ctx: &Context<'a>) -> TargetSelector {
        self.present_target(ctx).unwrap_or(&self.target.target).pod_selector.clone().unwrap_or_default()
    }

    fn find_among(&self, ctx: &Context<'a>, selector: TargetSelector) -> Step<&'a Pod> {
        let key = Key::new(Kind::Cluster, self.backup.namespace(), self.backup.label(label::INSTANCE));
        if ctx.get_any(&key).is_none_or(|cluster| cluster.uid() != self.backup.label(label::BACKUP_CLUSTER_UID)) {
            return Err(Stop::Fail(key.wait(Reason::Overtaken, "it has been deleted")));
        }
        let has_hooks = self.set.spec.backup.iter().any(|it| !it.pre_backup.is_empty() || !it.post_backup.is_empty());
        if selector.strategy == Some(PodChoice::All) || selector.use_parent_selected_pods || has_hooks {
            return Ok(ctx.require(self.backup.namespace(), self.pod)?);
        }
        Ok(targets::select(ctx, &self.backup.key(), &selector)?[0])
    }

    /// A log outlasts a change of its policy, which names no role while there is one replica.
    fn present_target(&self, ctx: &Context<'a>) -> Option<&'a BackupTarget> {
        let policy = ctx.get::<BackupPolicy>(self.backup.namespace(), &self.backup.spec.backup_policy_name);
        let policy = policy.filter(|_| is_log(self.backup))?;
        let method = definitions::method(policy, &self.backup.spec.backup_method).ok()?;
        targets::of_method(policy, method).iter().find(|it| it.name == self.target.target.name)
    }

    pub fn blueprint(&self, ctx: &Context<'a>, pod: &'a Pod, step: &JobStep, further: Vec<EnvVar>) -> Blueprint<'a> {
        let backup = self.backup;
        let status = self.status;
        let target = &self.target.target;
        let encryption = status.encryption_config.as_ref().map(|it| (backup.namespace(), it));
        let mut worker =
            Blueprint { program: step.program.clone(), model: pod.spec.as_ref(), encryption, ..Default::default() };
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
        worker.set(paths(backup, status, &self.folder()));
        let life = period::parse(&backup.spec.retention_period).ok().flatten();
        let facts = [
            (env::INFO_FILE, &*format!("{INFO_DIR}/backup.info")),
            ("DP_TARGET_POD_NAME", pod.name()),
            ("DP_TARGET_POD_ROLE", pod.label(label::ROLE)),
            ("DP_TTL", &backup.spec.retention_period),
            ("DP_TTL_SECONDS", &life.map(|life| life.as_secs().to_string()).unwrap_or_default()),
            ("DP_PARENT_BACKUP_NAME", &status.parent_backup_name),
            ("DP_BASE_BACKUP_NAME", &status.base_backup_name),
            ("KB_CLUSTER_UID", backup.label(label::BACKUP_CLUSTER_UID)),
            ("KB_CLUSTER_NAME", backup.label(label::INSTANCE)),
            ("KB_COMP_NAME", pod.label(label::COMPONENT)),
            ("KB_NAMESPACE", backup.namespace()),
        ];
        worker.set(facts.into_iter().filter(|(_, value)| !value.is_empty()).map(|(name, value)| literal(name, value)));
        worker.set(further.into_iter().chain(self.set.spec.env.clone()));
        worker.set(backup.spec.parameters.iter().map(|it| escaped(&it.name, &it.value)));
        worker.container().env_from.get_or_insert_default().extend(self.set.spec.env_from.clone());
        worker.spec.service_account_name = Some(target.service_account_name.clone());
        if let Some(method) = &status.backup_method {
            worker.set(method.env.clone());
            worker.container().resources = method.basics.runtime_settings.as_ref().and_then(|it| it.resources.clone());
            if step.run_on_target_pod_node {
                targets::share_volumes(
                    &mut worker,
                    pod,
                    method.basics.target_volumes.as_ref().map_or(&[], |it| &it.volume_mounts),
                );
            }
        }
        worker
    }
}
