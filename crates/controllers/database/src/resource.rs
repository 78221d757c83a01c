//! A Database or a DatabaseUser, with what the two have in common.

use std::any::Any;

use ashlar_api::{
    database::{Database, DatabaseStatus, DatabaseUser, LoginSettings},
    names,
};
use ashlar_kinds::{AnyObject, Key, Kind};
use ashlar_protocol::declaration::Holder;
use ashlar_shared::conditions;

#[derive(Clone, Copy)]
pub struct Resource<'a> {
    pub object: &'a dyn AnyObject,
    pub settings: &'a LoginSettings,
    pub status: Option<&'a DatabaseStatus>,
    /// The login's name in the engine.
    pub login: &'a str,
    /// Exactly one of `database` and `user` is the object.
    pub database: Option<&'a Database>,
    pub user: Option<&'a DatabaseUser>,
}

impl<'a> Resource<'a> {
    /// None for an object of another kind.
    pub fn of(object: &'a dyn AnyObject) -> Option<Self> {
        let database = (object as &dyn Any).downcast_ref::<Database>();
        let user = (object as &dyn Any).downcast_ref::<DatabaseUser>();
        let (settings, status, login) = match (database, user) {
            (Some(database), _) => (&database.spec.login, &database.status, database.owner_name()),
            (_, Some(user)) => (&user.spec.login, &user.status, user.login_name()),
            _ => return None,
        };
        Some(Self { object, settings, status: status.as_ref(), login, database, user })
    }

    pub fn cluster_key(self) -> Key {
        let reference = &self.settings.cluster_ref;
        Key::new(Kind::Cluster, reference.namespace_or(self.object.namespace()), &reference.name)
    }

    pub fn secret_key(self) -> Key {
        let given = Some(self.settings.secret_name.clone()).filter(|name| !name.is_empty());
        let name = given.unwrap_or_else(|| names::credentials_secret(self.object.name()));
        Key::new(Kind::Secret, self.object.namespace(), &name)
    }

    /// Whether the object is in its Cluster's namespace.
    pub fn is_local(self) -> bool {
        self.cluster_key().namespace == self.object.namespace()
    }

    pub fn has_connection_limit(self) -> bool {
        self.settings.limits.as_ref().is_some_and(|limits| limits.connections.is_some())
    }

    pub fn holder(self) -> Holder {
        Holder {
            kind: self.object.kind().to_string(),
            namespace: self.object.namespace().into(),
            name: self.object.name().into(),
            is_local: self.is_local(),
        }
    }

    /// Whether the status describes the current spec.
    pub fn is_current(self) -> bool {
        self.status.is_some_and(|status| status.observed_generation == self.object.metadata().generation)
            && !self.object.is_terminating()
    }

    pub fn is_ready(self) -> bool {
        self.is_current() && self.status.is_some_and(|status| conditions::holds(&status.conditions, "Ready"))
    }

    /// Whether the login has been created in this very Cluster, and not just in one of its name.
    pub fn was_applied_to(self, cluster: &dyn AnyObject) -> bool {
        self.status.is_some_and(|status| status.cluster_uid == cluster.uid())
    }
}
