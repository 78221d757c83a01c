//! Builds a worker's pod. It has none of the Cluster's labels, so no Service or disruption budget counts it as a replica.

use ashlar_api::{
    Reason,
    backup::{Encryption, Program},
};
use ashlar_kinds::{AnyObject, Labels};
use ashlar_protocol::{
    backup::{
        FILES_DIR, SCRATCH_DIR, SETTINGS_FILE,
        env::{BASE_PATH, FOLDER, FULL_PATH, OUTAGE_SECONDS},
    },
    gateway::is_within,
    pod::{AGENT_PATH, BIN_DIR, IMAGE_AGENT_PATH, TLS_DIR, env},
};
use ashlar_runtime::Context;
use ashlar_shared::{
    accounts,
    pods::{self, field, literal},
};
use k8s_openapi::api::core::v1::{
    Capabilities, Container, EnvVar, EnvVarSource, PersistentVolumeClaimVolumeSource, PodSecurityContext, PodSpec,
    SeccompProfile, SecretKeySelector, SecretVolumeSource, SecurityContext, Volume, VolumeMount,
};

use super::{PreparedWorker, resources};
use crate::{
    step::{Step, Stop},
    storage::{Access, gateway},
};

/// The user ID of the built-in engines, which read what a worker has written to a volume.
const USER: i64 = 999;
const PASSPHRASE: &str = "passphrase";
/// How long a transfer waits for a store that fails, unless the BackupRepo sets its own number of retries.
const OUTAGE_TIMEOUT_SECONDS: u32 = 480;
const LOCAL_PATH: &str = "DATASAFED_LOCAL_BACKEND_PATH";
const VOLUME_DIR: &str = "/backupdata";
/// A path that some add-ons' scripts have hard-coded.
const UPSTREAM_BIN_DIR: &str = "/bin/datasafed";

#[derive(Debug, thiserror::Error)]
#[error("the image {0} names a variable that has no value")]
struct UnresolvedImage(String);
/// What differs between workers.
#[derive(Default)]
pub struct WorkerSpec<'a> {
    pub program: Program,
    /// The first container is the worker's, and has its variables, mounts and resources.
    pub spec: PodSpec,
    /// The spec of a database pod, from which the worker takes its image, tolerations and security context.
    pub database_pod: Option<&'a PodSpec>,
    /// The namespace of the passphrase's Secret, and the encryption settings.
    pub encryption: Option<(&'a str, &'a Encryption)>,
    pub files: Labels,
    pub identity: Option<String>,
    pub is_continuous: bool,
    /// Folders of another namespace that the worker may read.
    pub shared_folders: Vec<String>,
}

/// A worker that runs one of the agent's own tasks.
pub fn agent_task<'a>(task: &str, variables: impl IntoIterator<Item = EnvVar>) -> WorkerSpec<'a> {
    let command = [IMAGE_AGENT_PATH, "worker", task].map(String::from).into();
    let mut worker_spec =
        WorkerSpec { program: Program { command, image: "$(ASHLAR_IMAGE)".into() }, ..Default::default() };
    worker_spec.set(variables);
    worker_spec
}

/// A variable whose value arrives unchanged: `$` is doubled, because the kubelet expands variables.
pub fn escaped(name: &str, value: &str) -> EnvVar {
    literal(name, value.replace('$', "$$"))
}

fn mount(name: &str, path: &str) -> VolumeMount {
    VolumeMount { name: name.into(), mount_path: path.into(), ..Default::default() }
}

fn unprivileged() -> SecurityContext {
    SecurityContext {
        allow_privilege_escalation: Some(false),
        capabilities: Some(Capabilities { add: None, drop: Some(vec!["ALL".into()]) }),
        read_only_root_filesystem: Some(true),
        run_as_non_root: Some(true),
        run_as_user: Some(USER),
        run_as_group: Some(USER),
        seccomp_profile: Some(SeccompProfile { type_: "RuntimeDefault".into(), localhost_profile: None }),
        ..Default::default()
    }
}

impl WorkerSpec<'_> {
    pub fn container(&mut self) -> &mut Container {
        self.spec.containers.resize_with(1, Container::default);
        &mut self.spec.containers[0]
    }

    /// Sets environment variables. A later one replaces an earlier one of the same name.
    pub fn set(&mut self, variables: impl IntoIterator<Item = EnvVar>) {
        pods::merge_env(self.container(), variables);
    }

    /// Adds a volume and its mounts, replacing any with the same name or path.
    pub fn attach(&mut self, volume: Volume, mounts: impl IntoIterator<Item = VolumeMount>) {
        let existing = self.container().volume_mounts.get_or_insert_default();
        for mount in mounts {
            existing.retain(|other| other.mount_path != mount.mount_path);
            existing.push(mount);
        }
        let volumes = self.spec.volumes.get_or_insert_default();
        volumes.retain(|other| other.name != volume.name);
        volumes.push(volume);
    }

    pub fn attach_claim(&mut self, name: &str, claim: &str, mounts: impl IntoIterator<Item = VolumeMount>) {
        let source = PersistentVolumeClaimVolumeSource { claim_name: claim.into(), read_only: None };
        self.attach(Volume { name: name.into(), persistent_volume_claim: Some(source), ..Default::default() }, mounts);
    }

    pub fn attach_scratch(&mut self) {
        let volume =
            Volume { name: "ashlar-scratch".into(), empty_dir: Some(Default::default()), ..Default::default() };
        self.attach(volume, [mount("ashlar-scratch", SCRATCH_DIR)]);
    }

    /// Lets a long transfer outlast an outage of the store, so that it need not start again.
    pub fn wait_for_store(&mut self, access: &Access) {
        if !access.files.get(SETTINGS_FILE).is_some_and(|settings| settings.contains("low_level_retries")) {
            self.set([literal(OUTAGE_SECONDS, OUTAGE_TIMEOUT_SECONDS.to_string())]);
        }
    }

    /// Completes the pod spec. `name` is the name of both the pod and its Secret.
    pub fn build(mut self, ctx: &mut Context, access: &Access, namespace: &str, name: &str) -> Step<PreparedWorker> {
        pods::agent_image(ctx, access.repo)?;
        self.mount_repository(ctx, access, namespace, name)?;
        let account = access.account.clone().filter(|_| access.is_direct(ctx, namespace));
        self.spec.service_account_name =
            self.spec.service_account_name.take().filter(|name| !name.is_empty()).or(account);
        let paths = access.claim.is_none().then(|| (self.paths(), access.tenants.clone()));
        Ok(PreparedWorker { paths, ..self.complete(ctx, access.repo, name)? })
    }

    /// Like [`Self::build`], for a step of a backup that is in no BackupRepo. An empty folder stands in for one.
    pub fn build_for_snapshot(mut self, ctx: &Context, backup: &dyn AnyObject, name: &str) -> Step<PreparedWorker> {
        self.attach_scratch();
        self.set([literal(LOCAL_PATH, SCRATCH_DIR)]);
        self.spec.service_account_name.take_if(|name| name.is_empty());
        self.complete(ctx, backup, name)
    }

    fn complete(mut self, ctx: &Context, blamed: &dyn AnyObject, name: &str) -> Step<PreparedWorker> {
        let agent_image = pods::agent_image(ctx, blamed)?;
        self.mount_files(name);
        self.set([field(env::POD_NAME, "metadata.name"), field(env::POD_UID, "metadata.uid")]);
        self.set([field(env::NAMESPACE, "metadata.namespace"), field(env::POD_IP, "status.podIP")]);
        // Every worker reports when it makes no progress.
        self.identity.get_or_insert(super::DEFAULT_IDENTITY.into());
        let identity = self.identity.iter().map(|identity| literal(env::IDENTITY, identity));
        self.set(Vec::from_iter(identity));
        // The agent's ports may have been copied with a database pod's environment.
        let is_port = |variable: &EnvVar| [env::AGENT_PORT, env::HEALTH_PORT].contains(&variable.name.as_str());
        if let Some(variables) = &mut self.container().env {
            variables.retain(|variable| !is_port(variable));
        }

        let image = self
            .image(&agent_image)
            .map_err(|error| Stop::Fail(blamed.key().wait(Reason::InvalidSpec, error.to_string())))?;
        let mut command = std::mem::take(&mut self.program.command);
        if command.first().is_some_and(|program| program == IMAGE_AGENT_PATH) {
            self.container().resources.get_or_insert_with(resources::for_agent);
            self.container().security_context = Some(unprivileged());
            self.spec.security_context = Some(PodSecurityContext { fs_group: Some(USER), ..Default::default() });
        } else {
            let defaults = resources::for_tools(self.database_pod);
            self.container().resources.get_or_insert(defaults);
            self.install_agent(agent_image);
            if command.first().is_none_or(|program| program != AGENT_PATH) {
                let flag = self.is_continuous.then_some("--continuous");
                let wrapper = [AGENT_PATH, "worker", "script"].into_iter().chain(flag).chain(["--"]);
                command.splice(..0, wrapper.map(String::from));
            }
        }
        let container = self.container();
        container.name = "worker".into();
        container.image = Some(image);
        container.command = Some(command);

        let Self { mut spec, database_pod, files, identity, .. } = self;
        spec.restart_policy.get_or_insert("Never".into());
        spec.enable_service_links = Some(false);
        spec.automount_service_account_token = Some(spec.service_account_name.is_some());
        spec.tolerations = spec.tolerations.or(database_pod.and_then(|database_pod| database_pod.tolerations.clone()));
        spec.image_pull_secrets = database_pod.and_then(|database_pod| database_pod.image_pull_secrets.clone());
        Ok(PreparedWorker { spec, files, identity, labels: Labels::new(), paths: None })
    }

    /// The paths that the worker's namespace must own. A variable without a literal value counts as the root.
    fn paths(&self) -> Vec<String> {
        let variables = self.spec.containers.iter().flat_map(|container| container.env.iter().flatten());
        let paths = variables.filter(|variable| [BASE_PATH, FOLDER, FULL_PATH].contains(&variable.name.as_str()));
        let is_shared =
            |path: &str| !path.contains('$') && self.shared_folders.iter().any(|folder| is_within(path, folder));
        paths.map(|variable| variable.value.clone().unwrap_or_default()).filter(|path| !is_shared(path)).collect()
    }

    fn mount_repository(&mut self, ctx: &mut Context, access: &Access, namespace: &str, name: &str) -> Step {
        if access.is_direct(ctx, namespace) {
            self.files.extend(access.files.clone());
        } else {
            self.files.extend(gateway::files(ctx, access, namespace, &self.shared_folders)?);
        }
        if let Some(claim) = access.claim_in(ctx, namespace)? {
            self.attach_claim("ashlar-repository", &claim, [mount("ashlar-repository", VOLUME_DIR)]);
            self.set([literal(LOCAL_PATH, VOLUME_DIR)]);
        }
        if let Some((secret_namespace, Encryption { pass_phrase_secret_key_ref: source, .. })) = self.encryption {
            let secret = ctx.require(secret_namespace, &source.name)?;
            // A trailing line break in the Secret must not change the passphrase.
            let passphrase = accounts::require_text(secret, &source.key)?.trim_end_matches(['\r', '\n']);
            if passphrase.is_empty() {
                return Err(accounts::missing_key(secret, &source.key).into());
            }
            self.files.insert(PASSPHRASE.into(), passphrase.into());
            let secret_key_ref = Some(SecretKeySelector { key: PASSPHRASE.into(), name: name.into(), optional: None });
            let value_from = Some(EnvVarSource { secret_key_ref, ..Default::default() });
            self.set([EnvVar { name: "DATASAFED_ENCRYPTION_PASS_PHRASE".into(), value: None, value_from }]);
        }
        Ok(())
    }

    fn mount_files(&mut self, name: &str) {
        let secret = Some(SecretVolumeSource {
            secret_name: Some(name.into()),
            default_mode: Some(0o444),
            ..Default::default()
        });
        let volume = Volume { name: "ashlar-files".into(), secret, ..Default::default() };
        self.attach(volume, [FILES_DIR, TLS_DIR].map(|path| mount("ashlar-files", path)));
    }

    /// Copies the agent into the worker. The worker runs as root, which add-ons' scripts expect, unless the database's
    /// pods must not.
    fn install_agent(&mut self, agent_image: String) {
        let volume = Volume { name: "ashlar-bin".into(), empty_dir: Some(Default::default()), ..Default::default() };
        self.attach(volume, [BIN_DIR, UPSTREAM_BIN_DIR].map(|path| mount("ashlar-bin", path)));
        self.set([literal("DP_DATASAFED_BIN_PATH", BIN_DIR)]);
        let own = self.database_pod.and_then(|database_pod| database_pod.containers.first()?.security_context.clone());
        let shared = self.database_pod.and_then(|database_pod| database_pod.security_context.clone());
        let run_as_non_root = own
            .as_ref()
            .and_then(|context| context.run_as_non_root)
            .or(shared.as_ref().and_then(|context| context.run_as_non_root));
        if run_as_non_root == Some(true) {
            self.container().security_context =
                own.map(|own| SecurityContext { read_only_root_filesystem: None, ..own });
            self.spec.security_context = shared;
        } else {
            self.container().security_context = Some(SecurityContext { run_as_user: Some(0), ..Default::default() });
        }
        let install = Container {
            name: "ashlar-install".into(),
            image: Some(agent_image),
            command: Some(vec![IMAGE_AGENT_PATH.into(), "install".into()]),
            resources: self.container().resources.clone(),
            volume_mounts: Some(vec![mount("ashlar-bin", BIN_DIR)]),
            security_context: Some(unprivileged()),
            ..Default::default()
        };
        self.spec.init_containers = Some(vec![install]);
    }

    fn image(&mut self, agent_image: &str) -> Result<String, UnresolvedImage> {
        let engine = self.database_pod.and_then(|database_pod| database_pod.containers.first()?.image.clone());
        let own = [("ASHLAR_IMAGE", Some(agent_image.to_owned())), ("ENGINE_IMAGE", engine)];
        let image = self.program.image.clone();
        let variables = self.container().env.iter().flatten();
        // Ashlar's variables come first, so that no variable of a policy or a Restore overrides them.
        let known = own.into_iter().chain(variables.map(|variable| (variable.name.as_str(), variable.value.clone())));
        let fill = |image: String, (name, value): (&str, Option<String>)| match value {
            Some(value) => image.replace(&format!("$({name})"), &value),
            None => image,
        };
        let image = known.fold(image, fill);
        if image.contains("$(") { Err(UnresolvedImage(image)) } else { Ok(image) }
    }
}
