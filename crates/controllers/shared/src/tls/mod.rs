//! Certificates for clients and between replicas. One authority signs all of a Cluster's, so its components and shards
//! trust each other, and clients need not change when a certificate does.

mod issue;
mod provided;

use std::collections::BTreeSet;

use ashlar_api::{
    Cluster, Issuer, Reason, Wait,
    keys::{annotation, finalizer, label},
    names,
};
use ashlar_kinds::{AnyObject, Key, Kind, Labels, labels};
use ashlar_runtime::{Certificate, Context, digest::digest};
use jiff::{SignedDuration, Span, SpanRelativeTo, Timestamp};
use k8s_openapi::{
    ByteString,
    api::core::v1::{Secret, Service},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};

use crate::accounts;

pub use self::provided::{end_of_certificates, is_signed, read as provided};

/// The keys in a Secret for the authorities, the certificate and the private key.
pub const USUAL_KEYS: [&str; 3] = ["ca.crt", "tls.crt", "tls.key"];
const YEAR: SignedDuration = SignedDuration::from_hours(365 * 24);
const SHORTEST_LIFETIME: SignedDuration = SignedDuration::from_mins(1);

/// A certificate with its key, and the authorities that its holder trusts.
pub struct Bundle {
    pub authorities: String,
    pub leaf: Certificate,
    /// Changes when pods must stop using the previous certificate. A further name alone does not change it.
    pub fingerprint: String,
    annotations: Labels,
}

impl Bundle {
    pub fn secret(&self, mut metadata: ObjectMeta, keys: [&str; 3]) -> Secret {
        metadata.annotations.get_or_insert_default().extend(self.annotations.clone());
        let files = keys.into_iter().zip([&self.authorities, &self.leaf.certificate, &self.leaf.key]);
        let data = files.map(|(key, text)| (key.to_owned(), ByteString(text.clone().into())));
        Secret { metadata, data: Some(data.collect()), ..Default::default() }
    }
}

/// Whether the operator issues the certificates, and not the user.
pub fn is_ours(issuer: Option<&Issuer>) -> bool {
    issuer.is_none_or(|issuer| issuer.name == "KubeBlocks" || (issuer.name.is_empty() && issuer.secret_ref.is_none()))
}

pub fn is_authority(object: &dyn AnyObject) -> bool {
    object.kind() == Kind::Secret && object.name() == names::tls_authority(object.label(label::INSTANCE))
}

/// The Cluster's authority. Its key exists nowhere else, so a finalizer keeps the Secret for as long as the Cluster
/// lives.
fn authority(ctx: &mut Context, cluster: &Cluster) -> Result<Certificate, Wait> {
    let key = Key::new(Kind::Secret, cluster.namespace(), &names::tls_authority(cluster.name()));
    if let Some(live) = ctx.get::<Secret>(&key.namespace, &key.name) {
        if !live.is_owned_by(cluster) {
            ctx.check_ownership(live, Some(&cluster.as_owner()))?;
            ctx.set_owner(live, Some(cluster));
        }
        let text = |key| accounts::require_text(live, key).map(String::from);
        return Ok(Certificate { certificate: text("tls.crt")?, key: text("tls.key")? });
    }
    let leaf = issue::authority(ctx.random("authority"), ctx.now()).map_err(|error| key.invalid(error.to_string()))?;
    let mut metadata =
        cluster.child(&key.name, labels([(label::MANAGED_BY, label::MANAGER), (label::INSTANCE, cluster.name())]));
    metadata.finalizers = Some(vec![finalizer::COMPONENT.into()]);
    let bundle =
        Bundle { authorities: leaf.certificate.clone(), leaf, fingerprint: String::new(), annotations: Labels::new() };
    ctx.create(&bundle.secret(metadata, USUAL_KEYS), None);
    Err(key.wait(Reason::Reconciling, "it is being created"))
}

fn lifetime(cluster: &Cluster) -> Result<SignedDuration, Wait> {
    let Some(text) = cluster.annotation(annotation::CERTIFICATE_LIFETIME) else { return Ok(YEAR) };
    let given = text.trim().parse::<Span>().and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()));
    given.ok().filter(|given| (SHORTEST_LIFETIME..=YEAR * 10).contains(given)).ok_or_else(|| {
        let wait = cluster.key().invalid(format!("its annotation {} is {text:?}", annotation::CERTIFICATE_LIFETIME));
        wait.with_remedy("Give a time from 1m to 3650d, such as 90d.").at("metadata.annotations")
    })
}

/// The certificate of an adopted Secret. It stays, because clients and pods trust KubeBlocks' authority, whose key is
/// gone.
fn adopted(live: &Secret, keys: [&str; 3]) -> Option<Bundle> {
    let fingerprint = live.annotation(annotation::ADOPTED)?.into();
    let [authorities, certificate, key] = keys.map(|key| accounts::text(live, key).map(String::from));
    let leaf = Certificate { certificate: certificate?, key: key? };
    Some(Bundle { authorities: authorities.unwrap_or_default(), leaf, fingerprint, annotations: Labels::new() })
}

/// What the Secret `name` is to hold. Its certificate stays until two thirds of its life are over, or `names` change.
pub fn issued(
    ctx: &mut Context,
    cluster: &Cluster,
    name: &str,
    keys: [&str; 3],
    names: BTreeSet<String>,
) -> Result<Bundle, Wait> {
    if let Some(bundle) = ctx.get(cluster.namespace(), name).and_then(|live| adopted(live, keys)) {
        return Ok(bundle);
    }
    let secret = Key::new(Kind::Secret, cluster.namespace(), name);
    let names_digest = digest(&names);
    keep_or_issue(ctx, cluster, &secret, keys, cluster.name(), names, names_digest)
}

/// As [`issued`], for the client certificate of a user, in a Secret of any namespace.
pub fn issued_to_user(ctx: &mut Context, cluster: &Cluster, secret: &Key, user: &str) -> Result<Bundle, Wait> {
    keep_or_issue(ctx, cluster, secret, USUAL_KEYS, user, BTreeSet::new(), digest(&user))
}

fn keep_or_issue(
    ctx: &mut Context,
    cluster: &Cluster,
    secret: &Key,
    keys: [&str; 3],
    subject: &str,
    names: BTreeSet<String>,
    names_digest: String,
) -> Result<Bundle, Wait> {
    let lifetime = lifetime(cluster)?;
    let authority = authority(ctx, cluster)?;
    let held = ctx.get::<Secret>(&secret.namespace, &secret.name).and_then(|live| {
        let renew_at: Timestamp = live.annotation(annotation::RENEW_AT)?.parse().ok()?;
        let [authorities, certificate, key] = keys.map(|key| accounts::text(live, key).map(String::from));
        let is_good = authorities? == authority.certificate && renew_at <= ctx.now() + lifetime;
        let leaf = Certificate { certificate: certificate?, key: key? };
        let is_fit = live.annotation(annotation::CERTIFIED_NAMES) == Some(&names_digest);
        (is_good && !ctx.has_elapsed(renew_at, 0)).then_some((is_fit.then_some(leaf), renew_at))
    });
    let (leaf, renew_at) = held.unwrap_or((None, ctx.now() + lifetime * 2 / 3));
    let fresh =
        || issue::leaf(&authority, subject, Vec::from_iter(names), ctx.random(&secret.name), ctx.now(), lifetime);
    let leaf = leaf.map_or_else(fresh, Ok).map_err(|error| {
        let key = Key::new(Kind::Secret, cluster.namespace(), &names::tls_authority(cluster.name()));
        key.invalid(format!("it cannot sign a certificate: {error}")).with_remedy("Restore it.")
    })?;
    let annotations =
        labels([(annotation::RENEW_AT, &renew_at.to_string()), (annotation::CERTIFIED_NAMES, &names_digest)]);
    Ok(Bundle { authorities: authority.certificate, leaf, fingerprint: digest(&renew_at), annotations })
}

/// The CA certificates that a Component of a built-in engine is verified with, once it has a certificate.
pub fn authorities<'a>(ctx: &Context<'a>, namespace: &str, component: &str) -> Option<&'a str> {
    let secret = ctx.get::<Secret>(namespace, &names::tls_secret(component))?;
    accounts::text(secret, "ca.pem").or(accounts::text(secret, "ca.crt"))
}

/// The names under which clients reach these Services, and the Cluster's own that may lead to `component`.
///
/// The wildcards cover Services that come later, for an engine that reads its certificate only when it starts.
pub fn service_names(ctx: &Context, cluster: &Cluster, component: &str, services: Vec<String>) -> BTreeSet<String> {
    let namespace = cluster.namespace();
    let domain = &ctx.settings().cluster_domain;
    let own =
        cluster.spec.services.iter().filter(|service| ["", component].contains(&service.component_selector.as_str()));
    let mut all = BTreeSet::from(["localhost", "127.0.0.1", "::1"].map(String::from));
    all.extend([format!("*.{namespace}.svc"), format!("*.{namespace}.svc.{domain}")]);
    let bare = accounts::connection_component(ctx, cluster).map(|_| names::join(cluster.name(), component));
    for service in own.map(|service| names::join(cluster.name(), &service.service_name)).chain(bare).chain(services) {
        all.extend(addresses(ctx, namespace, &service));
        all.extend(qualified(ctx, namespace, &service).into_iter().chain([service]));
    }
    all.retain(|name| name.is_ascii());
    all
}

/// The three longer DNS names of a Service or a pod.
pub fn qualified(ctx: &Context, namespace: &str, name: &str) -> [String; 3] {
    ["", ".svc", &format!(".svc.{}", ctx.settings().cluster_domain)].map(|end| format!("{name}.{namespace}{end}"))
}

/// The addresses of a Service's load balancer.
pub fn addresses(ctx: &Context, namespace: &str, service: &str) -> Vec<String> {
    let status =
        ctx.get::<Service>(namespace, service).and_then(|service| service.status.as_ref()?.load_balancer.as_ref());
    status
        .iter()
        .flat_map(|balancer| balancer.ingress.iter().flatten())
        .flat_map(|ingress| ingress.ip.iter().chain(&ingress.hostname))
        .cloned()
        .collect()
}
