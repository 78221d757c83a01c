//! The environment variables of a custom action. A value from a Secret stays a reference to the Secret.

use ashlar_api::{
    Reason, Wait,
    keys::label,
    names,
    operations::{CustomParameter, KeySelector},
    ops_definition::{ExtractedVar, OpsAction},
};
use ashlar_kinds::{AnyObject, Labels, json_of};
use ashlar_runtime::Context;
use ashlar_shared::accounts::{self, PASSWORD, USERNAME};
use k8s_openapi::api::core::v1::{
    ConfigMap, ConfigMapKeySelector, EnvVar, EnvVarSource, Pod, Secret, SecretKeySelector, Service,
};

use super::CustomJob;

/// A variable whose value arrives unchanged: `$` is doubled, because the kubelet expands variables.
fn text(name: &str, value: &str) -> EnvVar {
    ashlar_shared::pods::literal(name, value.replace('$', "$$"))
}

fn from_secret(name: &str, secret: &str, key: &str, optional: bool) -> EnvVar {
    let secret_key_ref = Some(SecretKeySelector { name: secret.into(), key: key.into(), optional: Some(optional) });
    EnvVar { name: name.into(), value: None, value_from: Some(EnvVarSource { secret_key_ref, ..Default::default() }) }
}

fn from_config_map(name: &str, map: &str, key: &str, optional: bool) -> EnvVar {
    let config_map_key_ref = Some(ConfigMapKeySelector { name: map.into(), key: key.into(), optional: Some(optional) });
    EnvVar {
        name: name.into(),
        value: None,
        value_from: Some(EnvVarSource { config_map_key_ref, ..Default::default() }),
    }
}

pub fn all(ctx: &Context, job: &CustomJob, action: &OpsAction, target: Option<&Pod>) -> Result<Vec<EnvVar>, Wait> {
    let component = target
        .and_then(|pod| job.components.iter().copied().find(|component| component.name() == pod.label(label::SET)));
    let component = component.unwrap_or(job.first);
    let mut all = vec![
        text("KB_OPS_NAME", job.request.name()),
        text("KB_OPS_NAMESPACE", job.request.namespace()),
        text("KB_CLUSTER_NAME", &job.request.spec.cluster_name),
        text("KB_COMP_NAME", component.label(label::COMPONENT)),
        text("KB_CLUSTER_COMP_NAME", component.name()),
        text("KB_COMP_REPLICAS", &component.spec.settings.replicas.to_string()),
        text("KB_COMP_HEADLESS_SVC_NAME", &names::headless_service(component.name())),
    ];
    if let Some(info) = job.info {
        all.push(text("KB_COMP_SERVICE_VERSION", &component.spec.settings.service_version));
        if !info.account_name.is_empty() {
            let secret = names::account_secret(component.name(), &info.account_name);
            all.push(from_secret("KB_ACCOUNT_USERNAME", &secret, USERNAME, false));
            all.push(from_secret("KB_ACCOUNT_PASSWORD", &secret, PASSWORD, false));
        }
        if !info.service_name.is_empty() {
            let engine = ctx.require::<ashlar_api::ComponentDefinition>("", &component.spec.comp_def)?;
            let declared = engine.spec.services.iter().find(|service| service.name == info.service_name);
            let name =
                names::join(component.name(), declared.map_or(&info.service_name, |service| &service.service_name));
            let service = ctx.require::<Service>(component.namespace(), &name)?;
            all.push(text("KB_COMP_SVC_NAME", &name));
            for port in service.spec.iter().flat_map(|spec| spec.ports.iter().flatten()) {
                let name = port.name.clone().unwrap_or_default().to_uppercase().replace('-', "_");
                all.push(text(&format!("KB_COMP_SVC_PORT_{name}"), &port.port.to_string()));
            }
        }
    }
    if let Some(extractor) = job.extractor(action)
        && let Some(pod) = target
    {
        for var in &extractor.env {
            let missing =
                || pod.key().wait(Reason::MissingKey, format!("it has nothing for the variable {}", var.name));
            match extract(ctx, pod, var) {
                None if !var.optional => return Err(missing().with_remedy("Correct the OpsDefinition.")),
                found => all.extend(found),
            }
        }
    }
    let is_passed =
        |parameter: &&CustomParameter| action.parameters.is_empty() || action.parameters.contains(&parameter.name);
    all.extend(job.requested.parameters.iter().filter(is_passed).map(|CustomParameter { name, value, value_from }| {
        match value_from.as_ref().map(|source| (&source.secret_key_ref, &source.config_map_key_ref)) {
            Some((Some(KeySelector { key, name: secret, optional }), _)) => from_secret(name, secret, key, *optional),
            Some((_, Some(KeySelector { key, name: map, optional }))) => from_config_map(name, map, key, *optional),
            _ => text(name, value),
        }
    }));
    Ok(all)
}

fn extract(ctx: &Context, pod: &Pod, var: &ExtractedVar) -> Option<EnvVar> {
    let Some(source) = &var.value_from.env_ref else {
        return Some(text(&var.name, &field(pod, &var.value_from.field_path.as_ref()?.field_path)?));
    };
    let mut containers = pod.spec.as_ref()?.containers.iter();
    let container =
        containers.find(|container| ["", &container.name].contains(&source.target_container_name.as_str()))?;
    if let Some(own) = container.env.iter().flatten().rfind(|variable| variable.name == source.env_name) {
        return Some(match own.value_from.as_ref().and_then(|source| source.field_ref.as_ref()) {
            Some(reference) => text(&var.name, &field(pod, &reference.field_path)?),
            None => EnvVar { name: var.name.clone(), ..own.clone() },
        });
    }
    container.env_from.iter().flatten().rev().find_map(|from| {
        let key = source.env_name.strip_prefix(from.prefix.as_deref().unwrap_or_default())?;
        if let Some(secret) = &from.secret_ref {
            return accounts::text(ctx.get(pod.namespace(), &secret.name)?, key)
                .map(|_| from_secret(&var.name, &secret.name, key, false));
        }
        let map = ctx.get::<ConfigMap>(pod.namespace(), &from.config_map_ref.as_ref()?.name)?;
        Some(text(&var.name, map.data.as_ref()?.get(key)?))
    })
}

/// Reads a field of the pod by a path such as `status.podIP` or `metadata.labels['a.b/c']`.
fn field(pod: &Pod, path: &str) -> Option<String> {
    let (dotted, last) = path.split_once("['").map_or((path, None), |(dotted, last)| (dotted, last.strip_suffix("']")));
    let json = json_of(pod);
    let value =
        dotted.split('.').filter(|step| !step.is_empty()).chain(last).try_fold(&json, |value, step| value.get(step))?;
    Some(value.as_str().map_or_else(|| value.to_string(), String::from))
}

/// Looks up the variables' references, for a command that no kubelet starts.
pub fn resolved(ctx: &Context, job: &CustomJob, variables: Vec<EnvVar>) -> Result<Labels, Wait> {
    let namespace = job.request.namespace();
    let mut all = Labels::new();
    for EnvVar { name, value, value_from } in variables {
        let source = value_from.unwrap_or_default();
        let (found, optional) = match (source.secret_key_ref, source.config_map_key_ref) {
            (Some(selector), _) => {
                let secret = ctx.require::<Secret>(namespace, &selector.name);
                (
                    secret.and_then(|secret| accounts::require_text(secret, &selector.key).map(String::from)),
                    selector.optional,
                )
            }
            (_, Some(selector)) => {
                let read = |map: &ConfigMap| {
                    map.data
                        .as_ref()
                        .and_then(|data| data.get(&selector.key).cloned())
                        .ok_or_else(|| accounts::missing_key(map, &selector.key))
                };
                (ctx.require(namespace, &selector.name).and_then(read), selector.optional)
            }
            _ => (Ok(value.unwrap_or_default().replace("$$", "$")), None),
        };
        if found.is_ok() || optional != Some(true) {
            all.insert(name, found?);
        }
    }
    Ok(all)
}

/// Replaces `$(NAME)` for parameters with literal values. Values from Secrets are kept off command lines.
pub fn expand(word: &str, job: &CustomJob) -> String {
    let mut parts = word.split("$(");
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |done, part| {
        let literal = |name: &str| {
            job.requested.parameters.iter().find(|parameter| parameter.name == name && parameter.value_from.is_none())
        };
        match part.split_once(')').and_then(|(name, rest)| Some((literal(name)?, rest))) {
            Some((parameter, rest)) => done + &parameter.value + rest,
            None => done + "$(" + part,
        }
    })
}
