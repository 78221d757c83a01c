//! Validation of a ComponentDefinition, and the ClusterRole for its pods.

use std::collections::{BTreeMap, BTreeSet};

use ashlar_api::{
    ComponentDefinition, ComponentDefinitionSpec, ComponentDefinitionStatus,
    keys::{annotation, finalizer, label},
    names,
};
use ashlar_kinds::{AnyObject, Kind, json_of, labels};
use ashlar_runtime::{Context, digest::digest};
use ashlar_shared::{action, precondition::Precondition, versions};
use k8s_openapi::api::rbac::v1::ClusterRole;

use super::{Invalid, distinct, first_user, protect, require, status};

/// The fields that may change under a running Component.
const MUTABLE: [&str; 10] = [
    "plugins",
    "agentRevisions",
    "clients",
    "provider",
    "description",
    "exporter",
    "minReadySeconds",
    "podManagementPolicy",
    "podUpdatePolicy",
    "podUpgradePolicy",
];

pub fn component_definition(ctx: &mut Context, definition: &ComponentDefinition) {
    let mut remark = protect(ctx, definition, finalizer::COMPONENT_DEFINITION, Kind::Component);
    let accepted = definition.status.as_ref().map(|status| status.accepted.clone()).unwrap_or_default();
    let current = digests(&definition.spec);
    let verdict = upgrade_paths(definition)
        .and(check(&definition.spec))
        .and_then(|()| check_unchanged(ctx, definition, &accepted, &current));

    let rules = &definition.spec.policy_rules;
    if !rules.is_empty() {
        ctx.repair_only = verdict.is_err();
        let metadata =
            definition.child(&names::cluster_role(definition.name()), labels([(label::MANAGED_BY, label::MANAGER)]));
        // Rules that were not accepted are granted to nobody.
        if verdict.is_ok() || accepted.get("policyRules") == current.get("policyRules") {
            ctx.apply(ClusterRole { metadata, rules: Some(rules.clone()), aggregation_rule: None });
        }
    }
    if let Some(wait) = ctx.waits().first() {
        remark = wait.to_string();
    }
    let accepted = if verdict.is_ok() { current } else { accepted };
    let new = ComponentDefinitionStatus { common: status(definition, verdict, remark), accepted };
    ctx.report(definition, definition.status.as_ref(), &new, Vec::new());
}

/// A digest of each field that must not change while the definition is in use.
fn digests(spec: &ComponentDefinitionSpec) -> BTreeMap<String, String> {
    let json = json_of(spec);
    let fields = json.as_object().into_iter().flatten().filter(|(name, _)| !MUTABLE.contains(&name.as_str()));
    fields.map(|(name, value)| (name.clone(), digest(value))).collect()
}

fn check_unchanged(
    ctx: &Context,
    definition: &ComponentDefinition,
    accepted: &BTreeMap<String, String>,
    current: &BTreeMap<String, String>,
) -> Result<(), Invalid> {
    if accepted.is_empty() || accepted == current || definition.annotation(annotation::SKIP_IMMUTABLE_CHECK).is_some() {
        return Ok(());
    }
    let Some(user) = first_user(ctx, definition, Kind::Component) else { return Ok(()) };
    let fields = accepted.keys().chain(current.keys()).filter(|field| accepted.get(*field) != current.get(*field));
    let changed = Vec::from_iter(fields.map(String::as_str).collect::<BTreeSet<_>>()).join(", ");
    Err(Invalid::new(format!(
        "{changed} changed while {user} uses the definition; undo that, give the new definition a new name, \
         or annotate it with {}=true",
        annotation::SKIP_IMMUTABLE_CHECK
    )))
}

fn check(spec: &ComponentDefinitionSpec) -> Result<(), Invalid> {
    require(!spec.runtime.containers.is_empty(), || "runtime has no container".into())?;
    distinct("vars", spec.vars.iter().map(|var| &var.name))?;
    distinct("roles", spec.roles.iter().map(|role| &role.name))?;
    distinct("services", spec.services.iter().map(|service| &service.name))?;
    distinct("services' serviceNames", spec.services.iter().map(|service| &service.service_name))?;
    distinct("accounts", spec.system_accounts.iter().map(|account| &account.name))?;
    distinct("configs and scripts", spec.configs.iter().chain(&spec.scripts).map(|template| &template.name))?;
    for var in &spec.vars {
        let expression = var.expression.as_deref().unwrap_or_default();
        ashlar_config::check(&format!("of var {}", var.name), expression)
            .map_err(|error| Invalid::new(error.to_string()))?;
    }
    for service in &spec.services {
        let role = &service.role_selector;
        let is_known = role.is_empty() || spec.roles.iter().any(|known| known.name.eq_ignore_ascii_case(role));
        require(is_known, || format!("service {} selects the unknown role {role}", service.name))?;
    }
    for accepted in
        spec.service_ref_declarations.iter().flat_map(|declaration| &declaration.service_ref_declaration_specs)
    {
        let version = &accepted.service_version;
        require(versions::compile(version).is_ok(), || format!("{version:?} is not a regular expression"))?;
    }
    let is_ordered = spec.replicas_limit.as_ref().is_none_or(|limit| limit.min_replicas <= limit.max_replicas);
    require(is_ordered, || "minReplicas is above maxReplicas".into())?;
    check_actions(spec)
}

fn check_actions(spec: &ComponentDefinitionSpec) -> Result<(), Invalid> {
    let actions = spec.lifecycle_actions.clone().unwrap_or_default();
    for account in spec.system_accounts.iter().filter(|account| !account.init_account) {
        let has_statement = account.statement.as_ref().is_some_and(|statement| !statement.create.is_empty());
        require(has_statement && actions.account_provision.is_some(), || {
            format!("account {} needs a create statement and the accountProvision action, or initAccount", account.name)
        })?;
    }
    for (name, action) in actions.all() {
        action::translate(action, &spec.runtime).map_err(|fault| Invalid::new(format!("action {name}: {fault}")))?;
        Precondition::of(action).map_err(|fault| Invalid::new(format!("action {name}: {fault}")))?;
    }
    let commands = || actions.all().filter_map(|(_, action)| action.exec.as_ref());
    let images: BTreeSet<_> = commands().map(|exec| &exec.image).filter(|image| !image.is_empty()).collect();
    require(images.len() <= 1, || format!("actions share one container, so they cannot have the images {images:?}"))?;
    commands().map(|exec| &exec.container).filter(|name| !name.is_empty()).try_for_each(|name| {
        let exists = spec.runtime.containers.iter().any(|container| container.name == *name);
        require(exists, || format!("an action names the unknown container {name}"))
    })
}

/// For each series of versions, the series that it can be upgraded to.
pub type UpgradePaths = BTreeMap<String, Vec<String>>;

/// Reads the definition's annotation of upgrade paths. None if it has no such annotation.
pub fn upgrade_paths(definition: &dyn AnyObject) -> Result<Option<UpgradePaths>, Invalid> {
    let paths = definition.annotation(annotation::UPGRADE_PATHS).map(serde_json::from_str).transpose();
    paths.map_err(|error| Invalid::new(format!("the annotation {} cannot be read: {error}", annotation::UPGRADE_PATHS)))
}
