//! Certificates for clients and between members. One authority signs all of a Cluster's, so its members and shards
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

/// The keys of the authorities, the certificate and its key.
pub const USUAL_KEYS: [&str; 3] = ["ca.crt", "tls.crt", "tls.key"];
const YEAR: SignedDuration = SignedDuration::from_hours(365 * 24);
const SHORTEST_LIFETIME: SignedDuration = SignedDuration::from_mins(1);

pub struct Bundle {
    pub authorities: String,
    pub leaf: Certificate,
    /// Changes when pods must not go on with the last one, and so not for a further name.
    pub edition: String,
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

pub fn is_ours(issuer: Option<&Issuer>) -> bool {
    issuer.is_none_or(|issuer| issuer.name == "KubeBlocks" || (issuer.name.is_empty() && issuer.secret_ref.is_none()))
}

pub fn is_authority(object: &dyn AnyObject) -> bool {
    object.kind() == Kind::Secret && object.name() == names::tls_authority(object.label(label::INSTANCE))
}

/// Its key exists nowhere else, so a finalizer keeps it, deleted or not, for as long as the Cluster lives.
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
        Bundle { authorities: leaf.certificate.clone(), leaf, edition: String::new(), annotations: Labels::new() };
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

/// Clients and running members trust the authority that KubeBlocks made, whose key is gone. So its certificate stays.
fn adopted(live: &Secret, keys: [&str; 3]) -> Option<Bundle> {
    let edition = live.annotation(annotation::ADOPTED)?.into();
    let [authorities, certificate, key] = keys.map(|key| accounts::text(live, key).map(String::from));
    let leaf = Certificate { certificate: certificate?, key: key? };
    Some(Bundle { authorities: authorities.unwrap_or_default(), leaf, edition, annotations: Labels::new() })
}

/// What the Secret `name` is to hold: what it does, until two thirds of that certificate's life are over.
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
    let lifetime = lifetime(cluster)?;
    let authority = authority(ctx, cluster)?;
    let names_digest = digest(&names);
    let held = ctx.get::<Secret>(cluster.namespace(), name).and_then(|live| {
        let renew_at: Timestamp = live.annotation(annotation::RENEW_AT)?.parse().ok()?;
        let [authorities, certificate, key] = keys.map(|key| accounts::text(live, key).map(String::from));
        let is_good = authorities? == authority.certificate && renew_at <= ctx.now() + lifetime;
        let leaf = Certificate { certificate: certificate?, key: key? };
        let is_fit = live.annotation(annotation::CERTIFIED_NAMES) == Some(&names_digest);
        (is_good && !ctx.has_elapsed(renew_at, 0)).then_some((is_fit.then_some(leaf), renew_at))
    });
    let (leaf, renew_at) = held.unwrap_or((None, ctx.now() + lifetime * 2 / 3));
    let fresh =
        || issue::leaf(&authority, cluster.name(), Vec::from_iter(names), ctx.random(name), ctx.now(), lifetime);
    let leaf = leaf.map_or_else(fresh, Ok).map_err(|error| {
        let key = Key::new(Kind::Secret, cluster.namespace(), &names::tls_authority(cluster.name()));
        key.invalid(format!("it cannot sign a certificate: {error}")).with_remedy("Restore it.")
    })?;
    let annotations =
        labels([(annotation::RENEW_AT, &renew_at.to_string()), (annotation::CERTIFIED_NAMES, &names_digest)]);
    Ok(Bundle { authorities: authority.certificate, leaf, edition: digest(&renew_at), annotations })
}

/// The names under which clients reach these Services, and the Cluster's own that may lead to `member`.
///
/// The wildcards cover Services that come later, for an engine that reads its certificate only when it starts.
pub fn service_names(ctx: &Context, cluster: &Cluster, member: &str, services: Vec<String>) -> BTreeSet<String> {
    let namespace = cluster.namespace();
    let domain = &ctx.settings().cluster_domain;
    let own = cluster.spec.services.iter().filter(|it| ["", member].contains(&it.component_selector.as_str()));
    let mut all = BTreeSet::from(["localhost", "127.0.0.1", "::1"].map(String::from));
    all.extend([format!("*.{namespace}.svc"), format!("*.{namespace}.svc.{domain}")]);
    for service in own.map(|it| names::join(cluster.name(), &it.service_name)).chain(services) {
        all.extend(addresses(ctx, namespace, &service));
        all.extend(qualified(ctx, namespace, &service).into_iter().chain([service]));
    }
    all.retain(|name| name.is_ascii());
    all
}

pub fn qualified(ctx: &Context, namespace: &str, name: &str) -> [String; 3] {
    ["", ".svc", &format!(".svc.{}", ctx.settings().cluster_domain)].map(|end| format!("{name}.{namespace}{end}"))
}

/// Those of a load balancer.
pub fn addresses(ctx: &Context, namespace: &str, service: &str) -> Vec<String> {
    let status = ctx.get::<Service>(namespace, service).and_then(|it| it.status.as_ref()?.load_balancer.as_ref());
    status
        .iter()
        .flat_map(|it| it.ingress.iter().flatten())
        .flat_map(|it| it.ip.iter().chain(&it.hostname))
        .cloned()
        .collect()
}
