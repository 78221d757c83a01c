//! What is refused before anything is made, and what is stored but not acted on.

use ashlar_api::{Component, ComponentDefinitionSpec, Retention, Wait, keys::label, names};
use ashlar_kinds::AnyObject;
use ashlar_runtime::Context;
use ashlar_shared::{ordinals::MAX_REPLICAS, pods, quantity, validate::distinct};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use super::{Subject, rendering::Template, services, tls, upgrades, volumes};

const MAX_NAME: usize = 63;

pub fn check(ctx: &Context, subject: &Subject) -> Result<(), Wait> {
    let component = subject.object;
    let settings = subject.settings;
    if names::join(component.label(label::INSTANCE), component.label(label::COMPONENT)) != subject.name() {
        let message =
            format!("its name must be its labels {} and {}, joined by `-`", label::INSTANCE, label::COMPONENT);
        return Err(subject.invalid(message));
    }
    upgrades::check(ctx, subject)?;
    volumes::check(subject)?;
    tls::check(ctx, subject)?;
    let limit = subject.defined.replicas_limit.as_ref();
    let (min, max) = limit.map_or((1, MAX_REPLICAS), |limit| (limit.min_replicas, limit.max_replicas));
    if !(min..=max).contains(&settings.replicas) {
        let replicas = settings.replicas;
        let definition = subject.definition.name();
        let message =
            format!("it has {replicas} replicas, and the replicasLimit of {definition} allows {min} to {max}");
        return Err(subject
            .invalid(message)
            .with_remedy("Set replicas for this member in the Cluster.")
            .at("replicas"));
    }
    if settings.replicas == 0 && settings.has_volumes() && settings.retention().when_scaled != Some(Retention::Retain) {
        let wait = subject.invalid("scaling to 0 replicas would delete every volume").at("replicas");
        return Err(
            wait.with_remedy("Use `stop: true`, or set persistentVolumeClaimRetentionPolicy.whenScaled to Retain.")
        );
    }
    let claims = settings.volume_claim_templates.iter().map(|claim| &claim.name);
    distinct("volumeClaimTemplates", claims).map_err(|fault| subject.invalid(fault).at("volumeClaimTemplates"))?;
    for account in &settings.system_accounts {
        let defined = subject.defined.system_accounts.iter().find(|defined| defined.name == account.name);
        let known: Vec<&str> = subject.defined.system_accounts.iter().map(|account| account.name.as_str()).collect();
        match defined {
            None => Err(format!("there is no account {}; the definition has {known:?}", account.name)),
            Some(defined) if defined.init_account && account.disabled => {
                Err(format!("account {} is the engine's first, and cannot be disabled", account.name))
            }
            Some(_) => Ok(()),
        }
        .map_err(|fault| subject.invalid(fault).at("systemAccounts"))?;
    }
    check_sidecars(subject)?;
    check_amounts(subject)?;
    check_labels(subject)?;
    check_names(subject)
}

fn check_sidecars(subject: &Subject) -> Result<(), Wait> {
    let Some(last) = subject.sidecars.last() else { return Ok(()) };
    let added = subject.sidecars.iter().flat_map(|it| &it.spec.containers);
    distinct("containers", pods::containers(&subject.defined.runtime).chain(added).map(|it| &it.name))
        .and(distinct("vars", subject.vars().map(|var| &var.name)))
        .and(distinct("configs and scripts", Template::all(subject).map(|it| &it.defined.name)))
        .map_err(|fault| last.key().invalid(format!("in the pods of {}, {fault}", subject.definition.name())))
}

/// Kubernetes would refuse these too, but only in the pod or claim, and after the old pod is gone.
fn check_amounts(subject: &Subject) -> Result<(), Wait> {
    let settings = subject.settings;
    let own = settings.resources.iter().map(|resources| ("resources".to_owned(), resources));
    let varied =
        settings.instances.iter().enumerate().filter_map(|(index, it)| {
            Some((format!("instances[{index}].resources"), it.variation.resources.as_ref()?))
        });
    let amount = |field: String, given: &Quantity| {
        let wait = || {
            subject
                .invalid(format!("{:?} is no quantity", given.0))
                .with_remedy("Write it like 500m, 2 or 512Mi.")
                .at(field)
        };
        quantity::thousandths(given).ok_or_else(wait)
    };
    for (field, resources) in own.chain(varied) {
        for (name, limit) in resources.limits.iter().flatten() {
            let request = resources.requests.as_ref().and_then(|it| it.get(name));
            let limit = amount(format!("{field}.limits.{name}"), limit)?;
            if request.and_then(quantity::thousandths).is_some_and(|request| request > limit) {
                return Err(subject
                    .invalid(format!("it requests more {name} than its limit"))
                    .at(format!("{field}.requests.{name}")));
            }
        }
        resources
            .requests
            .iter()
            .flatten()
            .try_for_each(|(name, it)| amount(format!("{field}.requests.{name}"), it).map(drop))?;
    }
    for (index, claim) in settings.volume_claim_templates.iter().enumerate() {
        let field = format!("volumeClaimTemplates[{index}].spec.resources.requests.storage");
        let size = claim.spec.as_ref().and_then(|spec| spec.resources.as_ref()?.requests.as_ref()?.get("storage"));
        if size.map(|size| amount(field.clone(), size)).transpose()?.unwrap_or(0) == 0 {
            return Err(subject
                .invalid(format!("volume {} has no size", claim.name))
                .with_remedy("Set resources.requests.storage.")
                .at(field));
        }
    }
    Ok(())
}

fn check_labels(subject: &Subject) -> Result<(), Wait> {
    let is_word = |text: &str| {
        let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        is_plain && text.len() <= MAX_NAME && text.trim_matches(['-', '_', '.']) == text
    };
    let is_key = |key: &str| key.splitn(2, '/').last().is_some_and(|name| !name.is_empty() && is_word(name));
    let faulty = subject.settings.labels.iter().find(|(key, value)| !is_key(key) || !is_word(value));
    let rule = "A label's name and value hold at most 63 letters, digits and `-_.`, and begin and end with none of those three.";
    faulty.map_or(Ok(()), |(key, _)| {
        Err(subject.invalid(format!("the label {key} is not valid")).with_remedy(rule).at("labels"))
    })
}

/// Names are not shortened, because users' scripts derive them.
fn check_names(subject: &Subject) -> Result<(), Wait> {
    let pods = || subject.instances.iter().map(|instance| instance.name.clone());
    let declared = services::declared(subject.object, subject.defined);
    let services = declared.iter().flat_map(|service| services::names(subject.object, service, pods()));
    let all = pods().chain(services.map(|(name, _)| name)).chain([names::headless_service(subject.name())]);
    let Some(longest) = all.max_by_key(String::len).filter(|name| name.len() > MAX_NAME) else { return Ok(()) };
    let allowed = subject.object.label(label::INSTANCE).len().saturating_sub(longest.len() - MAX_NAME);
    let wait = subject.invalid(format!("the name {longest} would be longer than {MAX_NAME} characters"));
    Err(wait.with_remedy(format!("Give the Cluster a name of at most {allowed} characters.")).at("metadata.name"))
}

pub fn ignored_fields(component: &Component, defined: &ComponentDefinitionSpec) -> Vec<String> {
    let spec = &component.spec;
    let settings = &component.spec.settings;
    let unknown_services = spec.services.iter().filter(|own| defined.services.iter().all(|it| it.name != own.name));
    let unknown_configs = settings
        .configs
        .iter()
        .filter(|own| spec.sidecars.is_empty() && defined.configs.iter().all(|it| it.name != own.name));
    let unknown_references = settings
        .service_refs
        .iter()
        .filter(|own| defined.service_ref_declarations.iter().all(|it| it.name != own.name));
    let unknown = (unknown_services.map(|it| ("services", &it.name)))
        .chain(unknown_configs.map(|it| ("configs", &it.name)))
        .chain(unknown_references.map(|it| ("serviceRefs", &it.name)))
        .map(|(field, name)| format!("{field} names {name}, which {} does not have", spec.comp_def));
    let stored = settings.enable_instance_api.then(|| "enableInstanceAPI: not acted on yet".to_owned());
    stored.into_iter().chain(unknown).collect()
}
