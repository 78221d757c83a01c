//! A Component's certificate, and its place in the pods.

use std::collections::BTreeSet;

use ashlar_api::{
    Cluster, InstanceConfig, TlsLayout, Wait,
    keys::{annotation, label},
    names,
};
use ashlar_kinds::{AnyObject, Kind};
use ashlar_runtime::{Context, digest::digest};
use ashlar_shared::{accounts, index, lookup, tls};
use k8s_openapi::api::core::v1::{PodSpec, Secret, SecretVolumeSource, Volume, VolumeMount};

use super::{Subject, files::Files, services};

const DEFAULT_MODE: i32 = 0o600;

fn layout<'a>(subject: &Subject<'a>) -> Option<&'a TlsLayout> {
    subject.defined.tls.as_ref().filter(|_| is_wanted(subject.object))
}

pub fn is_wanted(component: &ashlar_api::Component) -> bool {
    component.spec.tls_config.as_ref().is_some_and(|tls| tls.enable)
}

pub fn is_mounted(set: &ashlar_api::InstanceSet) -> bool {
    let volumes = set.spec.template.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
    volumes.filter_map(|it| it.secret.as_ref()?.secret_name.as_ref()).any(|name| *name == names::tls_secret(set.name()))
}

pub fn check(ctx: &Context, subject: &Subject) -> Result<(), Wait> {
    let is_wanted = is_wanted(subject.object);
    if is_wanted && subject.defined.tls.is_none() {
        let wait = subject.invalid(format!("{} does not support TLS", subject.definition.name()));
        return Err(wait.with_remedy("Remove `tls: true`.").at("tls"));
    }
    if subject.set.is_some_and(|set| is_mounted(set) != is_wanted) && must_stay_in_touch(ctx, subject) {
        let wait = subject.invalid("members with TLS cannot talk to members without, so it cannot change one by one");
        return Err(wait.with_remedy("Stop the Cluster, and start it again.").at("tls"));
    }
    Ok(())
}

/// Whether pods are running that would lose each other if some had a change before the rest.
fn must_stay_in_touch(ctx: &Context, subject: &Subject) -> bool {
    let namespace = subject.namespace();
    let cluster = subject.object.label(label::INSTANCE);
    subject.definition.flag(annotation::TLS_NEEDS_STOP)
        && ctx.names(Kind::Pod, &index::instance_set(namespace, subject.name())).next().is_some()
        && ctx.names(Kind::Pod, &index::cluster(namespace, cluster)).nth(1).is_some()
}

/// A spec that is refused for some other reason must not let a certificate that is in use run out.
pub fn keep_valid<'a>(ctx: &mut Context<'a>, object: &'a ashlar_api::Component) {
    let subject = is_wanted(object).then(|| Subject::of(ctx, object).ok()).flatten();
    if let Some(subject) = subject.filter(|subject| subject.set.is_some_and(is_mounted)) {
        let result = provide(ctx, &subject);
        ctx.attempt(result);
    }
}

/// Succeeds once the Secret is as it should be. While the user's is faulty, the pods go on with the last good one.
pub fn provide(ctx: &mut Context, subject: &Subject) -> Result<Files, Wait> {
    let name = names::tls_secret(subject.name());
    let live = ctx.get::<Secret>(subject.namespace(), &name).filter(|live| live.is_owned_by(subject.object));
    let Some(layout) = layout(subject) else {
        let is_unused =
            || !subject.set.is_some_and(is_mounted) && super::Precondition::RuntimeReady.holds(ctx, subject.object);
        live.filter(|_| is_unused()).into_iter().for_each(|live| ctx.delete(live, None));
        return Ok(Files::default());
    };
    let given = [&layout.ca_file, &layout.cert_file, &layout.key_file];
    let keys = std::array::from_fn(|index| if given[index].is_empty() { tls::USUAL_KEYS[index] } else { given[index] });
    let issuer = subject.object.spec.tls_config.as_ref().and_then(|config| config.issuer.as_ref());
    let bundle = match (issuer.and_then(|issuer| issuer.secret_ref.as_ref()), subject.cluster) {
        (_, Some(cluster)) if tls::is_ours(issuer) => {
            let names = certified_names(ctx, subject, cluster);
            tls::issued(ctx, cluster, &name, keys, names)
        }
        (Some(source), _) if issuer.is_some_and(|it| ["", "UserProvided"].contains(&it.name.as_str())) => {
            tls::provided(ctx, subject.namespace(), source).map_err(|wait| wait.at("issuer"))
        }
        _ => Err(subject.invalid("its issuer must be KubeBlocks, or UserProvided with a secretRef").at("issuer")),
    };
    let stored = bundle.and_then(|bundle| {
        let held = live.and_then(|live| accounts::text(live, keys[0]).zip(accounts::text(live, keys[1])));
        let is_stranger = held.is_some_and(|(authorities, certificate)| {
            authorities != bundle.authorities
                && !(tls::is_signed(&bundle.leaf.certificate, authorities)
                    && tls::is_signed(certificate, &bundle.authorities))
        });
        if is_stranger && must_stay_in_touch(ctx, subject) {
            let wait =
                subject.invalid("its new certificate has another authority, so members would not trust each other");
            return Err(wait
                .with_remedy("Give them both authorities first; or stop the Cluster, and start it again.")
                .at("issuer"));
        }
        let mut metadata = subject.child(&name);
        metadata.annotations.get_or_insert_default().insert(annotation::CERTIFICATE.into(), bundle.fingerprint.clone());
        ctx.ensure(bundle.secret(metadata, keys))
    });
    let secret = stored.or_else(|wait| live.ok_or(wait.clone()).inspect(|_| ctx.wait(wait)))?;

    let mut files = Files::default();
    files.annotations.insert(annotation::CERTIFICATE.into(), digest(&accounts::text(secret, keys[1])));
    if !subject.definition.flag(annotation::RELOADS_CERTIFICATES) {
        let config_hash = secret.annotation(annotation::CERTIFICATE).unwrap_or_default().into();
        files.configs.push(InstanceConfig { name, config_hash, restart: true, ..Default::default() });
    }
    Ok(files)
}

fn certified_names(ctx: &Context, subject: &Subject, cluster: &Cluster) -> BTreeSet<String> {
    let namespace = subject.namespace();
    let headless = names::headless_service(subject.name());
    let mut all = BTreeSet::from(tls::qualified(ctx, namespace, &format!("*.{headless}")));
    let mut whole = vec![headless];
    for declared in services::declared(subject.object, subject.defined) {
        let pods = subject.instances.iter().map(|instance| instance.name.clone());
        for (service, pod) in services::names(subject.object, &declared, pods) {
            if pod.is_some() { all.extend(tls::addresses(ctx, namespace, &service)) } else { whole.push(service) }
        }
    }
    all.extend(tls::service_names(ctx, cluster, lookup::name_of(subject.object), whole));
    all
}

/// In every container but the init containers.
pub fn mount(subject: &Subject, spec: &mut PodSpec) -> Option<Volume> {
    let TlsLayout { default_mode, mount_path, volume_name: name, .. } = layout(subject)?.clone();
    for mounts in spec.containers.iter_mut().map(|container| container.volume_mounts.get_or_insert_default()) {
        mounts.retain(|mount| mount.mount_path != mount_path);
        let name = name.clone();
        let mount_path = mount_path.clone();
        mounts.push(VolumeMount { name, mount_path, read_only: Some(true), ..Default::default() });
    }
    let secret_name = Some(names::tls_secret(subject.name()));
    let default_mode = default_mode.or(Some(DEFAULT_MODE));
    let secret = Some(SecretVolumeSource { secret_name, default_mode, ..Default::default() });
    Some(Volume { name, secret, ..Default::default() })
}
