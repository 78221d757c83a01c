//! Tries an image that no release lists in a pod of its own, before the InstanceSet gets it.
//!
//! A replica says what its data needs, and the engine's driver looks for that in the new image. So an image that cannot
//! be pulled, or cannot run the data, costs no replica. That holds for a Cluster with only one, too.

use ashlar_api::{
    Action, ExecAction, InstanceSet, InstanceSetSpec, Reason, Wait,
    keys::{annotation, label},
};
use ashlar_kinds::{AnyObject, json_of, labels};
use ashlar_protocol::{
    ACCESS_REVISION,
    image::{ImageCheck, Needs},
    pod::{AGENT_PATH, BIN_DIR, IMAGE_AGENT_PATH, env, operation},
};
use ashlar_runtime::{Context, digest::digest};
use ashlar_shared::{action::Request, index, pod_failure::pod_failure, pods, registries, truncate::truncate, versions};
use ashlar_workload::instance_set::is_leading;
use k8s_openapi::{
    api::core::v1::{Affinity, Container, Pod, PodSpec, ResourceRequirements, Volume, VolumeMount},
    apimachinery::pkg::api::resource::Quantity,
};

use super::{ResolvedComponent, images, workload};

/// The `field` of every wait of this module.
pub const IMAGE_FIELD: &str = "image";
/// How often the data's needs are read again, in case the user has dropped what the image lacks.
const NEEDS_SECONDS: i64 = 30;
const LIST_TIMEOUT_SECONDS: i32 = 600;

/// Succeeds once the InstanceSet may have this spec.
pub fn admit(ctx: &mut Context, resolved: &ResolvedComponent, spec: &InstanceSetSpec) -> Result<(), Wait> {
    let existing = ctx.list::<Pod>(&index::workers(resolved.object.uid()));
    if !is_needed(ctx, resolved, spec) {
        existing.iter().for_each(|pod| ctx.delete(*pod, None));
        return Ok(());
    }
    let verdict = match needs(ctx, resolved) {
        Ok(needs) => {
            let check = ImageCheck { version: workload::version(resolved).into(), needs };
            let wanted = check_pod(ctx, resolved, spec, &check)?;
            for pod in existing.iter().filter(|pod| pod.name() != wanted.name()) {
                ctx.delete(*pod, None);
            }
            let live = existing.iter().find(|pod| pod.name() == wanted.name());
            live.map(|pod| verdict_of(resolved, pod)).unwrap_or_else(|| {
                let wait = wanted.key().wait(Reason::PodStarting, "it is about to check the new image");
                registries::create_pod(ctx, wanted, None);
                Err(wait)
            })
        }
        // The last verdict stands while the needs are read again.
        Err(wait) => Err(existing.iter().find_map(|pod| verdict_of(resolved, pod).err()).unwrap_or(wait)),
    };
    verdict.map_err(|wait| wait.at(IMAGE_FIELD))
}

fn engine_image(spec: &InstanceSetSpec) -> Option<&String> {
    spec.template.spec.as_ref()?.containers.first()?.image.as_ref()
}

fn is_needed(ctx: &Context, resolved: &ResolvedComponent, spec: &InstanceSetSpec) -> bool {
    let skips = resolved.settings.annotations.get(annotation::SKIP_ACTIONS);
    if !pods::has_driver(&resolved.defined.runtime) || skips.and_then(|text| ashlar_api::keys::flag(text)) == Some(true)
    {
        return false;
    }
    let Some(set) = resolved.set else { return !resolved.settings.image.is_empty() };
    engine_image(&set.spec) != engine_image(spec)
        && (images::recorded_image_for(&set.spec).or(images::recorded_image_for(spec)).is_some()
            || !versions::is_listed(ctx, resolved.definition, workload::version(resolved)))
}

/// What the data needs, by the word of the primary or else of any replica. Nothing is known of the needs if no pod has
/// an agent that can tell, or if no pod can start: the new image may be the repair.
fn needs(ctx: &mut Context, resolved: &ResolvedComponent) -> Result<Needs, Wait> {
    let Some(set) = resolved.set.filter(|_| resolved.has_served()) else { return Ok(Needs::default()) };
    let mut ready = pods::of_set(ctx, set.namespace(), set.name());
    ready.retain(|pod| pods::is_ready(pod));
    ready.sort_by_key(|pod| !is_leading(set, pod.label(label::ROLE)));
    let revision = |pod: &&Pod| Some(ctx.agent(pod.uid())?.report.as_ref()?.revision);
    let Some(pod) = ready.iter().find(|pod| revision(pod).is_some_and(|revision| revision >= ACCESS_REVISION)) else {
        let are_all_old = !ready.is_empty() && ready.iter().all(|pod| revision(pod).is_some());
        if are_all_old || (ready.is_empty() && cannot_start(set)) {
            return Ok(Needs::default());
        }
        return Err(set.key().wait(Reason::PodStarting, "its new image is checked once a pod has said what it needs"));
    };
    let round = ctx.first_seen("image check".into());
    let rounds = ctx.now().duration_since(round).as_secs() / NEEDS_SECONDS;
    // A slow answer is awaited, or a Cluster with many databases would never give one.
    let history = ctx.input.history;
    let open = history.requested_calls.iter().find(|id| id.id.starts_with(NEEDS) && !history.calls.contains_key(id));
    let began = history.first_seen.keys().find_map(|state| state.strip_prefix(NEEDS)?.parse().ok());
    let rounds = began.filter(|_| open.is_some()).unwrap_or(rounds);
    ctx.first_seen(format!("{NEEDS}{rounds}"));
    ctx.has_elapsed(round, (rounds + 1) * NEEDS_SECONDS);

    let command = [AGENT_PATH, "driver", operation::LIST_NEEDS].map(String::from).into();
    let exec = Some(ExecAction { command, ..Default::default() });
    let action = &Action { exec, timeout_seconds: Some(LIST_TIMEOUT_SECONDS), ..Default::default() };
    let parameters = labels([("ASHLAR_ATTEMPT", &rounds.to_string())]);
    let request = Request { name: NEEDS, action, parameters, set: set.key(), pods: &[pod], subject: None };
    let output = request.output(ctx, pod)?;
    if output.is_empty() {
        return Ok(Needs::default());
    }
    serde_json::from_str(output).map_err(|_| pod.key().wait(Reason::ActionFailed, "its list of needs cannot be read"))
}

const NEEDS: &str = "listNeeds";

fn cannot_start(set: &InstanceSet) -> bool {
    let mut waits = set.status.iter().flat_map(|status| &status.waits);
    waits.any(|wait| {
        wait.reason.info().depth <= Reason::CrashLooping.info().depth || wait.reason == Reason::EngineNotReady
    })
}

fn verdict_of(resolved: &ResolvedComponent, pod: &Pod) -> Result<(), Wait> {
    let status = pod.status.as_ref();
    match status.and_then(|status| status.phase.as_deref()) {
        Some("Succeeded") => Ok(()),
        Some("Failed") => {
            let ends = pods::statuses(pod).filter_map(|status| status.state.as_ref()?.terminated.as_ref());
            let cause =
                ends.filter(|end| end.exit_code != 0).find_map(|end| end.message.as_ref().or(end.reason.as_ref()));
            let cause = cause.or(status.and_then(|status| status.message.as_ref())).map_or("", |cause| cause.trim());
            let image = pod.spec.iter().flat_map(|spec| &spec.containers).find_map(|check| check.image.as_deref());
            let message = format!("the image {} is refused: {cause}", image.unwrap_or_default());
            let remedy =
                format!("Name another image, or put the earlier one back. To check again, delete pod {}.", pod.name());
            Err(resolved.object.key().wait(Reason::ImageRefused, message).with_remedy(remedy))
        }
        _ => Err(pod_failure(pod).unwrap_or_else(|| pod.key().wait(Reason::PodStarting, "it checks the new image"))),
    }
}

/// The pod runs as the replicas do and on the same kind of node, but has none of their volumes and credentials.
fn check_pod(
    ctx: &Context,
    resolved: &ResolvedComponent,
    spec: &InstanceSetSpec,
    check: &ImageCheck,
) -> Result<Pod, Wait> {
    let replica = spec.template.spec.clone().unwrap_or_default();
    let engine = pods::agent_container(&replica).cloned().unwrap_or_default();
    let driver = engine.command.iter().flatten().nth(2).cloned().unwrap_or_default();
    let mount =
        |name: &str, path: &str| VolumeMount { name: name.into(), mount_path: path.into(), ..Default::default() };
    let empty = |name: &str| Volume { name: name.into(), empty_dir: Some(Default::default()), ..Default::default() };
    let amounts = |cpu: &str, memory: &str| {
        Some([("cpu".into(), Quantity(cpu.into())), ("memory".into(), Quantity(memory.into()))].into())
    };
    let (passwd_mount, passwd) = images::passwd_volume(&replica).unzip();
    let common = Container {
        resources: Some(ResourceRequirements {
            requests: amounts("100m", "128Mi"),
            limits: amounts("1", "512Mi"),
            claims: None,
        }),
        security_context: engine.security_context,
        ..Default::default()
    };
    let install = Container {
        name: "ashlar-install".into(),
        image: Some(pods::agent_image(ctx, resolved.object)?),
        command: Some(vec![IMAGE_AGENT_PATH.into(), "install".into()]),
        volume_mounts: Some(vec![mount("bin", BIN_DIR)]),
        ..common.clone()
    };
    let container = Container {
        name: "check".into(),
        image: engine.image,
        command: Some(vec![AGENT_PATH.into(), "check-image".into(), driver]),
        // The kubelet turns `$$` into `$`.
        env: Some(vec![pods::literal(env::IMAGE_CHECK, json_of(check).to_string().replace('$', "$$"))]),
        volume_mounts: Some(
            [mount("bin", BIN_DIR), mount("scratch", "/tmp")].into_iter().chain(passwd_mount.cloned()).collect(),
        ),
        ..common
    };
    let node_affinity = replica.affinity.as_ref().and_then(|affinity| affinity.node_affinity.clone());
    let pod = PodSpec {
        init_containers: Some(vec![install]),
        containers: vec![container],
        volumes: Some([empty("bin"), empty("scratch")].into_iter().chain(passwd.cloned()).collect()),
        restart_policy: Some("Never".into()),
        automount_service_account_token: Some(false),
        enable_service_links: Some(false),
        affinity: node_affinity.map(|rules| Affinity { node_affinity: Some(rules), ..Default::default() }),
        image_pull_secrets: replica.image_pull_secrets,
        node_selector: replica.node_selector,
        runtime_class_name: replica.runtime_class_name,
        security_context: replica.security_context,
        service_account_name: replica.service_account_name,
        tolerations: replica.tolerations,
        ..Default::default()
    };
    let name = format!("{}-image-{:.6}", truncate(resolved.name(), 50), digest(&pod));
    let own = labels([(label::MANAGED_BY, label::MANAGER), (label::WORKER_OF, resolved.object.uid())]);
    let mut metadata = resolved.object.child(&name, own);
    let annotations = spec.template.metadata.iter().flat_map(|metadata| metadata.annotations.clone());
    metadata.annotations = Some(annotations.filter(|(key, _)| key == annotation::PASSWD).collect());
    Ok(Pod { metadata, spec: Some(pod), status: None })
}
