//! What is refused before anything is made, and what is stored but not acted on.

use ashlar_api::{Component, ComponentDefinitionSpec, Reason, Retention, Wait, keys::label, names};

use super::{Subject, services};
use crate::{AnyObject, definitions::distinct, numbering::MAX_REPLICAS};

const MAX_NAME: usize = 63;

pub fn check(subject: &Subject) -> Result<(), Wait> {
    let (component, settings) = (subject.object, subject.settings);
    if names::join(component.label(label::INSTANCE), component.label(label::COMPONENT)) != subject.name() {
        let message =
            format!("its name must be its labels {} and {}, joined by `-`", label::INSTANCE, label::COMPONENT);
        return Err(subject.invalid(message));
    }
    if component.spec.tls_config.as_ref().is_some_and(|tls| tls.enable) {
        let wait = component.key().wait(Reason::Unsupported, "TLS for clients is not supported yet");
        return Err(wait.with_remedy("Remove `tls: true`."));
    }
    let limit = subject.defined.replicas_limit.as_ref();
    let (min, max) = limit.map_or((1, MAX_REPLICAS), |limit| (limit.min_replicas, limit.max_replicas));
    if !(min..=max).contains(&settings.replicas) {
        let (replicas, definition) = (settings.replicas, subject.definition.name());
        let message =
            format!("it has {replicas} replicas, and the replicasLimit of {definition} allows {min} to {max}");
        return Err(subject.invalid(message).with_remedy("Set replicas for this member in the Cluster."));
    }
    if settings.replicas == 0 && settings.has_volumes() && settings.retention().when_scaled != Some(Retention::Retain) {
        let wait = subject.invalid("scaling to 0 replicas would delete every volume");
        return Err(
            wait.with_remedy("Use `stop: true`, or set persistentVolumeClaimRetentionPolicy.whenScaled to Retain.")
        );
    }
    let claims = settings.volume_claim_templates.iter().map(|claim| &claim.name);
    distinct("volumeClaimTemplates", claims).map_err(|fault| subject.invalid(fault))?;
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
        .map_err(|fault| subject.invalid(fault))?;
    }
    check_names(subject)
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
    Err(wait.with_remedy(format!("Give the Cluster a name of at most {allowed} characters.")))
}

pub fn ignored_fields(component: &Component, defined: &ComponentDefinitionSpec) -> Vec<String> {
    let (spec, settings) = (&component.spec, &component.spec.settings);
    let actions = defined.lifecycle_actions.as_ref();
    let reloads = actions.is_some_and(|actions| actions.reconfigure.is_some())
        || defined.configs.iter().any(|config| config.reconfigure.is_some())
        || settings.configs.iter().any(|config| config.reconfigure.is_some() || config.reconfigure_action.is_some());
    let fields = [
        ("enableInstanceAPI", settings.enable_instance_api),
        ("sidecars", !spec.sidecars.is_empty()),
        ("the reconfigure actions", reloads),
    ];
    let unknown_services = spec.services.iter().filter(|own| defined.services.iter().all(|it| it.name != own.name));
    let unknown_configs = settings.configs.iter().filter(|own| defined.configs.iter().all(|it| it.name != own.name));
    let unknown_references = settings
        .service_refs
        .iter()
        .filter(|own| defined.service_ref_declarations.iter().all(|it| it.name != own.name));
    let unknown = (unknown_services.map(|it| ("services", &it.name)))
        .chain(unknown_configs.map(|it| ("configs", &it.name)))
        .chain(unknown_references.map(|it| ("serviceRefs", &it.name)))
        .map(|(field, name)| format!("{field} names {name}, which {} does not have", spec.comp_def));
    let stored = fields.into_iter().filter(|(_, is_set)| *is_set).map(|(name, _)| format!("{name}: not acted on yet"));
    stored.chain(unknown).collect()
}
