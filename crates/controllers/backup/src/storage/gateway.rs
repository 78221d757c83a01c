//! How a worker reaches a store through its gateway: with a signed grant for its own namespace's folder, in place of
//! the store's keys.

use ashlar_api::{Reason, Wait, backup::BackupRepo};
use ashlar_kinds::{AnyObject, Labels, labels};
use ashlar_protocol::{
    backup::{FILES_DIR, SETTINGS_FILE},
    gateway::{BUCKET, Grant, PORT},
};
use ashlar_runtime::{Context, digest::digest};
use ashlar_shared::{index, pods};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;

use super::{Access, access::AUTHORITY_FILE};

const DAY_SECONDS: i64 = 86_400;
/// How long a restore may read another namespace's backup.
const SHARED_ACCESS_DAYS: i64 = 7;

/// The name of the gateway's Service.
pub fn service_name(repo: &BackupRepo) -> String {
    format!("ashlar-gateway-{:.8}", digest(&repo.uid()))
}

pub fn host(ctx: &Context, repo: &BackupRepo) -> String {
    format!("{}.{}.svc.{}", service_name(repo), ctx.settings().namespace, ctx.settings().cluster_domain)
}

/// The key with which the operator signs grants and the gateway checks them.
pub fn signing_key(ctx: &Context, repo: &BackupRepo) -> String {
    ctx.settings().authority.derive_key(&("gateway", repo.uid()))
}

/// The name prefix of the gateway pods that have the store's current settings.
pub fn pod_prefix(ctx: &Context, access: &Access) -> String {
    format!("{}-{:.6}", service_name(access.repo), access.fingerprint(ctx))
}

/// The configuration files of a worker in `namespace`. Waits until the gateway is ready.
///
/// The worker may also read `shared_folders`, which belong to other namespaces.
pub fn files(ctx: &Context, access: &Access, namespace: &str, shared_folders: &[String]) -> Result<Labels, Wait> {
    let repo = access.repo;
    let current = pod_prefix(ctx, access);
    let all = ctx.list::<Pod>(&index::workers(&service_name(repo)));
    if !all.iter().any(|pod| pod.name().starts_with(&current) && pods::is_ready(pod)) {
        let cause = repo.status.as_ref().and_then(|status| status.waits.first().cloned());
        return Err(cause.unwrap_or(repo.key().wait(Reason::Predecessor, "its gateway is starting")));
    }
    // The expiry is rounded to days, because a worker's Secret is recreated whenever its files differ.
    let end = Timestamp::from_second((ctx.now().as_second() / DAY_SECONDS + 1 + SHARED_ACCESS_DAYS) * DAY_SECONDS);
    let grant = Grant {
        namespace: namespace.into(),
        owned: access.tenants.folders(namespace),
        readable: shared_folders.into(),
        readable_until: end.ok().filter(|_| !shared_folders.is_empty()),
    };
    let token = grant.sign(signing_key(ctx, repo).as_bytes());
    let host = host(ctx, repo);
    let settings = format!(
        "[storage]\ntype = s3\nprovider = Other\nendpoint = https://{host}:{PORT}\nroot = {BUCKET}\n\
         access_key_id = {token}\nsecret_access_key = {token}\nca_cert = {FILES_DIR}/{AUTHORITY_FILE}\n"
    );
    Ok(labels([(SETTINGS_FILE, settings.as_str()), (AUTHORITY_FILE, ctx.settings().authority.certificate())]))
}
