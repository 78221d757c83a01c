//! Runs a BackupRepo's gateway: a pod in the operator's namespace that holds the store's keys, so that no other
//! namespace needs them.

use ashlar_api::{Wait, backup::BackupRepo, keys::label};
use ashlar_kinds::{AnyObject, Key, Kind, labels};
use ashlar_protocol::gateway::{KEY_FILE, PORT};
use ashlar_runtime::{Context, digest::digest};
use ashlar_shared::pods;
use k8s_openapi::{
    api::core::v1::{Pod, Probe, Service, ServicePort, ServiceSpec, TCPSocketAction},
    apimachinery::pkg::{apis::meta::v1::ObjectMeta, util::intstr::IntOrString},
};

use crate::{
    storage::{
        Access,
        gateway::{host, pod_prefix, service_name, signing_key},
    },
    worker::{self, Workers, agent_task, resources},
};

/// How many names to try. A pod on a lost node never goes away, so its successor needs another name.
const POD_NAMES: usize = 4;

fn workers<'a>(ctx: &Context<'a>, repo: &'a BackupRepo) -> Workers<'a> {
    super::workers(ctx, repo).with_id(service_name(repo))
}

/// A pod on a lost node is recognised by being unready while its container was last reported ready.
fn is_usable(pod: &Pod) -> bool {
    let is_lost = !pods::is_ready(pod) && pods::statuses(pod).any(|container| container.ready);
    !pod.is_terminating() && !worker::has_failed(pod) && !is_lost
}

/// Runs the gateway, or removes it if no namespace needs one. Succeeds once it is ready or gone.
pub fn ensure<'a>(ctx: &mut Context<'a>, access: &Access<'a>) -> Result<(), Wait> {
    let repo = access.repo;
    let workers = workers(ctx, access.repo);
    if access.claim.is_some() || access.tenants.has_keys("*") {
        if let Some(service) = ctx.get_any(&Key::new(Kind::Service, workers.namespace, &service_name(repo))) {
            ctx.delete(service, None);
        }
        return workers.delete_except(ctx, |_| false);
    }
    ctx.apply(service(repo, workers.namespace));
    let current = pod_prefix(ctx, access);
    let image = &ctx.settings().agent_image;
    let names = Vec::from_iter((0..POD_NAMES).map(|number| format!("{current}-{:.6}", digest(&(image, number)))));
    let all = workers.pods(ctx);
    let find = |name: &String| all.iter().copied().find(|pod| pod.name() == name);
    let chosen = names.iter().find(|name| find(name).is_some_and(is_usable));
    let chosen = chosen.or(names.iter().find(|name| find(name).is_none())).unwrap_or(&names[0]);
    let is_ready = find(chosen).is_some_and(pods::is_ready);
    // After an upgrade, the old pod serves until the new one does.
    let serves = |name: &str| all.iter().any(|pod| pod.name() == name && pods::is_ready(pod));
    let _ = workers.delete_except(ctx, |object| match object.name() {
        name if name == chosen => find(chosen).is_none_or(is_usable),
        name => !is_ready && name.starts_with(&current) && serves(name),
    });
    let build = |ctx: &mut Context<'a>, name: &str| {
        let mut worker = agent_task("gateway", []);
        worker.files.insert(KEY_FILE.into(), signing_key(ctx, repo));
        worker.identity = Some(host(ctx, repo));
        worker.spec.restart_policy = Some("Always".into());
        worker.container().resources = Some(resources::for_gateway());
        worker.container().startup_probe = Some(Probe {
            tcp_socket: Some(TCPSocketAction { host: None, port: IntOrString::Int(PORT.into()) }),
            period_seconds: Some(1),
            failure_threshold: Some(120),
            ..Default::default()
        });
        worker.build(ctx, access, workers.namespace, name)
    };
    match find(chosen) {
        None => Err(workers.create(ctx, chosen, build).into_wait()),
        Some(_) if is_ready => Ok(()),
        Some(pod) => Err(worker::pending_wait(pod, "")),
    }
}

fn service(repo: &BackupRepo, namespace: &str) -> Service {
    let own = repo.child(&service_name(repo), labels([(label::MANAGED_BY, label::MANAGER)]));
    let spec = ServiceSpec {
        ports: Some(vec![ServicePort { name: Some("s3".into()), port: PORT.into(), ..Default::default() }]),
        selector: Some(labels([(label::WORKER_OF, service_name(repo).as_str())])),
        ..Default::default()
    };
    Service { metadata: ObjectMeta { namespace: Some(namespace.into()), ..own }, spec: Some(spec), status: None }
}
