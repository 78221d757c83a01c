//! The agents in a set's pods: their certificate, their place in the pod, and their configuration.

use std::{net::SocketAddr, sync::Arc};

use ashlar_api::{
    AgentRevision, ComponentDefinition, Membership, Reason, Wait,
    keys::{annotation, label},
    names,
};
use ashlar_kinds::{AnyObject, Labels, json_of, labels};
use ashlar_protocol::{
    Configuration, REVISION, Report,
    pod::{self, LoadTask, env},
};
use ashlar_runtime::{CERTIFICATE_YEARS, Certificate, Context, Link};
use ashlar_shared::{
    accounts,
    action::{self, Request},
    authority::certificate_secret,
    kbagent,
    pods::{self, field},
    validate::Invalid,
};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{
    Capabilities, ConfigMap, Container, ContainerPort, Pod, PodSpec, Secret, SecretVolumeSource, SecurityContext,
    Volume, VolumeMount,
};

use super::{Replica, Set, access, own_labels, pooler};

const BIN_VOLUME: &str = "ashlar-bin";
const TLS_VOLUME: &str = "ashlar-tls";
/// The user of the operator's image, for pods that name none.
const INSTALL_USER: i64 = 65532;

fn identity(set: &Set) -> String {
    pod::agent_identity(set.object.namespace(), set.object.name())
}

fn template_agent<'a>(set: &Set<'a>) -> Option<&'a Container> {
    pods::agent_container(set.object.spec.template.spec.as_ref()?)
}

pub fn certificate(ctx: &mut Context, set: &Set) {
    if template_agent(set).is_none() {
        return;
    }
    let authority = &ctx.settings().authority;
    let name = names::agent_secret(set.object.name());
    let held = ctx.get::<Secret>(set.object.namespace(), &name).and_then(|secret| {
        let renew_at: Timestamp = secret.annotation(annotation::RENEW_AT)?.parse().ok()?;
        let text = |key| accounts::text(secret, key).map(String::from);
        let is_good = text("ca.crt")? == authority.certificate() && !ctx.has_elapsed(renew_at, 0);
        is_good.then_some((Certificate { certificate: text("tls.crt")?, key: text("tls.key")? }, renew_at))
    });
    let half_life = SignedDuration::from_hours(i64::from(CERTIFICATE_YEARS) * 365 * 12);
    let issue = || {
        let certificate = authority.issue(&identity(set), ctx.random("agent key"), ctx.now());
        certificate.map(|certificate| (certificate, ctx.now() + half_life))
    };
    match held.map_or_else(issue, Ok) {
        Ok((certificate, renew_at)) => {
            let mut metadata = set.object.child(&name, own_labels(set.object));
            metadata.annotations = Some(labels([(annotation::RENEW_AT, &renew_at.to_string())]));
            ctx.apply(certificate_secret(authority, metadata, &certificate));
        }
        Err(error) => ctx.wait(set.object.key().invalid(format!("its agents can have no certificate: {error}"))),
    }
}

pub fn link(ctx: &mut Context, set: &Set) {
    let configuration = template_agent(set).map(|container| configuration(ctx, set, container));
    let configuration = configuration.and_then(|result| ctx.attempt(result)).map(Arc::new);
    ctx.plan.links.extend(set.pods.iter().filter_map(|pod| {
        Some(Link {
            pod_uid: pod.uid().into(),
            address: SocketAddr::new(pod.status.as_ref()?.pod_ip.as_ref()?.parse().ok()?, pods::action_port(pod)?),
            identity: identity(set),
            is_kbagent: pods::agent_port(pod).is_none(),
            container_id: pods::running_agent(pod)?.container_id.clone().unwrap_or_default(),
            configuration: configuration.clone(),
        })
    }));
    for pod in &set.pods {
        let missing = ctx.agent(pod.uid()).and_then(|agent| agent.missing_capability);
        if missing.is_some() || report(ctx, pod).is_some_and(|report| report.rejects_configuration) {
            let detail =
                missing.map(|capability| format!(": it lacks the capability `{capability}`")).unwrap_or_default();
            let message = format!("its agent is too old to understand the operator's configuration{detail}");
            let remedy = format!("Restart it: `kubectl delete pod -n {} {}`.", pod.namespace(), pod.name());
            ctx.wait(pod.key().wait(Reason::Unsupported, message).with_remedy(remedy));
        }
    }
}

fn report<'a>(ctx: &Context<'a>, pod: &Pod) -> Option<&'a Report> {
    ctx.agent(pod.uid())?.report.as_ref()
}

/// An upgrade of the operator restarts no pod, so a pod lacks what newer agents protect against until it is next made.
pub fn lacking_protections(ctx: &Context, set: &Set) -> Vec<String> {
    let own = set.pods.iter().filter(|pod| pods::agent_port(pod).is_some());
    let revisions = own.filter_map(|pod| Some((pod.name(), report(ctx, pod)?.revision)));
    let old: Vec<_> = revisions.filter(|(_, revision)| *revision < REVISION).collect();
    let name = set.object.annotation(label::APP_COMPONENT).filter(|_| !old.is_empty());
    let definition = name.and_then(|name| ctx.get::<ComponentDefinition>("", name));
    let notice = |newer: &AgentRevision| {
        let pods: Vec<&str> =
            old.iter().filter(|(_, revision)| *revision < newer.revision).map(|(pod, _)| *pod).take(16).collect();
        let pods = Some(pods.join(", ")).filter(|pods| !pods.is_empty())?;
        Some(format!("Until the next restart, the older agent in {pods} lacks {}", newer.protections))
    };
    definition.into_iter().flat_map(|definition| &definition.spec.agent_revisions).filter_map(notice).collect()
}

pub fn absence_notice(set: &Set) -> Option<String> {
    let names = Vec::from_iter(set.pods.iter().filter(|pod| set.lacks_driver(pod)).map(|pod| pod.name()).take(16));
    (!names.is_empty()).then(|| {
        format!(
            "Until the next restart, there is no agent in {}, which another operator has made. Backups and the repair \
             of a lost volume need one: run `ashlar restart {} -n {}` when it suits you.",
            names.join(", "),
            set.object.label(label::INSTANCE),
            set.object.namespace()
        )
    })
}

fn configuration(ctx: &Context, set: &Set, container: &Container) -> Result<Configuration, Wait> {
    let object = set.object;
    let env_name = names::env_config_map(set.object.name());
    let mut vars = Labels::new();
    if container
        .env_from
        .iter()
        .flatten()
        .any(|source| source.config_map_ref.as_ref().is_some_and(|reference| reference.name == env_name))
    {
        vars = ctx.require::<ConfigMap>(object.namespace(), &env_name)?.data.clone().unwrap_or_default();
    }
    // As in the container, what the user sets explicitly wins.
    container.env.iter().flatten().for_each(|variable| _ = vars.remove(&variable.name));

    let agent = object.spec.agent.clone().unwrap_or_default();
    let spec = &set.templates[""].spec;
    let invalid = |fault: Invalid| object.key().invalid(format!("an action cannot run: {fault}"));
    let probe =
        |probe: Option<_>| probe.map(|probe| action::translate_probe(&probe, spec).map_err(invalid)).transpose();
    let peer = |replica: &Replica| ashlar_protocol::Replica {
        name: replica.name().into(),
        fqdn: set.fqdn(ctx, replica.name()),
    };
    Ok(Configuration {
        vars,
        credentials: set.credentials.clone()?,
        accounts: super::passwords::of_accounts(ctx, object),
        replicas: set.wanted().map(peer).collect(),
        durable: set.is_durable(),
        provisioned: object.annotation(annotation::POST_PROVISION_DONE).is_some(),
        archived: ashlar_backup::is_archived(ctx, object),
        role_probe: probe(agent.role_probe)?,
        available_probe: probe(agent.available_probe)?,
        data_dump: agent.data_dump.map(|dump| action::translate(&dump, spec).map_err(invalid)).transpose()?,
        desired_role: None,
        access: access::of(ctx, object),
        pooler_password: pooler::password(ctx, object),
        backend: pooler::database(ctx, object).and_then(|database| pooler::backend(ctx, database)),
    })
}

/// Gives the agent's container the program, the certificate and the facts about its pod.
pub fn inject(ctx: &Context, set: &Set, replica: &Replica, spec: &mut PodSpec) -> Result<(), Wait> {
    let load = load_task(ctx, set, replica, spec)?;
    let metrics = metrics_port(set, spec);
    let Some(container) = spec.containers.iter_mut().find(|container| pods::runs_agent(container)) else {
        return Ok(());
    };
    let mount =
        |name: &str, path: &str| VolumeMount { name: name.into(), mount_path: path.into(), ..Default::default() };
    let mounts = [mount(BIN_VOLUME, pod::BIN_DIR), mount(TLS_VOLUME, pod::TLS_DIR)];
    container.volume_mounts.get_or_insert_default().extend(mounts);
    let port = |name| pods::port(container, name).unwrap_or_default().to_string();
    let variables = [
        field(env::POD_NAME, "metadata.name"),
        field(env::POD_UID, "metadata.uid"),
        field(env::NAMESPACE, "metadata.namespace"),
        field(env::NODE_NAME, "spec.nodeName"),
        field(env::POD_IP, "status.podIP"),
        field(env::HOST_IP, "status.hostIP"),
        pods::literal(env::POD_FQDN, set.fqdn(ctx, replica.name())),
        pods::literal(env::IDENTITY, identity(set)),
        pods::literal(env::AGENT_PORT, port(pod::AGENT_PORT_NAME)),
        pods::literal(env::HEALTH_PORT, port(pod::HEALTH_PORT_NAME)),
    ];
    pods::merge_env(container, variables);
    pods::merge_env(
        container,
        metrics.iter().map(|port| pods::literal(env::METRICS_PORT, port.container_port.to_string())),
    );
    container.ports.get_or_insert_default().extend(metrics);

    let has_user = spec.security_context.as_ref().is_some_and(|context| context.run_as_user.is_some());
    let own = container.security_context.clone().unwrap_or_default();
    let install = Container {
        name: "ashlar-install".into(),
        image: Some(pods::agent_image(ctx, set.object)?),
        command: Some(vec![pod::IMAGE_AGENT_PATH.into(), "install".into()]),
        // An init container no larger than the one it serves changes neither the pod's size nor its QoS class.
        resources: container.resources.clone(),
        volume_mounts: Some(vec![mount(BIN_VOLUME, pod::BIN_DIR)]),
        security_context: Some(SecurityContext {
            run_as_user: own.run_as_user.or((!has_user).then_some(INSTALL_USER)),
            run_as_non_root: own.run_as_non_root,
            seccomp_profile: own.seccomp_profile,
            allow_privilege_escalation: Some(false),
            read_only_root_filesystem: Some(true),
            capabilities: Some(Capabilities { add: None, drop: Some(vec!["ALL".into()]) }),
            ..Default::default()
        }),
        ..Default::default()
    };
    let loader = load.map(|task| loader(container, &task));
    let init_containers = spec.init_containers.get_or_insert_default();
    init_containers.insert(0, install);
    init_containers.extend(loader);

    let secret_name = Some(names::agent_secret(set.object.name()));
    // Readable whoever the image's user is; only this container mounts it.
    let secret = SecretVolumeSource { secret_name, default_mode: Some(0o444), ..Default::default() };
    spec.volumes.get_or_insert_default().extend([
        Volume { name: BIN_VOLUME.into(), empty_dir: Some(Default::default()), ..Default::default() },
        Volume { name: TLS_VOLUME.into(), secret: Some(secret), ..Default::default() },
    ]);
    Ok(())
}

/// The port for metrics. None where something else may want it: an exporter of the user's, or another pod on the node's network.
fn metrics_port(set: &Set, spec: &PodSpec) -> Option<ContainerPort> {
    let number = u16::try_from(set.object.spec.metrics_port?).ok()?;
    let name = Some(pod::METRICS_PORT_NAME.into());
    let port = ContainerPort { name, container_port: number.into(), ..Default::default() };
    let mut others = pods::containers(spec).flat_map(|container| container.ports.iter().flatten());
    let is_taken = others.any(|other| other.name == port.name || other.container_port == port.container_port);
    (!is_taken && spec.host_network != Some(true)).then_some(port)
}

/// A pod that is added to an engine with dataDump and dataLoad starts with a copy of another replica's data.
fn load_task(ctx: &Context, set: &Set, replica: &Replica, spec: &PodSpec) -> Result<Option<LoadTask>, Wait> {
    let agent = set.object.spec.agent.as_ref().filter(|_| replica.recorded() == Some(Membership::Pending));
    let Some((dump, load)) = agent.and_then(|agent| agent.data_dump.as_ref().zip(agent.data_load.as_ref())) else {
        return Ok(None);
    };
    let sources = set
        .replicas
        .iter()
        .filter(|replica| replica.recorded() == Some(Membership::Member) && replica.health.is_available);
    let (adopted, sources): (Vec<_>, Vec<_>) =
        sources.filter_map(|replica| replica.pod).partition(|pod| pods::kbagent_container(pod).is_some());
    let targets = Request { pods: &sources, ..set.request("dataDump", dump, replica, Labels::new()) }.targets();
    let targets = targets.map_err(|wait| adopted.first().map_or(wait, |pod| kbagent::inability(pod, "dataDump")))?;
    let source =
        targets.first().and_then(|pod| Some(format!("{}:{}", set.fqdn(ctx, pod.name()), pods::agent_port(pod)?)));
    Ok(Some(LoadTask {
        source: source
            .ok_or_else(|| set.object.key().wait(Reason::ActionRunning, "dataDump needs a pod with an agent"))?,
        load: action::translate(load, spec).map_err(|fault| set.object.key().invalid(format!("dataLoad: {fault}")))?,
    }))
}

fn loader(agent: &Container, task: &LoadTask) -> Container {
    let mut loader = Container {
        name: "ashlar-load".into(),
        command: Some(vec![pod::AGENT_PATH.into(), "load".into()]),
        args: None,
        ports: None,
        lifecycle: None,
        liveness_probe: None,
        readiness_probe: None,
        startup_probe: None,
        ..agent.clone()
    };
    // The kubelet turns `$$` into `$`, so the command arrives as it was written.
    pods::merge_env(&mut loader, [pods::literal(env::LOAD_TASK, json_of(task).to_string().replace('$', "$$"))]);
    loader
}
