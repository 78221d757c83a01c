//! Settings that Kubernetes accepts, but that would lose data, take pods down or have no effect.
//!
//! A Cluster does not pass a new mistake on to its Components. A Component that already has one keeps running, and
//! lists it in the `Misconfigured` condition.

use std::collections::BTreeMap;

use ashlar_api::{
    Component, ComponentDefinition, ComponentSettings, SidecarDefinition, Wait, keys::annotation,
    parameters::ComponentParameter,
};
use ashlar_kinds::AnyObject;
use ashlar_runtime::Context;
use ashlar_shared::{annotations::key_mistakes, choices::Choices, pods, quantity};
use k8s_openapi::{api::core::v1::ResourceRequirements, apimachinery::pkg::api::resource::Quantity};

/// To Kubernetes, `5` is five bytes and `512m` half a byte.
const MIN_BYTES: u64 = 1 << 20;
/// Container runtimes start no container with a lower limit.
const MIN_MEMORY_LIMIT: u64 = 6 << 20;
const MAX_CORES: u64 = 10_000;

/// The Component's mistakes. Two mistakes count as the same if their messages are equal.
pub fn of(ctx: &Context, component: &Component) -> Vec<Wait> {
    let Some(definition) = ctx.get::<ComponentDefinition>("", &component.spec.comp_def) else { return Vec::new() };
    let mut found = in_claims(ctx, component, definition);
    found.extend(in_amounts(component));
    found.extend(in_keys(component, definition));
    found.extend(in_env(component, definition));
    if definition.annotation(annotation::MEMORY_PARAMETERS).is_some() {
        let object = ctx.get::<ComponentParameter>(component.namespace(), component.name());
        let choices =
            object.and_then(|object| object.status.as_ref()?.applied.as_ref()).map(Choices::of).unwrap_or_default();
        let wait = |fault| mistake(component, fault, "Lower the parameter first, or give more memory.");
        let oversized = oversized_parameters(definition, &component.spec.settings, &choices);
        found.extend(oversized.into_iter().map(|fault| wait(fault).at("resources.limits.memory")));
    }
    found
}

fn mistake(component: &Component, message: String, remedy: &str) -> Wait {
    component.key().invalid(message).with_remedy(remedy)
}

/// The definition's data volumes that have no persistent storage.
pub fn ephemeral_volumes<'a>(definition: &'a ComponentDefinition, settings: &ComponentSettings) -> Vec<&'a str> {
    let per_template = || settings.instances.iter().flat_map(|template| &template.volume_claim_templates);
    let is_kept = |name: &&str| {
        settings.volume_claim_templates.iter().chain(per_template()).any(|claim| claim.name == *name)
            || settings.volumes.iter().any(|volume| volume.name == *name && volume.empty_dir.is_none())
    };
    definition.spec.volumes.iter().map(|volume| volume.name.as_str()).filter(|name| !is_kept(name)).collect()
}

/// The notice that data is not kept. A built-in engine that often runs without a volume, such as a cache, gives its own
/// notice through its driver.
pub fn notice(component: &Component, definition: &ComponentDefinition) -> Option<String> {
    let settings = &component.spec.settings;
    let needs_notice = definition.flag(annotation::FAILOVER) || !pods::has_driver(&definition.spec.runtime);
    let name = ephemeral_volumes(definition, settings)
        .into_iter()
        .next()
        .filter(|_| needs_notice && !settings.has_volumes())?;
    Some(format!(
        "Data is not kept: there is no volume claim template named {name}, so a pod's data ends with the pod."
    ))
}

fn in_claims(ctx: &Context, component: &Component, definition: &ComponentDefinition) -> Vec<Wait> {
    let settings = &component.spec.settings;
    let sidecars =
        component.spec.sidecars.iter().filter_map(|sidecar| ctx.get::<SidecarDefinition>("", &sidecar.sidecar_def));
    let containers =
        pods::containers(&definition.spec.runtime).chain(sidecars.flat_map(|sidecar| &sidecar.spec.containers));
    let containers = containers.chain(settings.pod_spec.iter().flat_map(pods::containers));
    let mounted: Vec<&str> = containers.flat_map(pods::used_volumes).collect();
    let lacking = ephemeral_volumes(definition, settings);
    let remedy = match lacking.as_slice() {
        [] => "Remove it.".to_owned(),
        names => format!("Name it {}, or the data ends with each pod.", names.join(" or ")),
    };
    let mut found = Vec::new();
    for (field, claim) in claims(settings).filter(|(_, claim)| !mounted.contains(&claim.name.as_str())) {
        let message = format!("no container mounts the volume claim template {}", claim.name);
        found.push(mistake(component, message, &remedy).at(format!("{field}.name")));
    }
    let has_only_other_volumes =
        found.is_empty() && settings.has_volumes() && pods::has_driver(&definition.spec.runtime);
    if let Some(name) = lacking.first().filter(|_| has_only_other_volumes) {
        let message = format!("it has volume claim templates, but none for its data, which is in the volume {name}");
        found.push(mistake(component, message, &format!("Add one named {name}.")).at("volumeClaimTemplates"));
    }
    found
}

/// Every volume claim template, with the path of its field.
fn claims(settings: &ComponentSettings) -> impl Iterator<Item = (String, &ashlar_api::ClaimTemplate)> {
    let per_template = settings.instances.iter().enumerate();
    let per_template =
        per_template.map(|(index, template)| (format!("instances[{index}]."), &template.volume_claim_templates));
    [(String::new(), &settings.volume_claim_templates)].into_iter().chain(per_template).flat_map(|(parent, claims)| {
        claims.iter().enumerate().map(move |(index, claim)| (format!("{parent}volumeClaimTemplates[{index}]"), claim))
    })
}

fn in_amounts(component: &Component) -> Vec<Wait> {
    let settings = &component.spec.settings;
    let mut found = Vec::new();
    let too_small = |what: String, given: &Quantity, least: u64| {
        let bytes = quantity::whole(given).filter(|bytes| (1..least).contains(bytes))?;
        let message = format!("{what} is {}, which is at most {bytes} B", given.0);
        Some(mistake(component, message, "Write the size with its unit, such as 512Mi or 5Gi."))
    };
    let per_template = settings.instances.iter().enumerate();
    let per_template =
        per_template.map(|(index, template)| (format!("instances[{index}].resources"), &template.variation.resources));
    for (field, resources) in [("resources".to_owned(), &settings.resources)].into_iter().chain(per_template) {
        let Some(ResourceRequirements { limits, requests, .. }) = resources else { continue };
        for (side, amounts) in [("limit", limits), ("request", requests)] {
            for (name, given) in amounts.iter().flatten() {
                let what = format!("its {name} {side}");
                let wait = match name.as_str() {
                    "memory" if side == "limit" => too_small(what, given, MIN_MEMORY_LIMIT),
                    "memory" | "ephemeral-storage" => too_small(what, given, MIN_BYTES),
                    "cpu" => quantity::whole(given).filter(|cores| *cores > MAX_CORES).map(|cores| {
                        let message = format!("{what} is {}, which is {cores} cores", given.0);
                        mistake(component, message, "Write it like 500m or 2.")
                    }),
                    _ if name.contains('/') || name.starts_with("hugepages-") => None,
                    _ => Some(mistake(
                        component,
                        format!("a container has no resource named {name}"),
                        "Use cpu, memory or ephemeral-storage. A volume's size belongs in volumeClaimTemplates.",
                    )),
                };
                found.extend(wait.map(|wait| wait.at(format!("{field}.{side}s.{name}"))));
            }
        }
    }
    for (field, claim) in claims(settings) {
        let size = claim.spec.as_ref().and_then(|spec| spec.resources.as_ref()?.requests.as_ref()?.get("storage"));
        let wait = size.and_then(|size| too_small(format!("the size of volume {}", claim.name), size, MIN_BYTES));
        found.extend(wait.map(|wait| wait.at(format!("{field}.spec.resources.requests.storage"))));
    }
    for (index, volume) in settings.volumes.iter().enumerate() {
        let size = volume.empty_dir.as_ref().and_then(|empty_dir| empty_dir.size_limit.as_ref());
        let wait = size.and_then(|size| too_small(format!("the sizeLimit of volume {}", volume.name), size, MIN_BYTES));
        found.extend(wait.map(|wait| wait.at(format!("volumes[{index}].emptyDir.sizeLimit"))));
    }
    found
}

fn in_keys(component: &Component, definition: &ComponentDefinition) -> Vec<Wait> {
    let settings = &component.spec.settings;
    let key = component.key();
    let own = key_mistakes("ComponentSpec", Some(&settings.labels), Some(&settings.annotations));
    let mut found: Vec<Wait> = own.iter().map(|mistake| mistake.wait(&key, "")).collect();
    for (index, variation) in settings.instances.iter().map(|template| &template.variation).enumerate() {
        let own = key_mistakes("Pod", Some(&variation.labels), Some(&variation.annotations));
        found.extend(own.iter().map(|mistake| mistake.wait(&key, &format!("instances[{index}]."))));
    }
    for (field, claim) in claims(settings) {
        let own = key_mistakes("PersistentVolumeClaim", Some(&claim.labels), Some(&claim.annotations));
        found.extend(own.iter().map(|mistake| mistake.wait(&key, &format!("{field}."))));
    }
    if settings.annotations.contains_key(annotation::DURABILITY) && !definition.flag(annotation::FAILOVER) {
        found.push(ignored_durability(component).at("annotations"));
    }
    found
}

/// The mistake of setting a durability that the engine ignores. The user would believe that commits wait for a replica.
pub fn ignored_durability(object: &dyn AnyObject) -> Wait {
    let message = format!("the annotation {} does nothing for this engine", annotation::DURABILITY);
    object.key().invalid(message).with_remedy("Remove it. The engine's page says which writes can be lost.")
}

fn in_env(component: &Component, definition: &ComponentDefinition) -> Vec<Wait> {
    let settings = &component.spec.settings;
    let listed = definition.annotation(annotation::IGNORED_ENV);
    let is_ignored = |name: &str| listed.is_some_and(|listed| listed.split(',').any(|ignored| ignored.trim() == name));
    let per_template = settings.instances.iter().enumerate();
    let per_template =
        per_template.map(|(index, template)| (format!("instances[{index}].env"), &template.variation.env));
    let mut found = Vec::new();
    for (field, env) in [("env".to_owned(), &settings.env)].into_iter().chain(per_template) {
        for (index, variable) in env.iter().enumerate().filter(|(_, variable)| is_ignored(&variable.name)) {
            let message = format!("the variable {} is for the image's entrypoint, which does not run", variable.name);
            let remedy = "Remove it. Give a password in systemAccounts, and create databases and users with the \
                          engine's client, which `ashlar connect` opens.";
            found.push(mistake(component, message, remedy).at(format!("{field}[{index}]")));
        }
    }
    found
}

/// A message for each parameter that lets the engine use all of a pod's memory, or more.
pub fn oversized_parameters(
    definition: &ComponentDefinition,
    settings: &ComponentSettings,
    choices: &Choices,
) -> Vec<String> {
    let Some(limit) = settings.resources.as_ref().and_then(|resources| resources.limits.as_ref()?.get("memory")) else {
        return Vec::new();
    };
    let units = definition.annotation(annotation::MEMORY_PARAMETERS).and_then(|text| serde_json::from_str(text).ok());
    let units: BTreeMap<String, u64> = units.unwrap_or_default();
    let normalize = |name: &str| name.replace('-', "_").to_lowercase();
    let fault = |(name, unit): (String, u64)| {
        let value = choices.values.iter().rfind(|choice| normalize(&choice.key) == normalize(&name))?.value.as_ref()?;
        let is_too_much = bytes(value, unit)? >= quantity::whole(limit).filter(|limit| *limit > 0)?;
        is_too_much.then(|| format!("{name} is {value}, which does not fit into the memory limit of {}", limit.0))
    };
    units.into_iter().filter_map(fault).collect()
}

/// Parses a size as engines write it: `8G`, `'8GB'`, `100mb`, or a number of the parameter's own unit.
fn bytes(text: &str, unit: u64) -> Option<u64> {
    let text = text.trim_matches(['\'', '"']).to_lowercase();
    let (number, suffix) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let power = ["", "k", "m", "g", "t"].iter().position(|prefix| *prefix == suffix.trim().trim_end_matches('b'))?;
    Some(number.parse::<u64>().ok()?.saturating_mul(if suffix.is_empty() { unit } else { 1 << (10 * power) }))
}
