//! A BackupRepo's gateway: a pod in the operator's namespace that has the store's keys, so that no other namespace
//! needs them. A worker elsewhere is given a signed grant for its own namespace's folder instead.

use ashlar_api::{Reason, Wait, backup::BackupRepo, keys::label};
use ashlar_kinds::{AnyObject, Key, Kind, Labels, labels};
use ashlar_protocol::{
    backup::{FILES_DIR, SETTINGS_FILE},
    gateway::{BUCKET, Grant, KEY_FILE, PORT},
};
use ashlar_runtime::{Context, digest::digest};
use ashlar_shared::{index, pods};
use jiff::Timestamp;
use k8s_openapi::{
    api::core::v1::{Pod, Probe, Service, ServicePort, ServiceSpec, TCPSocketAction},
    apimachinery::pkg::{apis::meta::v1::ObjectMeta, util::intstr::IntOrString},
};

use super::{Access, access::AUTHORITY_FILE};
use crate::backup::worker::{self, Crew, chore, resources};

/// A pod on a lost node never goes, so its successor needs another name.
const NAMES: usize = 4;
const DAY_SECONDS: i64 = 86_400;
/// How long a restore may read another namespace's backup.
const LOAN_DAYS: i64 = 7;

fn name(repo: &BackupRepo) -> String {
    format!("ashlar-gateway-{:.8}", digest(&repo.uid()))
}

fn host(ctx: &Context, repo: &BackupRepo) -> String {
    format!("{}.{}.svc.{}", name(repo), ctx.settings().namespace, ctx.settings().cluster_domain)
}

fn key(ctx: &Context, repo: &BackupRepo) -> String {
    ctx.settings().authority.derive_key(&("gateway", repo.uid()))
}

fn crew<'a>(ctx: &Context<'a>, repo: &'a BackupRepo) -> Crew<'a> {
    super::crew(ctx, repo).apart(name(repo))
}

/// How the names of the pods begin that have the store's present settings.
fn current(ctx: &Context, access: &Access) -> String {
    format!("{}-{:.6}", name(access.repo), access.edition(ctx))
}

/// On a node that is lost, a pod turns unready while its container was last known to be ready.
fn is_usable(pod: &Pod) -> bool {
    let is_lost = !pods::is_ready(pod) && pods::statuses(pod).any(|container| container.ready);
    !pod.is_terminating() && !worker::has_failed(pod) && !is_lost
}

pub fn provide<'a>(ctx: &mut Context<'a>, access: &Access<'a>) -> Result<(), Wait> {
    let repo = access.repo;
    let crew = crew(ctx, access.repo);
    if access.claim.is_some() || access.tenants.has_keys("*") {
        let service = ctx.get_any(&Key::new(Kind::Service, crew.namespace, &name(repo)));
        service.into_iter().for_each(|service| ctx.delete(service, None));
        return crew.dismiss(ctx, |_| false);
    }
    ctx.apply(service(repo, crew.namespace));
    let current = current(ctx, access);
    let image = &ctx.settings().agent_image;
    let names = Vec::from_iter((0..NAMES).map(|number| format!("{current}-{:.6}", digest(&(image, number)))));
    let all = crew.pods(ctx);
    let find = |name: &String| all.iter().copied().find(|pod| pod.name() == name);
    let chosen = names.iter().find(|name| find(name).is_some_and(is_usable));
    let chosen = chosen.or(names.iter().find(|name| find(name).is_none())).unwrap_or(&names[0]);
    let is_ready = find(chosen).is_some_and(pods::is_ready);
    // After an upgrade, the old pod serves until the new one does.
    let serves = |name: &str| all.iter().any(|pod| pod.name() == name && pods::is_ready(pod));
    let _ = crew.dismiss(ctx, |it| match it.name() {
        name if name == chosen => find(chosen).is_none_or(is_usable),
        name => !is_ready && name.starts_with(&current) && serves(name),
    });
    let build = |ctx: &mut Context<'a>, name: &str| {
        let mut worker = chore("gateway", []);
        worker.files.insert(KEY_FILE.into(), key(ctx, repo));
        worker.identity = Some(host(ctx, repo));
        worker.spec.restart_policy = Some("Always".into());
        worker.container().resources = Some(resources::for_gateway());
        worker.container().startup_probe = Some(Probe {
            tcp_socket: Some(TCPSocketAction { host: None, port: IntOrString::Int(PORT.into()) }),
            period_seconds: Some(1),
            failure_threshold: Some(120),
            ..Default::default()
        });
        worker.build(ctx, access, crew.namespace, name)
    };
    match find(chosen) {
        None => Err(crew.hire(ctx, chosen, build).into_wait()),
        Some(_) if is_ready => Ok(()),
        Some(pod) => Err(worker::busy(pod, "")),
    }
}

fn service(repo: &BackupRepo, namespace: &str) -> Service {
    let own = repo.child(&name(repo), labels([(label::MANAGED_BY, label::MANAGER)]));
    let spec = ServiceSpec {
        ports: Some(vec![ServicePort { name: Some("s3".into()), port: PORT.into(), ..Default::default() }]),
        selector: Some(labels([(label::WORKER_OF, name(repo).as_str())])),
        ..Default::default()
    };
    Service { metadata: ObjectMeta { namespace: Some(namespace.into()), ..own }, spec: Some(spec), status: None }
}

/// A worker's files, once the gateway serves. `lent` are folders of other namespaces that it may read.
pub fn files(ctx: &Context, access: &Access, namespace: &str, lent: &[String]) -> Result<Labels, Wait> {
    let repo = access.repo;
    let current = current(ctx, access);
    let all = ctx.list::<Pod>(&index::workers(&name(repo)));
    if !all.iter().any(|pod| pod.name().starts_with(&current) && pods::is_ready(pod)) {
        let cause = repo.status.as_ref().and_then(|status| status.waits.first().cloned());
        return Err(cause.unwrap_or(repo.key().wait(Reason::Predecessor, "its gateway is starting")));
    }
    // In whole days, since a worker's Secret is made anew whenever its files differ.
    let end = Timestamp::from_second((ctx.now().as_second() / DAY_SECONDS + 1 + LOAN_DAYS) * DAY_SECONDS);
    let grant = Grant {
        namespace: namespace.into(),
        owned: access.tenants.folders(namespace),
        readable: lent.into(),
        readable_until: end.ok().filter(|_| !lent.is_empty()),
    };
    let token = grant.sign(key(ctx, repo).as_bytes());
    let host = host(ctx, repo);
    let settings = format!(
        "[storage]\ntype = s3\nprovider = Other\nendpoint = https://{host}:{PORT}\nroot = {BUCKET}\n\
         access_key_id = {token}\nsecret_access_key = {token}\nca_cert = {FILES_DIR}/{AUTHORITY_FILE}\n"
    );
    Ok(labels([(SETTINGS_FILE, settings.as_str()), (AUTHORITY_FILE, ctx.settings().authority.certificate())]))
}
