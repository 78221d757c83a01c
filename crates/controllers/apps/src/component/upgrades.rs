//! Checks that existing data can be used with a new definition or version.

use ashlar_api::{
    ComponentDefinition, Wait,
    keys::{annotation, label},
};
use ashlar_kinds::AnyObject;
use ashlar_runtime::Context;
use ashlar_shared::{index, pods, versions::compare_versions};
use k8s_openapi::api::core::v1::{PersistentVolumeClaim as Claim, Pod, PodSpec};

use super::{ResolvedComponent, workload};
use crate::definitions::upgrade_paths;

/// The last version that all pods ran. None if no pod has ever served, or if the definition has no upgrade paths.
pub fn last_good_version<'a>(ctx: &Context, resolved: &ResolvedComponent<'a>) -> Option<&'a str> {
    let set = resolved.set.filter(|_| resolved.definition.annotation(annotation::UPGRADE_PATHS).is_some())?;
    let current = set.annotation(label::SERVICE_VERSION);
    let recorded = Some(set.spec.last_good_version.as_str()).filter(|version| !version.is_empty());
    let is_everywhere = |version: &&str| {
        let pods = pods::of_set(ctx, resolved.namespace(), resolved.name());
        let runs_version =
            |pod: &&Pod| pods::is_ready(pod) && pod.label(label::SERVICE_VERSION) == version.replace('+', "_");
        pods.len() >= resolved.instances.len() && pods.iter().all(runs_version)
    };
    match recorded {
        None => current.filter(|_| resolved.has_served()),
        _ if recorded == current => recorded,
        _ => current.filter(is_everywhere).or(recorded),
    }
}

/// Checks that the existing data can be used with the Component's definition and versions.
pub fn check(ctx: &Context, resolved: &ResolvedComponent) -> Result<(), Wait> {
    if resolved.set.is_none() {
        return check_retained(ctx, resolved);
    }
    check_provider(resolved)?;
    check_engine(ctx, resolved)?;
    check_version(ctx, resolved)
}

fn has_data(resolved: &ResolvedComponent) -> bool {
    resolved.has_served() || resolved.object.annotation(annotation::ADOPTED).is_some()
}

/// Rejects a change between a built-in engine and an add-on. They may share a name, but not the layout of a volume.
fn check_provider(resolved: &ResolvedComponent) -> Result<(), Wait> {
    let provider = |spec| if pods::has_driver(spec) { "a built-in engine" } else { "an add-on" };
    let running = resolved.set.filter(|_| has_data(resolved)).and_then(|set| set.spec.template.spec.as_ref());
    let wanted = provider(&resolved.defined.runtime);
    let name = resolved.definition.name();
    running.map(provider).filter(|running| *running != wanted).map_or(Ok(()), |running| {
        let wait = resolved.invalid(format!("it runs on {running}, and the definition {name} is that of {wanted}"));
        Err(wait
            .with_remedy("Put back the definition that it ran on. To change sides, copy the data to a new Cluster."))
    })
}

fn driver(spec: &PodSpec) -> Option<String> {
    pods::agent_container(spec).filter(|_| pods::has_driver(spec))?.command.as_ref()?.get(2).cloned()
}

/// Identifies an engine by its driver, else by its `serviceKind`. Redis and Valkey share a `serviceKind`, but cannot
/// read each other's files.
fn engine(definition: &ComponentDefinition) -> Option<String> {
    driver(&definition.spec.runtime)
        .or(Some(definition.spec.service_kind.to_lowercase()).filter(|kind| !kind.is_empty()))
}

/// A message if the data was written by another engine than the Component's.
fn engine_mismatch(resolved: &ResolvedComponent, existing: Option<String>) -> Option<String> {
    let (existing, wanted) =
        existing.zip(engine(resolved.definition)).filter(|(existing, wanted)| existing != wanted)?;
    Some(format!("the data is that of {existing}, and the definition {} runs {wanted}", resolved.definition.name()))
}

fn check_engine(ctx: &Context, resolved: &ResolvedComponent) -> Result<(), Wait> {
    let Some(set) = resolved.set.filter(|_| has_data(resolved)) else { return Ok(()) };
    let last_good = Some(set.spec.last_good_version.as_str()).filter(|version| !version.is_empty());
    let current = set.annotation(label::SERVICE_VERSION);
    // A return to the last good version is allowed, because the pods never ran with the engine that came after it.
    if last_good != current && last_good == Some(workload::version(resolved)) {
        return Ok(());
    }
    let name = set.spec.template.metadata.as_ref().and_then(|metadata| metadata.labels.get(label::APP_COMPONENT));
    let existing = set.spec.template.spec.as_ref().and_then(driver).or_else(|| engine(ctx.get("", name?)?));
    engine_mismatch(resolved, existing).map_or(Ok(()), |fault| {
        let remedy = "Put back the definition that it ran on. To change engines, copy the data to a new Cluster.";
        Err(resolved.invalid(fault).with_remedy(remedy).at("componentDef"))
    })
}

/// Checks the upgrade path. The last good version is always allowed, so a failed upgrade can be rolled back.
fn check_version(ctx: &Context, resolved: &ResolvedComponent) -> Result<(), Wait> {
    let Some(set) = resolved.set else { return Ok(()) };
    let Some(last_good) = last_good_version(ctx, resolved) else { return Ok(()) };
    let pinned = set.spec.instances.iter().filter_map(|template| template.variation.labels.get(label::SERVICE_VERSION));
    let running =
        [last_good].into_iter().chain(pinned.map(String::as_str)).chain(set.annotation(label::SERVICE_VERSION));
    check_step(resolved, &Vec::from_iter(running))
}

/// Checks the retained PVCs of an earlier Cluster of this name, which would be reused. Their labels name the definition
/// and the version that wrote them.
fn check_retained(ctx: &Context, resolved: &ResolvedComponent) -> Result<(), Wait> {
    let mut claims = ctx.list::<Claim>(&index::instance_set(resolved.namespace(), resolved.name()));
    claims.retain(|claim| claim.controller().is_none() && !claim.is_terminating());
    let version = |claim: &Claim| claim.label(label::SERVICE_VERSION).replace('_', "+");
    let Some(claim) = claims.into_iter().max_by(|left, right| compare_versions(&version(left), &version(right))) else {
        return Ok(());
    };
    let definition = claim.label(label::APP_COMPONENT);
    let version = version(claim);
    let fault = match engine_mismatch(resolved, ctx.get("", definition).and_then(engine)) {
        Some(fault) => resolved.invalid(fault).at("componentDef"),
        None if version.is_empty() => return Ok(()),
        None => match check_step(resolved, &[&version]) {
            Ok(()) => return Ok(()),
            Err(fault) => fault,
        },
    };
    let message = format!("it would take over the retained claim {}, but {}", claim.name(), fault.message);
    let remedy = format!(
        "To keep the data, use the definition {definition} and the serviceVersion {version}. Otherwise delete the \
         retained claims, or give the Cluster another name."
    );
    Err(Wait { message, remedy, ..fault })
}

/// Checks each desired version against the upgrade paths. A series that already runs is always allowed. A version in
/// no listed series can change only to another such version.
fn check_step(resolved: &ResolvedComponent, running: &[&str]) -> Result<(), Wait> {
    let Ok(Some(paths)) = upgrade_paths(resolved.definition) else { return Ok(()) };
    let series = |version: &str| {
        let contains_version =
            |name: &&String| version.strip_prefix(*name).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
        paths.keys().filter(contains_version).max_by_key(|name| name.len())
    };
    let next = |version: &str| series(version).and_then(|own| paths.get(own)).map_or(&[][..], Vec::as_slice);
    let per_template = resolved
        .settings
        .instances
        .iter()
        .map(|template| template.service_version.as_str())
        .filter(|version| !version.is_empty());
    for target in per_template.chain([workload::version(resolved)]) {
        let wanted = series(target);
        if running.iter().any(|from| series(from) == wanted) {
            continue;
        }
        if let Some(from) = running.iter().find(|from| wanted.is_none_or(|wanted| !next(from).contains(wanted))) {
            let remedy = match (series(from), next(from)) {
                (None, _) => format!("The definition's annotation {} does not list {from}.", annotation::UPGRADE_PATHS),
                (Some(own), []) => format!("Use a later version of {own}, or copy the data to a new Cluster."),
                (Some(_), next) => format!("From there it can go to {}.", next.join(", ")),
            };
            let wait = resolved.invalid(format!("it cannot go from version {from} to {target}"));
            return Err(wait.with_remedy(remedy).at("serviceVersion"));
        }
    }
    Ok(())
}
