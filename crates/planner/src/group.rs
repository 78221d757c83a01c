//! The groups by which planners list objects.

use std::any::Any;

use ashlar_api::{
    backup::{Backup, Restore},
    keys::{annotation, label},
    names,
    operations::OpsRequest,
    parameters::Parameter,
};

use crate::{AnyObject, Kind, topology};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Group {
    pub kind: Kind,
    pub scope: Scope,
}

/// Scopes come from labels, or from what topology objects declare. The first of two strings is the namespace.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    All,
    Cluster(String, String),
    Component(String, String),
    Set(String, String),
    /// What the Components of a Cluster of this name have left behind.
    Orphans(String, String),
    /// Other people's disruption budgets in this namespace.
    Foreign(String),
    /// The objects that use this definition.
    Definition(Kind, String),
    /// The objects that declare the thing with this digest, in whichever broker.
    Declaring(String),
    /// The Queues in a vhost of this name, in whichever broker.
    Vhost(String),
    /// The Backups of a BackupPolicy.
    Policy(String, String),
    /// The Restores of a Backup, by the namespace and name of that.
    Source(String, String),
    /// The pods and Secrets that work for the object with this UID.
    Workers(String),
}

pub(crate) fn of(object: &dyn AnyObject) -> Vec<Group> {
    let kind = object.kind();
    if let Some(resource) = topology::Resource::of(object) {
        return resource.scopes().into_iter().map(|scope| Group { kind, scope }).collect();
    }
    let namespace = || object.namespace().to_owned();
    if let Some(request) = (object as &dyn Any).downcast_ref::<OpsRequest>() {
        return vec![Group { kind, scope: Scope::Cluster(namespace(), request.spec.cluster_name.clone()) }];
    }
    if let Some(request) = (object as &dyn Any).downcast_ref::<Parameter>() {
        return vec![Group { kind, scope: Scope::Cluster(namespace(), request.spec.cluster_name.clone()) }];
    }
    if kind == Kind::PodDisruptionBudget && object.label(label::SET_MANAGED_BY).is_empty() {
        return vec![Group { kind, scope: Scope::Foreign(namespace()) }];
    }
    let value = |name| Some(object.label(name)).filter(|value| !value.is_empty());
    let definition = |kind, name| value(name).map(|name| Scope::Definition(kind, name.into()));
    let component = value(label::INSTANCE).zip(value(label::COMPONENT));
    let backup = (object as &dyn Any).downcast_ref::<Backup>();
    let restore = (object as &dyn Any).downcast_ref::<Restore>();
    let source = restore.map(|restore| &restore.spec.backup);
    let scopes = [
        backup.map(|backup| Scope::Policy(namespace(), backup.spec.backup_policy_name.clone())),
        source.map(|it| {
            Scope::Source(if it.namespace.is_empty() { namespace() } else { it.namespace.clone() }, it.name.clone())
        }),
        value(label::WORKER_OF).map(|uid| Scope::Workers(uid.into())),
        definition(Kind::BackupRepo, label::BACKUP_REPO),
        object.namespace().is_empty().then_some(Scope::All),
        value(label::INSTANCE).map(|cluster| Scope::Cluster(namespace(), cluster.into())),
        component.map(|(cluster, component)| Scope::Component(namespace(), names::join(cluster, component))),
        object
            .annotation(annotation::ORPHAN_OF)
            .and(value(label::INSTANCE))
            .map(|it| Scope::Orphans(namespace(), it.into())),
        value(label::SET).map(|set| Scope::Set(namespace(), set.into())),
        definition(Kind::ClusterDefinition, label::CLUSTER_DEFINITION),
        definition(Kind::ComponentDefinition, label::COMPONENT_DEFINITION),
        definition(Kind::ShardingDefinition, label::SHARDING_DEFINITION),
    ];
    scopes.into_iter().flatten().map(|scope| Group { kind, scope }).collect()
}
