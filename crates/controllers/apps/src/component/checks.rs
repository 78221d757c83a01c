//! Validation of a Component before anything is created for it, and the list of fields that have no effect.

use ashlar_api::{Component, ComponentDefinitionSpec, Retention, Wait, keys::label, names};
use ashlar_kinds::AnyObject;
use ashlar_runtime::Context;
use ashlar_shared::{ordinals::MAX_REPLICAS, pods, quantity, validate::distinct};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use super::{
    ResolvedComponent, access, images, plugins, pod_spec, rendering::Template, services, tls, upgrades, volumes,
};

const MAX_NAME: usize = 63;

pub fn check(ctx: &Context, resolved: &ResolvedComponent) -> Result<(), Wait> {
    let component = resolved.object;
    let settings = resolved.settings;
    if names::join(component.label(label::INSTANCE), component.label(label::COMPONENT)) != resolved.name() {
        let message =
            format!("its name must be its labels {} and {}, joined by `-`", label::INSTANCE, label::COMPONENT);
        return Err(resolved.invalid(message));
    }
    upgrades::check(ctx, resolved)?;
    volumes::check(resolved)?;
    tls::check(ctx, resolved)?;
    access::check(resolved)?;
    plugins::check(resolved)?;
    pod_spec::check(resolved)?;
    images::check(ctx, resolved)?;
    let limit = resolved.defined.replicas_limit.as_ref();
    let (min, max) = limit.map_or((1, MAX_REPLICAS), |limit| (limit.min_replicas, limit.max_replicas));
    if !(min..=max).contains(&settings.replicas) {
        let replicas = settings.replicas;
        let definition = resolved.definition.name();
        let message =
            format!("it has {replicas} replicas, and the replicasLimit of {definition} allows {min} to {max}");
        return Err(resolved
            .invalid(message)
            .with_remedy("Set replicas for this component in the Cluster.")
            .at("replicas"));
    }
    if settings.replicas == 0 && settings.has_volumes() && settings.retention().when_scaled != Some(Retention::Retain) {
        let wait = resolved.invalid("scaling to 0 replicas would delete every volume").at("replicas");
        return Err(
            wait.with_remedy("Use `stop: true`, or set persistentVolumeClaimRetentionPolicy.whenScaled to Retain.")
        );
    }
    let claims = settings.volume_claim_templates.iter().map(|claim| &claim.name);
    distinct("volumeClaimTemplates", claims).map_err(|fault| resolved.invalid(fault).at("volumeClaimTemplates"))?;
    for account in &settings.system_accounts {
        let defined = resolved.defined.system_accounts.iter().find(|defined| defined.name == account.name);
        let known: Vec<&str> = resolved.defined.system_accounts.iter().map(|account| account.name.as_str()).collect();
        let invalid = |message: String| Err(resolved.invalid(message).at("systemAccounts"));
        let Some(defined) = defined else {
            return invalid(format!("there is no account {}; the definition has {known:?}", account.name));
        };
        if defined.init_account && account.disabled {
            return invalid(format!("account {} is the engine's first, and cannot be disabled", account.name));
        }
    }
    check_sidecars(resolved)?;
    check_amounts(resolved)?;
    check_labels(resolved)?;
    check_names(resolved)
}

fn check_sidecars(resolved: &ResolvedComponent) -> Result<(), Wait> {
    let Some(last) = resolved.sidecars.last() else { return Ok(()) };
    let added = resolved.sidecars.iter().flat_map(|sidecar| &sidecar.spec.containers);
    distinct("containers", pods::containers(&resolved.defined.runtime).chain(added).map(|container| &container.name))
        .and(distinct("vars", resolved.vars().map(|var| &var.name)))
        .and(distinct("configs and scripts", Template::all(resolved).map(|template| &template.defined.name)))
        .map_err(|fault| last.key().invalid(format!("in the pods of {}, {fault}", resolved.definition.name())))
}

/// Checks resource quantities. Kubernetes would reject them too, but only in the pod or PVC, after the old pod is gone.
fn check_amounts(resolved: &ResolvedComponent) -> Result<(), Wait> {
    let settings = resolved.settings;
    let own = settings.resources.iter().map(|resources| ("resources".to_owned(), resources));
    let per_template = settings.instances.iter().enumerate().filter_map(|(index, template)| {
        Some((format!("instances[{index}].resources"), template.variation.resources.as_ref()?))
    });
    let amount = |field: String, given: &Quantity| {
        let wait = || {
            resolved
                .invalid(format!("{:?} is no quantity", given.0))
                .with_remedy("Write it like 500m, 2 or 512Mi.")
                .at(field)
        };
        quantity::thousandths(given).ok_or_else(wait)
    };
    for (field, resources) in own.chain(per_template) {
        for (name, limit) in resources.limits.iter().flatten() {
            let request = resources.requests.as_ref().and_then(|requests| requests.get(name));
            let limit = amount(format!("{field}.limits.{name}"), limit)?;
            if request.and_then(quantity::thousandths).is_some_and(|request| request > limit) {
                return Err(resolved
                    .invalid(format!("it requests more {name} than its limit"))
                    .at(format!("{field}.requests.{name}")));
            }
        }
        for (name, request) in resources.requests.iter().flatten() {
            amount(format!("{field}.requests.{name}"), request)?;
        }
    }
    for (index, claim) in settings.volume_claim_templates.iter().enumerate() {
        let field = format!("volumeClaimTemplates[{index}].spec.resources.requests.storage");
        let size = claim.spec.as_ref().and_then(|spec| spec.resources.as_ref()?.requests.as_ref()?.get("storage"));
        if size.map(|size| amount(field.clone(), size)).transpose()?.unwrap_or(0) == 0 {
            return Err(resolved
                .invalid(format!("volume {} has no size", claim.name))
                .with_remedy("Set resources.requests.storage.")
                .at(field));
        }
    }
    Ok(())
}

fn check_labels(resolved: &ResolvedComponent) -> Result<(), Wait> {
    let is_word = |text: &str| {
        let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        is_plain && text.len() <= MAX_NAME && text.trim_matches(['-', '_', '.']) == text
    };
    let is_key = |key: &str| key.splitn(2, '/').last().is_some_and(|name| !name.is_empty() && is_word(name));
    let faulty = resolved.settings.labels.iter().find(|(key, value)| !is_key(key) || !is_word(value));
    let rule = "A label's name and value hold at most 63 letters, digits and `-_.`, and begin and end with none of those three.";
    faulty.map_or(Ok(()), |(key, _)| {
        Err(resolved.invalid(format!("the label {key} is not valid")).with_remedy(rule).at("labels"))
    })
}

/// Checks the length of pod and Service names. They are never truncated, because users' scripts derive them.
fn check_names(resolved: &ResolvedComponent) -> Result<(), Wait> {
    let pods = || resolved.instances.iter().map(|instance| instance.name.clone());
    let declared = services::declared(resolved.object, resolved.defined);
    let services = declared.iter().flat_map(|service| services::names(resolved.object, service, pods()));
    let all = pods().chain(services.map(|(name, _)| name)).chain([names::headless_service(resolved.name())]);
    let Some(longest) = all.max_by_key(String::len).filter(|name| name.len() > MAX_NAME) else { return Ok(()) };
    let allowed = resolved.object.label(label::INSTANCE).len().saturating_sub(longest.len() - MAX_NAME);
    let wait = resolved.invalid(format!("the name {longest} would be longer than {MAX_NAME} characters"));
    Err(wait.with_remedy(format!("Give the Cluster a name of at most {allowed} characters.")).at("metadata.name"))
}

/// Describes each field that is set and has no effect.
pub fn ignored_fields(component: &Component, defined: &ComponentDefinitionSpec) -> Vec<String> {
    let spec = &component.spec;
    let settings = &component.spec.settings;
    let unknown_services =
        spec.services.iter().filter(|own| defined.services.iter().all(|service| service.name != own.name));
    let unknown_configs = settings
        .configs
        .iter()
        .filter(|own| spec.sidecars.is_empty() && defined.configs.iter().all(|config| config.name != own.name));
    let unknown_references = settings
        .service_refs
        .iter()
        .filter(|own| defined.service_ref_declarations.iter().all(|declared| declared.name != own.name));
    let unknown = (unknown_services.map(|service| ("services", &service.name)))
        .chain(unknown_configs.map(|config| ("configs", &config.name)))
        .chain(unknown_references.map(|reference| ("serviceRefs", &reference.name)))
        .map(|(field, name)| format!("{field} names {name}, which {} does not have", spec.comp_def));
    let stored = settings.enable_instance_api.then(|| "enableInstanceAPI: not acted on yet".to_owned());
    let plugins = (!settings.plugins.is_empty() && defined.plugins.is_empty())
        .then(|| format!("plugins: {} takes none", spec.comp_def));
    stored.into_iter().chain(plugins).chain(unknown).collect()
}
