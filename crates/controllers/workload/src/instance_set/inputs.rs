//! What a pod was made from. Pods are compared by this record alone, so nothing that the operator, a webhook or a
//! default adds to them can cause a restart.

use std::collections::BTreeMap;

use ashlar_api::{InstanceSet, Reason, Wait, keys::annotation};
use ashlar_kinds::{AnyObject, Key, Kind, json_of};
use ashlar_runtime::{Context, digest::digest};
use ashlar_shared::{accounts, pods};
use k8s_openapi::api::core::v1::{Pod, Secret, ServiceAccount};
use serde::{Deserialize, Serialize};

use super::template::{Template, claim_name};

/// Each field is a digest. An empty one is not known, and differs from nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Inputs {
    /// Everything that cannot change in place.
    pub spec: String,
    /// As `spec`, without CPU and memory, which a resize can change.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub shape: String,
    pub images: String,
    pub files: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub credentials: String,
    /// Names the authority that keyed `credentials`. Digests under different keys cannot be compared.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub key: String,
    /// The ServiceAccount, whose tokens become invalid when it is deleted.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub token: String,
    /// The containers that an update in place is replacing.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub replacing: Vec<String>,
}

/// Why a pod is out of date.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
pub enum Change {
    #[strum(to_string = "its spec has changed")]
    Spec,
    #[strum(to_string = "its configuration has changed")]
    Files,
    #[strum(to_string = "a parameter cannot be changed or taken back while it runs")]
    Parameters,
    #[strum(to_string = "a password that it uses has changed")]
    Credentials,
    #[strum(to_string = "its ServiceAccount was replaced, which ended its token")]
    Token,
    #[strum(to_string = "its image has changed")]
    Images,
}

impl Inputs {
    pub fn of(pod: &Pod) -> Self {
        pod.annotation(annotation::INPUTS).and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }

    pub fn text(&self) -> String {
        json_of(self).to_string()
    }

    pub fn revision(&self) -> String {
        digest(&(&self.spec, &self.files))
    }

    /// The most disruptive difference from `old`. It is `Images` only if nothing else has changed.
    pub fn change_since(&self, old: &Self) -> Option<Change> {
        let differs = |new: &str, old: &str| !new.is_empty() && !old.is_empty() && new != old;
        [
            (Change::Spec, differs(&self.spec, &old.spec)),
            (Change::Files, differs(&self.files, &old.files)),
            (Change::Credentials, self.key == old.key && differs(&self.credentials, &old.credentials)),
            (Change::Token, differs(&self.token, &old.token)),
            (Change::Images, differs(&self.images, &old.images)),
        ]
        .into_iter()
        .find_map(|(change, holds)| holds.then_some(change))
    }

    /// `old` with its unknown fields taken from `self`, so that the next change to them is noticed.
    pub fn complete(&self, old: &Self) -> Self {
        let known = |old: &String, new: &String| if old.is_empty() { new } else { old }.clone();
        let keyed = if self.key == old.key || self.key.is_empty() { old } else { self };
        Self {
            spec: known(&old.spec, &self.spec),
            shape: if old.spec == self.spec { known(&old.shape, &self.shape) } else { old.shape.clone() },
            images: known(&old.images, &self.images),
            files: known(&old.files, &self.files),
            credentials: keyed.credentials.clone(),
            key: keyed.key.clone(),
            token: known(&old.token, &self.token),
            replacing: old.replacing.clone(),
        }
    }
}

/// The values of the set's `credentialVars`.
pub fn credentials(ctx: &Context, set: &InstanceSet) -> Result<BTreeMap<String, String>, Wait> {
    let first = set.spec.template.spec.iter().flat_map(|spec| spec.containers.first());
    let mut values = BTreeMap::new();
    for variable in first
        .flat_map(|container| container.env.iter().flatten())
        .filter(|variable| set.spec.credential_vars.contains(&variable.name))
    {
        if let Some(source) = variable.value_from.as_ref().and_then(|source| source.secret_key_ref.as_ref()) {
            let secret = ctx.get::<Secret>(set.namespace(), &source.name);
            let secret = secret.ok_or_else(|| absence(set, &Key::new(Kind::Secret, set.namespace(), &source.name)))?;
            values.insert(variable.name.clone(), accounts::require_text(secret, &source.key)?.to_owned());
        }
    }
    Ok(values)
}

/// The wait for an object that pods need. Ours are named after the set, and appear without the user's help.
pub fn absence(set: &InstanceSet, key: &Key) -> Wait {
    let is_ours = key.name.trim_start_matches("kb-").starts_with(set.name());
    if is_ours { key.wait(Reason::MissingValue, "it does not exist yet, and pods need it") } else { key.missing() }
}

/// The inputs of a pod that is created now, for each instance template.
pub fn by_template<'a>(
    ctx: &Context,
    set: &InstanceSet,
    templates: &BTreeMap<&'a str, Template>,
    credentials: Option<&BTreeMap<String, String>>,
) -> BTreeMap<&'a str, Inputs> {
    let restarting = set.spec.configs.iter().filter(|config| config.restart);
    let mut common = Inputs {
        files: digest(&restarting.map(|config| (&config.name, &config.config_hash)).collect::<Vec<_>>()),
        ..Default::default()
    };
    let reloads = set.spec.agent.as_ref().is_some_and(|agent| agent.reloads_credentials);
    if let Some(credentials) = credentials.filter(|credentials| !reloads && !credentials.is_empty()) {
        let authority = &ctx.settings().authority;
        common.credentials = authority.fingerprint(credentials);
        common.key = authority.fingerprint(&());
    }
    if set.spec.uses_service_account_token {
        let name = set.spec.template.spec.as_ref().and_then(|spec| spec.service_account_name.as_deref());
        let account = ctx.get::<ServiceAccount>(set.namespace(), name.unwrap_or("default"));
        common.token = account.map(|account| digest(&account.uid())).unwrap_or_default();
    }
    let inputs = |template: &Template| {
        let mut spec = template.spec.clone();
        let images: Vec<_> = spec.containers.iter_mut().map(|container| container.image.take()).collect();
        spec.tolerations = None;
        spec.active_deadline_seconds = None;
        let mut claims: Vec<&str> = template.claims.iter().map(claim_name).collect();
        claims.sort_unstable();
        let restart = template.annotations.get(annotation::RESTART);
        let whole = digest(&(&spec, &claims, restart));
        for resources in spec.containers.iter_mut().flat_map(|container| &mut container.resources) {
            let sides = resources.limits.iter_mut().chain(&mut resources.requests);
            sides.for_each(|amounts| amounts.retain(|name, _| name != "cpu" && name != "memory"));
        }
        let shape = if set.spec.resizable.is_empty() { String::new() } else { digest(&(spec, claims, restart)) };
        Inputs { spec: whole, shape, images: digest(&images), ..common.clone() }
    };
    templates.iter().map(|(name, template)| (*name, inputs(template))).collect()
}

/// Whether a container that an update in place replaces still runs. The pod stays ready until the kubelet acts.
pub fn is_replacing(pod: &Pod) -> bool {
    let old = Inputs::of(pod).replacing;
    pods::statuses(pod).any(|status| status.container_id.as_ref().is_some_and(|id| old.contains(id)))
}
