//! Renders a BackupRepo and its StorageProvider into what a worker needs to reach the store.

use ashlar_api::{
    Reason, Wait,
    backup::{AccessMethod, BackupPolicy, BackupRepo, RepoPhase, StorageProvider},
    keys::{annotation, label},
};
use ashlar_kinds::{AnyObject, Key, Kind, Labels, labels};
use ashlar_protocol::backup::SETTINGS_FILE;
use ashlar_runtime::Context;
use ashlar_shared::{accounts, index, truncate::truncate};
use k8s_openapi::{
    api::core::v1::{PersistentVolumeClaim, PersistentVolumeClaimSpec, Secret},
    apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::ObjectMeta, util::intstr::IntOrString},
};
use serde_json::{Value, json};

use super::{Tenants, volumes};
use crate::definitions::check_path;

/// Parameters that every provider takes.
const AUTHORITY: &str = "caCert";
const ACCOUNT: &str = "serviceAccountName";
const PATH_STYLE: &str = "forcePathStyle";
/// The name that AWS's libraries and Velero have for it.
const PATH_STYLE_ALIAS: &str = "s3ForcePathStyle";
const DEFAULT_CAPACITY: &str = "100Gi";
pub const AUTHORITY_FILE: &str = "authority.pem";

/// How workers reach the store of one BackupRepo.
#[derive(Clone)]
pub struct Access<'a> {
    pub repo: &'a BackupRepo,
    /// The configuration files, by name. They contain the store's keys.
    pub files: Labels,
    pub tenants: Tenants,
    /// Set if the store is a volume.
    pub claim: Option<PersistentVolumeClaimSpec>,
    /// Set if the store authenticates workers by their ServiceAccount.
    pub account: Option<String>,
    /// The BackupRepo's parameters that the provider does not know.
    pub unused: Vec<String>,
}

impl<'a> Access<'a> {
    /// Waits until the BackupRepo has passed its check.
    pub fn ready(ctx: &Context<'a>, name: &str) -> Result<Self, Wait> {
        let repo = ctx.require::<BackupRepo>("", name)?;
        match repo.status.as_ref() {
            Some(status) if matches!(status.phase, Some(RepoPhase::Ready | RepoPhase::Deleting)) => Self::of(ctx, repo),
            Some(status) if status.phase == Some(RepoPhase::Failed) => {
                Err(repo.key().wait(Reason::RepositoryUnusable, &status.message))
            }
            _ => Err(repo.key().wait(Reason::Predecessor, "it is being checked")),
        }
    }

    /// The name of the policy's BackupRepo, or else of the default one.
    pub fn name_for(ctx: &Context<'a>, policy: &'a BackupPolicy) -> Result<&'a str, Wait> {
        if !policy.spec.backup_repo_name.is_empty() {
            return Ok(&policy.spec.backup_repo_name);
        }
        let mut repos = ctx.list::<BackupRepo>(&index::cluster_wide());
        repos.retain(|repo| is_default(repo) && !repo.is_terminating());
        let names = Vec::from_iter(repos.iter().map(|repo| repo.name()));
        let message = match names[..] {
            [only] => return Ok(only),
            [] => "it names no BackupRepo, and none is the default".into(),
            _ => format!("it names no BackupRepo, and {} are all the default", names.join(", ")),
        };
        let remedy = format!("Annotate exactly one with {}=true.", annotation::DEFAULT_REPO);
        Err(policy.key().wait(Reason::MissingObject, message).with_remedy(remedy))
    }

    /// Does not wait for the BackupRepo's check.
    pub fn of(ctx: &Context<'a>, repo: &'a BackupRepo) -> Result<Self, Wait> {
        check_path(&repo.spec.path_prefix)
            .map_err(|error| repo.key().invalid(error.to_string()).at("spec.pathPrefix"))?;
        let provider = ctx.require::<StorageProvider>("", &repo.spec.storage_provider_ref).map_err(|wait| {
            let known =
                Vec::from_iter(ctx.names(Kind::StorageProvider, &index::cluster_wide()).map(|key| key.name.as_str()));
            Wait { message: format!("{}; there are {}", wait.message, known.join(", ")), ..wait }
        })?;
        let (mut parameters, unused) = parameters(ctx, repo, provider)?;
        let authority = parameters.remove(AUTHORITY).filter(|pem| !pem.is_empty());
        let account = parameters.get(ACCOUNT).filter(|name| !name.is_empty()).cloned();
        // A line break in a value would inject another setting.
        for value in parameters.values_mut() {
            *value = value.replace(['\r', '\n'], " ");
        }
        let render = |name, template| {
            let data = json!({"Parameters": parameters, "GeneratedStorageClassName": ""});
            ashlar_config::render_objects(name, template, &data)
                .map_err(|error| provider.key().wait(Reason::TemplateFailed, error.to_string()))
        };
        let tool = &provider.spec.datasafed_config_template;
        let volume = &provider.spec.persistent_volume_claim_template;
        let is_mountable = !volume.is_empty() && provider.spec.storage_class_template.is_empty();
        let tenants = Tenants::of(ctx, repo);
        let mut access = Self { repo, tenants, files: Labels::new(), claim: None, account, unused };
        if is_mountable && (tool.is_empty() || repo.spec.access_method == AccessMethod::Mount) {
            let claim = serde_saphyr::from_str::<Value>(&render("persistentVolumeClaimTemplate", volume)?);
            let claim = claim.ok().and_then(|claim| serde_json::from_value(claim["spec"].clone()).ok());
            let claim =
                claim.ok_or_else(|| provider.key().invalid("its template does not give the spec of a claim"))?;
            access.claim = Some(with_defaults(claim, repo));
        } else if tool.is_empty() {
            let wait = provider.key().wait(Reason::Unsupported, "it needs a StorageClass to be made for it");
            return Err(wait.with_remedy("Create the class, and use the provider pvc."));
        } else {
            let mut settings = render("datasafedConfigTemplate", tool)?;
            if let Some(pem) = authority {
                settings += &format!("\nca_cert = {}/{AUTHORITY_FILE}\n", ashlar_protocol::backup::FILES_DIR);
                access.files.insert(AUTHORITY_FILE.into(), pem);
            }
            access.files.insert(SETTINGS_FILE.into(), settings);
        }
        Ok(access)
    }

    /// A value that changes with the settings and reveals nothing about them.
    pub fn fingerprint(&self, ctx: &Context) -> String {
        let prefix = &self.repo.spec.path_prefix;
        let direct = &self.tenants.direct;
        // A recreated BackupRepo has another gateway, or other PVCs.
        let uid = self.repo.uid();
        ctx.settings().authority.fingerprint(&(&self.files, &self.claim, &self.account, prefix, direct, uid))
    }

    /// Whether the workers of this namespace reach the store without the gateway.
    pub fn is_direct(&self, ctx: &Context, namespace: &str) -> bool {
        self.claim.is_some() || namespace == ctx.settings().namespace || self.tenants.has_keys(namespace)
    }

    /// The name of the PVC in each namespace. Empty if the store is not a volume.
    pub fn claim_name(&self) -> String {
        self.claim
            .as_ref()
            .map(|_| format!("pvc-{}-{:.6}", truncate(self.repo.name(), 50), self.repo.uid()))
            .unwrap_or_default()
    }

    /// Creates the namespace's PVC if the store is a volume, and returns its name. The PVC has no owner, because it
    /// holds backups.
    pub fn claim_in(&self, ctx: &mut Context, namespace: &str) -> Result<Option<String>, Wait> {
        let Some(spec) = &self.claim else { return Ok(None) };
        let key = Key::new(Kind::PersistentVolumeClaim, namespace, &self.claim_name());
        match ctx.get_any(&key) {
            Some(claim) if claim.is_terminating() => Err(ashlar_shared::deletion::terminating(claim)),
            Some(_) => Ok(Some(key.name)),
            None => {
                let own = labels([(label::MANAGED_BY, label::MANAGER), (label::BACKUP_REPO, self.repo.name())]);
                let retained = volumes::retained_for(ctx, self.repo, namespace, &key.name).map(String::from);
                let spec =
                    PersistentVolumeClaimSpec { volume_name: spec.volume_name.clone().or(retained), ..spec.clone() };
                let name = Some(key.name.clone());
                let namespace = Some(namespace.into());
                let metadata = ObjectMeta { name, namespace, labels: Some(own), ..Default::default() };
                ctx.create(&PersistentVolumeClaim { metadata, spec: Some(spec), status: None }, None);
                Err(key.wait(Reason::Reconciling, "it is being created"))
            }
        }
    }
}

pub fn is_default(repo: &BackupRepo) -> bool {
    repo.flag(annotation::DEFAULT_REPO)
}

/// Merges the schema's defaults, the BackupRepo's config and its Secret, in that order. Also returns the unknown names.
fn parameters(ctx: &Context, repo: &BackupRepo, provider: &StorageProvider) -> Result<(Labels, Vec<String>), Wait> {
    let schema =
        provider.spec.parameters_schema.as_ref().and_then(|schema| schema.schema.open_api.clone()).unwrap_or_default();
    let default = |property: &Value| match &property["default"] {
        Value::Null => String::new(),
        value => value.as_str().map_or(value.to_string(), String::from),
    };
    let known = schema["properties"].as_object().into_iter().flatten();
    let mut all: Labels = known.map(|(name, property)| (name.clone(), default(property))).collect();
    all.extend([AUTHORITY, ACCOUNT].map(|name| (name.into(), String::new())));
    let mut given = repo.spec.config.clone();
    if let Some(source) = &repo.spec.credential {
        let namespace =
            source.namespace.as_deref().filter(|namespace| !namespace.is_empty()).unwrap_or(&ctx.settings().namespace);
        let secret = ctx.require::<Secret>(namespace, source.name.as_deref().unwrap_or_default())?;
        for key in secret.data.iter().flat_map(|data| data.keys()) {
            given.insert(key.clone(), accounts::require_text(secret, key)?.into());
        }
    }
    if all.contains_key(PATH_STYLE) && !all.contains_key(PATH_STYLE_ALIAS) && !given.contains_key(PATH_STYLE) {
        let value = given.remove(PATH_STYLE_ALIAS);
        given.extend(value.map(|value| (PATH_STYLE.into(), value)));
    }
    let unused = given.keys().filter(|name| !schema.is_null() && !all.contains_key(*name)).cloned().collect();
    let trimmed = given.into_iter().map(|(name, value)| (name, value.trim_start_matches('\u{feff}').trim().to_owned()));
    all.extend(trimmed.filter(|(_, value)| !value.is_empty()));
    let mut required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    match required.find(|name| all.get(*name).is_none_or(String::is_empty)) {
        Some(name) => {
            Err(repo.key().invalid(format!("provider {} needs {name}, in config or in the Secret", provider.name())))
        }
        None => Ok((all, unused)),
    }
}

fn with_defaults(mut claim: PersistentVolumeClaimSpec, repo: &BackupRepo) -> PersistentVolumeClaimSpec {
    let capacity = repo.spec.volume_capacity.as_ref().map(|capacity| match capacity {
        IntOrString::Int(bytes) => bytes.to_string(),
        IntOrString::String(text) => text.clone(),
    });
    let requests = claim.resources.get_or_insert_default().requests.get_or_insert_default();
    requests.entry("storage".into()).or_insert(Quantity(capacity.unwrap_or(DEFAULT_CAPACITY.into())));
    claim.storage_class_name.take_if(|name| name.is_empty());
    claim.access_modes.get_or_insert(vec!["ReadWriteOnce".into()]);
    claim
}
