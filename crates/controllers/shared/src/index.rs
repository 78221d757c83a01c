//! The scopes by which controllers list objects, and the labels that put an object into each.

use ashlar_api::{
    keys::{annotation, label},
    names,
};
use ashlar_kinds::{AnyObject, Kind};
use ashlar_runtime::Scope;

/// All objects of a kind that has no namespace.
pub fn cluster_wide() -> Scope {
    Scope::new("cluster-wide", "", "")
}

/// The objects of a Cluster, and the requests that are about it.
pub fn cluster(namespace: &str, name: &str) -> Scope {
    Scope::new("cluster", namespace, name)
}

/// The objects of a Component. `name` includes the Cluster's.
pub fn component(namespace: &str, name: &str) -> Scope {
    Scope::new("component", namespace, name)
}

/// The objects of an InstanceSet.
pub fn instance_set(namespace: &str, name: &str) -> Scope {
    Scope::new("instance set", namespace, name)
}

/// The objects that the Components of a Cluster of this name left behind when they were deleted by accident.
pub fn orphans(namespace: &str, cluster: &str) -> Scope {
    Scope::new("orphans", namespace, cluster)
}

/// The PodDisruptionBudgets that others have made.
pub fn foreign_budgets(namespace: &str) -> Scope {
    Scope::new("foreign", namespace, "")
}

/// The objects that use a definition or a BackupRepo, in all namespaces.
pub fn users_of(kind: Kind, name: &str) -> Scope {
    Scope::new(kind.name(), "", name)
}

/// The pods and Secrets that work for the object with this UID.
pub fn workers(uid: &str) -> Scope {
    Scope::new("workers", "", uid)
}

/// The InstanceSets that are poolers of this one.
pub fn poolers(namespace: &str, set: &str) -> Scope {
    Scope::new("poolers", namespace, set)
}

/// The Databases, in all namespaces, that ask a Cluster for an extension.
pub fn extension(namespace: &str, cluster: &str, extension: &str) -> Scope {
    Scope::new("extension", namespace, &format!("{cluster}/{extension}"))
}

/// The scopes that follow from an object's labels. Most kinds have no others.
pub fn by_labels(object: &dyn AnyObject) -> Vec<Scope> {
    let namespace = object.namespace();
    let value = |name| Some(object.label(name)).filter(|value| !value.is_empty());
    let uses = |kind, name| value(name).map(|name| users_of(kind, name));
    let owner = value(label::INSTANCE);
    let is_orphan = object.annotation(annotation::ORPHAN_OF).is_some();
    let scopes = [
        value(label::WORKER_OF).map(workers),
        uses(Kind::BackupRepo, label::BACKUP_REPO),
        namespace.is_empty().then(cluster_wide),
        owner.map(|owner| cluster(namespace, owner)),
        owner.zip(value(label::COMPONENT)).map(|(owner, name)| component(namespace, &names::join(owner, name))),
        owner.filter(|_| is_orphan).map(|owner| orphans(namespace, owner)),
        value(label::SET).map(|set| instance_set(namespace, set)),
        uses(Kind::ClusterDefinition, label::CLUSTER_DEFINITION),
        uses(Kind::ComponentDefinition, label::COMPONENT_DEFINITION),
        uses(Kind::ShardingDefinition, label::SHARDING_DEFINITION),
    ];
    scopes.into_iter().flatten().collect()
}
