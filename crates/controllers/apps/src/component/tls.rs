//! A Component's certificate, and how its pods mount it.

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

use super::{ResolvedComponent, files::Files, services};

const DEFAULT_MODE: i32 = 0o600;

fn layout<'a>(resolved: &ResolvedComponent<'a>) -> Option<&'a TlsLayout> {
    resolved.defined.tls.as_ref().filter(|_| is_wanted(resolved.object))
}

pub fn is_wanted(component: &ashlar_api::Component) -> bool {
    component.spec.tls_config.as_ref().is_some_and(|tls| tls.enable)
}

pub fn is_mounted(set: &ashlar_api::InstanceSet) -> bool {
    let volumes = set.spec.template.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
    volumes
        .filter_map(|volume| volume.secret.as_ref()?.secret_name.as_ref())
        .any(|name| *name == names::tls_secret(set.name()))
}

pub fn check(ctx: &Context, resolved: &ResolvedComponent) -> Result<(), Wait> {
    let is_wanted = is_wanted(resolved.object);
    if is_wanted && resolved.defined.tls.is_none() {
        let wait = resolved.invalid(format!("{} does not support TLS", resolved.definition.name()));
        return Err(wait.with_remedy("Remove `tls: true`.").at("tls"));
    }
    if resolved.set.is_some_and(|set| is_mounted(set) != is_wanted) && needs_full_stop(ctx, resolved) {
        let wait =
            resolved.invalid("replicas with TLS cannot talk to replicas without, so it cannot change one by one");
        return Err(wait.with_remedy("Stop the Cluster, and start it again.").at("tls"));
    }
    Ok(())
}

/// Whether running pods would lose their connections to each other if a TLS change reached them one by one.
fn needs_full_stop(ctx: &Context, resolved: &ResolvedComponent) -> bool {
    let namespace = resolved.namespace();
    let cluster = resolved.object.label(label::INSTANCE);
    resolved.definition.flag(annotation::TLS_NEEDS_STOP)
        && ctx.names(Kind::Pod, &index::instance_set(namespace, resolved.name())).next().is_some()
        && ctx.names(Kind::Pod, &index::cluster(namespace, cluster)).nth(1).is_some()
}

/// Renews a certificate that is in use, even while the Component's spec is rejected for another reason.
pub fn renew_certificate<'a>(ctx: &mut Context<'a>, object: &'a ashlar_api::Component) {
    if is_wanted(object)
        && let Ok(resolved) = ResolvedComponent::of(ctx, object)
        && resolved.set.is_some_and(is_mounted)
    {
        let result = ensure(ctx, &resolved);
        ctx.attempt(result);
    }
}

/// Writes the certificate's Secret. While the user's own Secret is invalid, the pods keep the last good certificate.
pub fn ensure(ctx: &mut Context, resolved: &ResolvedComponent) -> Result<Files, Wait> {
    let name = names::tls_secret(resolved.name());
    let live = ctx.get::<Secret>(resolved.namespace(), &name).filter(|live| live.is_owned_by(resolved.object));
    let Some(layout) = layout(resolved) else {
        if let Some(live) = live
            && !resolved.set.is_some_and(is_mounted)
            && super::Precondition::RuntimeReady.holds(ctx, resolved.object)
        {
            ctx.delete(live, None);
        }
        return Ok(Files::default());
    };
    let given = [&layout.ca_file, &layout.cert_file, &layout.key_file];
    let keys = std::array::from_fn(|index| if given[index].is_empty() { tls::USUAL_KEYS[index] } else { given[index] });
    let issuer = resolved.object.spec.tls_config.as_ref().and_then(|config| config.issuer.as_ref());
    let bundle = match (issuer.and_then(|issuer| issuer.secret_ref.as_ref()), resolved.cluster) {
        (_, Some(cluster)) if tls::is_ours(issuer) => {
            let names = certified_names(ctx, resolved, cluster);
            tls::issued(ctx, cluster, &name, keys, names)
        }
        (Some(source), _) if issuer.is_some_and(|issuer| ["", "UserProvided"].contains(&issuer.name.as_str())) => {
            tls::provided(ctx, resolved.namespace(), source).map_err(|wait| wait.at("issuer"))
        }
        _ => Err(resolved.invalid("its issuer must be KubeBlocks, or UserProvided with a secretRef").at("issuer")),
    };
    let stored = bundle.and_then(|bundle| {
        let current = live.and_then(|live| accounts::text(live, keys[0]).zip(accounts::text(live, keys[1])));
        let is_untrusted = current.is_some_and(|(authorities, certificate)| {
            authorities != bundle.authorities
                && !(tls::is_signed(&bundle.leaf.certificate, authorities)
                    && tls::is_signed(certificate, &bundle.authorities))
        });
        if is_untrusted && needs_full_stop(ctx, resolved) {
            let wait =
                resolved.invalid("its new certificate has another authority, so replicas would not trust each other");
            return Err(wait
                .with_remedy("Give them both authorities first; or stop the Cluster, and start it again.")
                .at("issuer"));
        }
        let mut metadata = resolved.child(&name);
        metadata.annotations.get_or_insert_default().insert(annotation::CERTIFICATE.into(), bundle.fingerprint.clone());
        ctx.ensure(bundle.secret(metadata, keys))
    });
    let secret = match (stored, live) {
        (Ok(secret), _) => secret,
        (Err(wait), Some(live)) => {
            ctx.wait(wait);
            live
        }
        (Err(wait), None) => return Err(wait),
    };

    let mut files = Files::default();
    files.annotations.insert(annotation::CERTIFICATE.into(), digest(&accounts::text(secret, keys[1])));
    if !resolved.definition.flag(annotation::RELOADS_CERTIFICATES) {
        let config_hash = secret.annotation(annotation::CERTIFICATE).unwrap_or_default().into();
        files.configs.push(InstanceConfig { name, config_hash, restart: true, ..Default::default() });
    }
    Ok(files)
}

fn certified_names(ctx: &Context, resolved: &ResolvedComponent, cluster: &Cluster) -> BTreeSet<String> {
    let namespace = resolved.namespace();
    let headless = names::headless_service(resolved.name());
    let mut all = BTreeSet::from(tls::qualified(ctx, namespace, &format!("*.{headless}")));
    let mut shared_services = vec![headless];
    for declared in services::declared(resolved.object, resolved.defined) {
        let pods = resolved.instances.iter().map(|instance| instance.name.clone());
        for (service, pod) in services::names(resolved.object, &declared, pods) {
            if pod.is_some() {
                all.extend(tls::addresses(ctx, namespace, &service))
            } else {
                shared_services.push(service)
            }
        }
    }
    all.extend(tls::service_names(ctx, cluster, lookup::name_of(resolved.object), shared_services));
    all
}

/// Mounts the certificate in every container but the init containers. Returns the volume.
pub fn mount(resolved: &ResolvedComponent, spec: &mut PodSpec) -> Option<Volume> {
    let TlsLayout { default_mode, mount_path, volume_name: name, .. } = layout(resolved)?.clone();
    for mounts in spec.containers.iter_mut().map(|container| container.volume_mounts.get_or_insert_default()) {
        mounts.retain(|mount| mount.mount_path != mount_path);
        let name = name.clone();
        let mount_path = mount_path.clone();
        mounts.push(VolumeMount { name, mount_path, read_only: Some(true), ..Default::default() });
    }
    let secret_name = Some(names::tls_secret(resolved.name()));
    let default_mode = default_mode.or(Some(DEFAULT_MODE));
    let secret = Some(SecretVolumeSource { secret_name, default_mode, ..Default::default() });
    Some(Volume { name, secret, ..Default::default() })
}
