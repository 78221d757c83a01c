//! Decides between objects that name the same login or database in one Cluster.

use ashlar_api::{Reason, Wait};
use ashlar_kinds::Kind;
use ashlar_runtime::{Context, Scope};
use ashlar_shared::{index, lookup};

use crate::{Resource, target::Target};

/// Each name that the object takes in its Cluster: what it names, and the objects that take it too.
fn names<'a>(resource: Resource<'a>) -> impl Iterator<Item = (&'static str, &'a str, Scope)> {
    let cluster = resource.cluster_key();
    let database = resource.database.map(|database| ("database", database.database_name()));
    database.into_iter().chain([("login", resource.login)]).map(move |(what, name)| {
        (what, name, Scope::new(what, &cluster.namespace, &format!("{}/{name}", cluster.name)))
    })
}

pub fn scopes(resource: Resource) -> Vec<Scope> {
    let cluster = resource.cluster_key();
    let extensions = resource.database.iter().flat_map(|database| &database.spec.extensions);
    let extensions = extensions.map(|name| index::extension(&cluster.namespace, &cluster.name, name));
    names(resource).map(|(.., scope)| scope).chain(extensions).collect()
}

/// Fails if another object goes first: one that has the name in the engine already, or else an older one.
pub fn check(ctx: &Context, resource: Resource, target: Target) -> Result<(), Wait> {
    let rank = |resource: Resource| {
        let created = resource.object.metadata().creation_timestamp.clone();
        (!resource.was_applied_to(target.cluster), created, resource.object.key())
    };
    for (what, name, scope) in names(resource) {
        let objects = [Kind::Database, Kind::DatabaseUser].into_iter().flat_map(|kind| ctx.list_any(kind, &scope));
        let rival = objects.filter_map(Resource::of).find(|other| {
            rank(*other) < rank(resource)
                && ["", lookup::name_of(target.component)].contains(&other.settings.cluster_ref.component.as_str())
                && target.cluster.allows_databases_of(other.object.namespace())
        });
        if let Some(rival) = rival {
            let is_neighbour = rival.object.namespace() == resource.object.namespace();
            let holder = if is_neighbour { rival.object.key().to_string() } else { "another namespace".into() };
            let field = if what == "login" && resource.database.is_some() { "spec.owner" } else { "spec.name" };
            let wait = resource.object.key().wait(Reason::Conflict, format!("the {what} {name:?} belongs to {holder}"));
            return Err(wait.with_remedy(format!("Delete this object, and create it with another {field}.")).at(field));
        }
    }
    Ok(())
}
