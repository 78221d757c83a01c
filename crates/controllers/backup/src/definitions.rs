//! Validates ActionSets, BackupPolicyTemplates and BackupPolicies, and looks up their methods.

use std::sync::LazyLock;

use ashlar_api::{
    ComponentDefinition, Reason, Wait,
    backup::{ActionSet, Backup, BackupMethod, BackupPolicy, BackupPolicyTemplate, MethodBasics, TemplateStatus},
    legacy::successors,
    operations::NamedValue,
};
use ashlar_config::Schema;
use ashlar_kinds::{AnyObject, Kind};
use ashlar_protocol::pod::{AGENT_PATH, IMAGE_AGENT_PATH};
use ashlar_runtime::Context;
use ashlar_shared::{
    index, pods,
    validate::{Invalid, distinct, status, usable},
    versions::Pattern,
};

pub fn reconcile_action_set(ctx: &mut Context, set: &ActionSet) {
    let open_api = set.spec.parameters_schema.as_ref().and_then(|schema| schema.open_api.as_ref());
    let declared = set.spec.backup.iter().flat_map(|steps| &steps.with_parameters);
    let mut declared = declared.chain(set.spec.restore.iter().flat_map(|steps| &steps.with_parameters));
    let unknown = declared.find(|name| open_api.is_none_or(|schema| schema["properties"][name].is_null()));
    let validation =
        unknown.map_or(Ok(()), |name| Err(Invalid::new(format!("its parametersSchema lacks the parameter {name}"))));
    ctx.report(set, set.status.as_ref(), &status(set, validation, String::new()), Vec::new());
}

/// Validates the template, and lists the ComponentDefinitions that it applies to.
pub fn reconcile_template(ctx: &mut Context, template: &BackupPolicyTemplate) {
    let patterns = Vec::from_iter(template.spec.comp_defs.iter().map(|text| Pattern::new(text)));
    let names = ctx.names(Kind::ComponentDefinition, &index::cluster_wide()).map(|key| key.name.clone());
    let methods = template.spec.backup_methods.iter().map(|method| &method.basics);
    // An add-on's definition may be named like a built-in one, and has no driver for a built-in method to talk to.
    let needs_driver =
        methods.clone().any(|method| ctx.get::<ActionSet>("", &method.action_set_name).is_some_and(is_built_in));
    let has_driver = |name: &str| {
        ctx.get::<ComponentDefinition>("", name).is_some_and(|definition| pods::has_driver(&definition.spec.runtime))
    };
    let matches =
        |name: &String| patterns.iter().any(|pattern| pattern.matches(name)) && (!needs_driver || has_driver(name));
    let matched_comp_defs = names.filter(matches).collect();
    let mut sets = methods.clone().map(|method| &method.action_set_name).filter(|name| !name.is_empty());
    let missing = sets.find(|name| ctx.get::<ActionSet>("", name).is_none());
    let remark = missing.map(|name| format!("ActionSet {name} does not exist")).unwrap_or_default();
    let common = status(template, distinct("methods", methods.map(|method| &method.name)), remark);
    ctx.report(template, template.status.as_ref(), &TemplateStatus { common, matched_comp_defs }, Vec::new());
}

pub fn reconcile_policy(ctx: &mut Context, policy: &BackupPolicy) {
    ctx.report(policy, policy.status.as_ref(), &status(policy, check_policy(policy), String::new()), Vec::new());
}

pub fn check_policy(policy: &BackupPolicy) -> Result<(), Invalid> {
    if policy.spec.use_kopia {
        return Err(Invalid::new("useKopia is not supported"));
    }
    check_path(&policy.spec.path_prefix).map_err(|error| Invalid::new(error.to_string()))?;
    let mut targets =
        policy.spec.targets.iter().chain(policy.spec.backup_methods.iter().flat_map(|method| &method.targets));
    targets.try_for_each(|target| check_path(&target.name)).map_err(|error| Invalid::new(error.to_string()))?;
    distinct("targets", policy.spec.targets.iter().map(|target| &target.name))?;
    distinct("methods", policy.spec.backup_methods.iter().map(|method| &method.basics.name))
}

#[derive(Debug, thiserror::Error)]
#[error("the path {0:?} may hold only letters, digits and /-_.=@+, and no . or .. as a part")]
pub struct InvalidPath(String);

/// Refuses a path in a repository that could leave its folder or be expanded.
pub fn check_path(path: &str) -> Result<(), InvalidPath> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "/-_.=@+".contains(c);
    if path.chars().all(is_plain) && path.split('/').all(|part| part != ".." && part != ".") {
        Ok(())
    } else {
        Err(InvalidPath(path.into()))
    }
}

/// Whether Ashlar can run the method: it names an ActionSet or takes volume snapshots.
pub fn is_method_supported(method: &MethodBasics) -> bool {
    method.snapshot_volumes || !method.action_set_name.is_empty()
}

/// The policy's supported method of this name.
pub fn find_method<'a>(policy: &'a BackupPolicy, name: &str) -> Result<&'a BackupMethod, Wait> {
    let supported = || policy.spec.backup_methods.iter().filter(|method| is_method_supported(&method.basics));
    let named = |name: &str| supported().find(|method| method.basics.name == name);
    named(name).or_else(|| named(successors::backup_method(name)?)).ok_or_else(|| {
        let known = Vec::from_iter(supported().map(|method| method.basics.name.as_str())).join(", ");
        let wait = policy.key().wait(Reason::Unsupported, format!("there is no method {name:?}; there are {known}"));
        wait.with_remedy("Use one of them.")
    })
}

/// The method that took the backup. It differs from the spec's if it stood in for that one.
pub fn method_name(backup: &Backup) -> &str {
    let recorded = backup.status.as_ref().and_then(|status| status.backup_method.as_ref());
    recorded.map(|method| &method.basics.name).filter(|name| !name.is_empty()).unwrap_or(&backup.spec.backup_method)
}

/// The method's ActionSet, once that has passed validation.
pub fn method_action_set<'a>(ctx: &Context<'a>, method: &BackupMethod) -> Result<&'a ActionSet, Wait> {
    let set = action_set_of(ctx, &method.basics)?;
    if method.basics.action_set_name.is_empty() { Ok(set) } else { usable(set, set.status.as_ref()).map(|()| set) }
}

/// A method that takes snapshots need not name an ActionSet. It then has one without steps.
pub fn action_set_of<'a>(ctx: &Context<'a>, method: &MethodBasics) -> Result<&'a ActionSet, Wait> {
    static EMPTY: LazyLock<ActionSet> = LazyLock::new(|| ActionSet::new("volume-snapshot", Default::default()));
    if method.snapshot_volumes && method.action_set_name.is_empty() {
        return Ok(&EMPTY);
    }
    ctx.require("", &method.action_set_name)
}

/// Whether the ActionSet's worker talks to the engine's driver instead of running a script.
pub fn is_built_in(set: &ActionSet) -> bool {
    let backup = set.spec.backup.iter().flat_map(|steps| &steps.backup_data).map(|step| (&step.job, IMAGE_AGENT_PATH));
    let restore = set.spec.restore.iter().flat_map(|steps| &steps.prepare_data).map(|step| (step, AGENT_PATH));
    backup.chain(restore).any(|(step, agent)| step.program.command.first().is_some_and(|program| program == agent))
}

/// Accepts only declared parameters. Each becomes an environment variable, so an undeclared one could set PATH.
pub fn check_parameters(set: &ActionSet, allowed: &[String], given: &[NamedValue]) -> Result<(), Invalid> {
    distinct("parameters", given.iter().map(|parameter| &parameter.name))?;
    if let Some(unknown) = given.iter().find(|parameter| !allowed.contains(&parameter.name)) {
        return Err(Invalid::new(format!("{} takes no parameter {}; it takes {allowed:?}", set.key(), unknown.name)));
    }
    let open_api = set.spec.parameters_schema.as_ref().and_then(|schema| schema.open_api.as_ref());
    let Some(open_api) = open_api.filter(|_| !given.is_empty()) else { return Ok(()) };
    let schema = Schema::from_open_api(open_api).map_err(|error| Invalid::new(error.to_string()))?;
    given
        .iter()
        .try_for_each(|parameter| schema.check(&parameter.name, &parameter.value).map(drop))
        .map_err(|error| Invalid::new(error.to_string()))
}
