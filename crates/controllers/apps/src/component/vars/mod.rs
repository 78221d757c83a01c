//! Resolves a definition's vars: sources first, then expressions, then `$(NAME)` references.

mod references;
mod siblings;
mod sources;

use std::collections::BTreeMap;

use ashlar_api::{Need, Reason, Wait, names};
use ashlar_kinds::{AnyObject, Labels};
use ashlar_runtime::Context;
use ashlar_shared::pods;
use k8s_openapi::{
    ByteString,
    api::core::v1::{ConfigMap, EnvVar, EnvVarSource, Secret, SecretKeySelector},
};

use super::ResolvedComponent;

/// Expansion may not grow a value beyond what a ConfigMap holds.
const MAX_VALUE_BYTES: usize = 1 << 20;

#[derive(Clone, PartialEq)]
enum Value {
    Text(String),
    /// The name of a Secret in the Component's namespace, and a key.
    Secret(String, String),
    /// A literal credential, which must stay out of ConfigMaps.
    Private(String),
}

/// Why a var has no value.
enum Unresolved {
    /// The var is optional, and is left out.
    Tolerated,
    /// There is no such object, which `optional: true` tolerates.
    Object(Wait),
    /// The Component has to wait, even if the var is optional.
    Blocked(Wait),
}

impl From<Wait> for Unresolved {
    fn from(wait: Wait) -> Self {
        Self::Blocked(wait)
    }
}

type Resolution = Result<Value, Unresolved>;

/// Returns the value. A missing value is tolerated if `need` is optional, and otherwise blocks with `absence`.
fn needed(need: Option<Need>, value: Option<Value>, absence: impl FnOnce() -> Wait) -> Resolution {
    value.ok_or_else(
        || if need == Some(Need::Optional) { Unresolved::Tolerated } else { Unresolved::Blocked(absence()) },
    )
}

/// The resolved vars, sorted by where they are stored.
#[derive(Default)]
pub struct Vars {
    /// The values that file templates can read.
    pub literals: Labels,
    /// The content of the env ConfigMap.
    shared: Labels,
    /// The content of the vars Secret.
    private: Labels,
    /// The env of each container. Credentials come first, so that the kubelet can expand them in the rest.
    pub inline: Vec<EnvVar>,
    pub credential_names: Vec<String>,
    /// The `subdomain` of the definition's pod, with its references expanded.
    pub subdomain: Option<String>,
}

pub fn resolve(ctx: &Context, resolved: &ResolvedComponent) -> Result<Vars, Wait> {
    let mut values: BTreeMap<String, Value> = BTreeMap::new();
    // Only text that the definition wrote is expanded. A value from any other source is used literally.
    let mut written = Vec::new();
    for var in resolved.vars() {
        match &var.value_from {
            Some(source) => {
                values.extend(sources::read(ctx, resolved, &var.name, source).map_err(|wait| match wait.reason {
                    Reason::Reconciling => wait,
                    _ => Wait { message: format!("{} (var {})", wait.message, var.name), ..wait },
                })?)
            }
            None => _ = values.insert(var.name.clone(), Value::Text(var.value.clone())),
        }
        if var.value_from.is_none() || var.expression.is_some() {
            written.push(&var.name);
        }
    }
    evaluate_expressions(resolved, &mut values)?;

    let mut vars = Vars::default();
    let mut deferred = Vec::new();
    for (name, value) in &values {
        let is_written = written.contains(&name);
        let alias = match value {
            Value::Text(text) if is_written => {
                text.strip_prefix("$(").and_then(|rest| values.get(rest.strip_suffix(')')?))
            }
            _ => None,
        };
        match alias.filter(|aliased| !matches!(aliased, Value::Text(_))).unwrap_or(value) {
            Value::Secret(secret, key) => vars.add_credential(name, secret, key),
            Value::Private(text) => {
                vars.private.insert(name.clone(), text.clone());
                vars.add_credential(name, &names::vars_secret(resolved.name()), name);
            }
            Value::Text(text) => {
                let text = if is_written { expand(text, &values) } else { Some(text.clone()) };
                let text = text.ok_or_else(|| resolved.invalid(format!("var {name} grows beyond 1 MiB")))?;
                if is_written && text.contains("$(") {
                    deferred.push(pods::literal(name, &text));
                } else {
                    vars.shared.insert(name.clone(), text.clone());
                }
                vars.literals.insert(name.clone(), text);
            }
        }
    }
    vars.inline.extend(deferred);
    vars.shared.extend(super::plugins::variable(resolved));
    vars.subdomain = resolved.defined.runtime.subdomain.as_ref().and_then(|name| expand(name, &values));
    Ok(vars)
}

fn evaluate_expressions(resolved: &ResolvedComponent, values: &mut BTreeMap<String, Value>) -> Result<(), Wait> {
    let as_data = |(name, value): (&String, &Value)| match value {
        Value::Text(text) => Some((name.replace('-', "_"), text.clone())),
        _ => None,
    };
    let mut data: Labels = values.iter().filter_map(as_data).collect();
    for (name, expression) in resolved.vars().filter_map(|var| Some((&var.name, var.expression.as_ref()?))) {
        if values.get(name).is_none_or(|value| matches!(value, Value::Text(_))) {
            let result = ashlar_config::render(&format!("of var {name}"), expression, &data).map_err(|error| {
                resolved
                    .definition
                    .key()
                    .wait(Reason::TemplateFailed, error.to_string())
                    .with_remedy("Correct the expression.")
            })?;
            data.insert(name.replace('-', "_"), result.clone());
            values.insert(name.clone(), Value::Text(result));
        }
    }
    Ok(())
}

/// Expands `$(NAME)` once, without recursion. `$$(NAME)` loses a `$`, and unknown or secret names are left for the
/// kubelet. None if the result is too large.
fn expand(text: &str, values: &BTreeMap<String, Value>) -> Option<String> {
    let mut result = String::new();
    let mut rest = text;
    while let Some((before, name, after)) =
        rest.split_once("$(").and_then(|(before, tail)| tail.split_once(')').map(|(name, after)| (before, name, after)))
    {
        match (before.strip_suffix('$'), values.get(name)) {
            (None, Some(Value::Text(value))) => result.extend([before, value]),
            (escaped, _) => result.extend([escaped.unwrap_or(before), "$(", name, ")"]),
        }
        rest = after;
        if result.len() > MAX_VALUE_BYTES {
            return None;
        }
    }
    Some(result + rest)
}

impl Vars {
    fn add_credential(&mut self, name: &str, secret: &str, key: &str) {
        let secret_key_ref = Some(SecretKeySelector { name: secret.into(), key: key.into(), optional: None });
        let value_from = Some(EnvVarSource { secret_key_ref, ..Default::default() });
        self.inline.push(EnvVar { name: name.into(), value: None, value_from });
        self.credential_names.push(name.into());
    }

    /// Writes the env ConfigMap, and the Secret if one is needed. Returns whether they hold these vars.
    pub fn store(&self, ctx: &mut Context, resolved: &ResolvedComponent) -> bool {
        let metadata = resolved.child(&names::env_config_map(resolved.name()));
        let mut stored =
            ctx.ensure(ConfigMap { metadata, data: Some(self.shared.clone()), ..Default::default() }).map(drop);
        if !self.private.is_empty() {
            let data = self.private.iter().map(|(name, text)| (name.clone(), ByteString(text.clone().into())));
            let metadata = resolved.child(&names::vars_secret(resolved.name()));
            stored = ctx.ensure(Secret { metadata, data: Some(data.collect()), ..Default::default() }).and(stored);
        }
        ctx.attempt(stored).is_some()
    }
}
