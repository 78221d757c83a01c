//! The checks of ActionSets, BackupPolicyTemplates and BackupPolicies.

use ashlar_api::{
    ComponentDefinition, Reason, Wait,
    backup::{ActionSet, BackupMethod, BackupPolicy, BackupPolicyTemplate, MethodBasics, TemplateStatus},
    operations::NamedValue,
};
use ashlar_config::Schema;
use ashlar_kinds::{AnyObject, Kind};
use ashlar_protocol::pod::IMAGE_AGENT_PATH;
use ashlar_runtime::Context;
use ashlar_shared::{
    index, pods,
    validate::{Invalid, distinct, status, usable},
    versions::Pattern,
};

pub fn action_set(ctx: &mut Context, set: &ActionSet) {
    let open_api = set.spec.parameters_schema.as_ref().and_then(|it| it.open_api.as_ref());
    let taken = set.spec.backup.iter().flat_map(|it| &it.with_parameters);
    let mut taken = taken.chain(set.spec.restore.iter().flat_map(|it| &it.with_parameters));
    let unknown = taken.find(|name| open_api.is_none_or(|schema| schema["properties"][name].is_null()));
    let verdict =
        unknown.map_or(Ok(()), |name| Err(Invalid::new(format!("its parametersSchema lacks the parameter {name}"))));
    ctx.report(set, set.status.as_ref(), &status(set, verdict, String::new()), Vec::new());
}

pub fn template(ctx: &mut Context, template: &BackupPolicyTemplate) {
    let patterns = Vec::from_iter(template.spec.comp_defs.iter().map(|text| Pattern::new(text)));
    let names = ctx.names(Kind::ComponentDefinition, &index::cluster_wide()).map(|key| key.name.clone());
    let methods = template.spec.backup_methods.iter().map(|it| &it.basics);
    // An add-on's definition may be named like a built-in one, and has no driver for a built-in method to talk to.
    let needs_driver = methods.clone().any(|it| ctx.get::<ActionSet>("", &it.action_set_name).is_some_and(is_built_in));
    let has_driver =
        |name: &str| ctx.get::<ComponentDefinition>("", name).is_some_and(|it| pods::has_driver(&it.spec.runtime));
    let matches = |name: &String| patterns.iter().any(|it| it.matches(name)) && (!needs_driver || has_driver(name));
    let matched_comp_defs = names.filter(matches).collect();
    let mut sets = methods.clone().map(|it| &it.action_set_name).filter(|name| !name.is_empty());
    let lack = sets.find(|name| ctx.get::<ActionSet>("", name).is_none());
    let remark = lack.map(|name| format!("ActionSet {name} does not exist")).unwrap_or_default();
    let common = status(template, distinct("methods", methods.map(|it| &it.name)), remark);
    ctx.report(template, template.status.as_ref(), &TemplateStatus { common, matched_comp_defs }, Vec::new());
}

pub fn policy(ctx: &mut Context, policy: &BackupPolicy) {
    ctx.report(policy, policy.status.as_ref(), &status(policy, check_policy(policy), String::new()), Vec::new());
}

pub(super) fn check_policy(policy: &BackupPolicy) -> Result<(), Invalid> {
    if policy.spec.use_kopia {
        return Err(Invalid::new("useKopia is not supported"));
    }
    check_path(&policy.spec.path_prefix).map_err(Invalid::new)?;
    let mut targets = policy.spec.targets.iter().chain(policy.spec.backup_methods.iter().flat_map(|it| &it.targets));
    targets.try_for_each(|target| check_path(&target.name)).map_err(Invalid::new)?;
    distinct("targets", policy.spec.targets.iter().map(|it| &it.name))?;
    distinct("methods", policy.spec.backup_methods.iter().map(|it| &it.basics.name))
}

pub(super) fn check_path(path: &str) -> Result<(), String> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "/-_.=@+".contains(c);
    match path.chars().all(is_plain) && path.split('/').all(|part| part != ".." && part != ".") {
        true => Ok(()),
        false => Err(format!("the path {path:?} may hold only letters, digits and /-_.=@+, and no . or .. as a part")),
    }
}

pub fn is_supported(method: &MethodBasics) -> bool {
    !method.snapshot_volumes && !method.action_set_name.is_empty()
}

pub fn method<'a>(policy: &'a BackupPolicy, name: &str) -> Result<&'a BackupMethod, Wait> {
    let supported = || policy.spec.backup_methods.iter().filter(|method| is_supported(&method.basics));
    supported().find(|method| method.basics.name == name).ok_or_else(|| {
        let known = Vec::from_iter(supported().map(|method| method.basics.name.as_str())).join(", ");
        let wait = policy.key().wait(Reason::Unsupported, format!("there is no method {name:?}; there are {known}"));
        wait.with_remedy("Use one of them.")
    })
}

pub fn actions_of<'a>(ctx: &Context<'a>, method: &BackupMethod) -> Result<&'a ActionSet, Wait> {
    let set = ctx.require::<ActionSet>("", &method.basics.action_set_name)?;
    usable(set, set.status.as_ref()).map(|()| set)
}

/// Whether its worker talks to the engine's driver, and runs no script.
pub fn is_built_in(set: &ActionSet) -> bool {
    let step = set.spec.backup.as_ref().and_then(|steps| steps.backup_data.as_ref());
    step.is_some_and(|step| step.job.program.command.first().is_some_and(|program| program == IMAGE_AGENT_PATH))
}

/// Each becomes a variable, so one that is not declared could be PATH.
pub(super) fn check_parameters(set: &ActionSet, allowed: &[String], given: &[NamedValue]) -> Result<(), String> {
    distinct("parameters", given.iter().map(|it| &it.name))?;
    if let Some(unknown) = given.iter().find(|it| !allowed.contains(&it.name)) {
        return Err(format!("{} takes no parameter {}; it takes {allowed:?}", set.key(), unknown.name));
    }
    let open_api = set.spec.parameters_schema.as_ref().and_then(|it| it.open_api.as_ref());
    let Some(open_api) = open_api.filter(|_| !given.is_empty()) else { return Ok(()) };
    let schema = Schema::from_open_api(open_api).map_err(|error| error.to_string())?;
    given.iter().try_for_each(|it| schema.check(&it.name, &it.value).map(drop)).map_err(|error| error.to_string())
}
