//! Turns an object into the declaration that the agent gets, and the agent's verdict into a wait.

use ashlar_api::{
    ObjectName, Reason, Wait,
    database::{self as api, AccessLevel},
};
use ashlar_kinds::{AnyObject, Key, Kind};
use ashlar_protocol::{
    Action, Call, Handler, Outcome,
    declaration::{
        Acl, Database, DatabaseAccess, Declaration, Grant, Level, Limits, Login, Privilege, Problem, Verdict,
    },
};
use ashlar_runtime::{CallId, Context};
use ashlar_shared::versions::image_rules::ImageRules;
use k8s_openapi::api::core::v1::Pod;

use crate::{Resource, password::Password, target::Target};

/// The declaration of the object's names alone, which is enough to lock or drop them.
pub fn names(resource: Resource) -> Declaration {
    let database =
        |database: &api::Database| Database { name: database.database_name().into(), extensions: Vec::new() };
    Declaration {
        holder: resource.holder(),
        login: Login { name: resource.login.into(), ..Default::default() },
        database: resource.database.map(database),
        ..Default::default()
    }
}

pub fn build(ctx: &mut Context, resource: Resource, target: Target, password: &Password) -> Declaration {
    let mut declaration = names(resource);
    declaration.may_adopt = resource.settings.adopt;
    declaration.was_applied = resource.was_applied_to(target.cluster);
    declaration.has_existed = resource.status.is_some_and(|status| !status.cluster_uid.is_empty());
    let limits = resource.settings.limits.clone().unwrap_or_default();
    let positive = |value: Option<i32>| value.map(i32::unsigned_abs);
    declaration.login = Login {
        password: password.text.clone(),
        serial: password.status.changes,
        uses_alternate: password.status.alternate,
        keeps_previous: password.keeps_previous,
        needs_certificate: resource.user.is_some_and(|user| user.spec.client_certificate),
        limits: Limits {
            connections: positive(limits.connections),
            queries_per_hour: positive(limits.queries_per_hour),
            statement_timeout_seconds: positive(limits.statement_timeout_seconds),
            idle_in_transaction_seconds: positive(limits.idle_in_transaction_seconds),
        },
        ..declaration.login
    };
    if let Some((declared, object)) = declaration.database.as_mut().zip(resource.database) {
        declared.extensions.clone_from(&object.spec.extensions);
    }
    let Some(user) = resource.user else { return declaration };
    for (index, entry) in user.spec.access.iter().enumerate() {
        let access = access(ctx, resource, entry).map_err(|wait| wait.at(format!("spec.access[{index}].database")));
        declaration.access.extend(ctx.attempt(access));
    }
    declaration.acl = user.spec.acl.clone().map(|acl| Acl {
        level: acl.level.map_or(Level::ReadWrite, level),
        keys: acl.keys,
        channels: acl.channels,
        commands: acl.commands,
    });
    declaration
}

fn level(level: AccessLevel) -> Level {
    match level {
        AccessLevel::Owner => Level::Owner,
        AccessLevel::ReadOnly => Level::ReadOnly,
        AccessLevel::ReadWrite => Level::ReadWrite,
    }
}

fn access(ctx: &Context, user: Resource, entry: &api::DatabaseAccess) -> Result<DatabaseAccess, Wait> {
    let key = Key::new(Kind::Database, user.object.namespace(), &entry.database);
    let database = ctx.get_spec::<api::Database>(&key.namespace, &key.name).ok_or_else(|| key.missing())?;
    // The holder is that of a Database in the user's Cluster. So the two objects can be pointed at a restored copy one
    // after the other, and a Database of another Cluster gives access to nothing.
    let holder = ashlar_protocol::declaration::Holder { kind: key.kind.to_string(), name: key.name, ..user.holder() };
    let mut grants = Vec::new();
    for grant in &entry.grants {
        let tables =
            if grant.tables.is_empty() { vec![None] } else { grant.tables.iter().cloned().map(Some).collect() };
        for (table, privilege) in
            tables.iter().flat_map(|table| grant.privileges.iter().map(move |privilege| (table, privilege)))
        {
            let privilege = match privilege {
                api::Privilege::Select => Privilege::Select,
                api::Privilege::Insert => Privilege::Insert,
                api::Privilege::Update => Privilege::Update,
                api::Privilege::Delete => Privilege::Delete,
            };
            let grant = Grant { schema: grant.schema.clone(), table: table.clone(), privilege };
            if !grants.contains(&grant) {
                grants.push(grant);
            }
        }
    }
    Ok(DatabaseAccess { database: database.database_name().into(), holder, level: entry.level.map(level), grants })
}

/// Keeps the declaration in force in the pod's agent. None until the agent has answered.
pub fn send(ctx: &mut Context, pod: &Pod, declaration: &Declaration) -> Option<Result<Verdict, Wait>> {
    let id = format!("declare-{}", ctx.settings().authority.fingerprint(declaration));
    let handler = Handler::Declare(Box::new(declaration.clone()));
    let action = Action { handler, timeout_seconds: None, retries: 0, retry_interval_millis: 0 };
    let call = Call {
        id: id.clone(),
        name: "declare".into(),
        action,
        parameters: Default::default(),
        files: Default::default(),
    };
    let id = CallId { pod_uid: pod.uid().into(), id };
    let answer = ctx.input.history.calls.get(&id);
    ctx.plan.calls.push((id, call));
    let remedy = || format!("Restart the Cluster, or at least pod {}.", pod.name());
    Some(match &answer?.outcome {
        Outcome::Succeeded(output) if output.is_empty() => Ok(Verdict::default()),
        Outcome::Succeeded(output) => serde_json::from_str(output)
            .map_err(|_| pod.key().wait(Reason::ActionFailed, "its agent's answer cannot be read")),
        Outcome::Failed(cause) | Outcome::NotYet(cause) => {
            Err(pod.key().wait(Reason::Unsupported, cause).with_remedy(remedy()))
        }
    })
}

/// Whether the login works, with the declared password.
pub fn has_login(problem: Option<&Problem>) -> bool {
    !matches!(problem, Some(Problem::Conflict { .. } | Problem::Refused { .. }))
}

pub fn wait(ctx: &Context, resource: Resource, target: Target, problem: &Problem) -> Wait {
    let own = resource.object.key();
    let missing = |kind: &str, name: &str, message: &str, remedy: &str| Wait {
        object: ObjectName { kind: kind.into(), namespace: String::new(), name: name.into() },
        ..own.wait(Reason::MissingObject, message).with_remedy(remedy)
    };
    match problem {
        Problem::Conflict { message, remedy } => own.wait(Reason::Conflict, message).with_remedy(remedy),
        Problem::Refused { message } | Problem::Incomplete { message } => {
            own.wait(Reason::EngineRefused, format!("the engine refuses: {message}"))
        }
        Problem::MissingTable { name } => {
            missing("table", name, "it does not exist", "Create it, or correct the grant.").at("spec.access")
        }
        Problem::MissingDatabase { name } => {
            let entries = resource.user.iter().flat_map(|user| &user.spec.access);
            let mut objects = entries.filter_map(|entry| ctx.get::<api::Database>(&own.namespace, &entry.database));
            let key = objects.find(|object| object.database_name() == name).map_or(own.clone(), AnyObject::key);
            key.wait(Reason::Predecessor, format!("{} does not have its database", target.cluster.key()))
                .at("spec.access")
        }
        Problem::MissingExtension { name } => {
            let settings = &target.component.spec.settings;
            let rules = ImageRules::of(ctx, target.definition);
            let with_it = [&settings.extensions[..], std::slice::from_ref(name)].concat();
            let remedy = if !settings.image.is_empty() {
                "Give the Cluster an image that has it."
            } else if settings.extensions.contains(name) {
                return target
                    .cluster
                    .key()
                    .wait(Reason::Updating, format!("its pods are getting an image with {name}"));
            } else if !rules.extensions().contains(name.as_str()) {
                "Correct the name, or give the Cluster an image that has it. pgvector is named vector."
            } else if rules.image(&settings.service_version, &with_it).is_none() {
                "No image of the Cluster's version is known to have it. Choose a newer serviceVersion, or set image."
            } else {
                "Add it to the extensions of the Cluster's component."
            };
            missing("extension", name, "the Cluster's image does not have it", remedy).at("spec.extensions")
        }
    }
}
