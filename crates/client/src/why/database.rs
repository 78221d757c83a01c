//! Follows a Database or a DatabaseUser to the Database or the Cluster that it waits for.

use std::sync::Arc;

use ashlar_api::{ObjectName, Reason, Wait};
use ashlar_planner::{AnyObject, Key, Kind, LoginResource};
use kube::Client;

pub fn waits_of(object: &dyn AnyObject) -> Vec<Wait> {
    let Some(login) = LoginResource::of(object) else { return Vec::new() };
    let status = login.status.filter(|status| status.observed_generation == object.metadata().generation);
    match status.map(|status| &status.waits).filter(|waits| login.is_ready() || !waits.is_empty()) {
        Some(waits) => waits.clone(),
        None => vec![super::unseen_change(object.key().object_name())],
    }
}

pub async fn trace(client: &Client, mut object: Arc<dyn AnyObject>) -> (Vec<ObjectName>, Option<Wait>) {
    let mut chain = Vec::new();
    // The loop ends, because only a DatabaseUser leads on to a Database.
    let wait = loop {
        chain.push(object.key().object_name());
        let Some(wait) = waits_of(&*object).into_iter().next() else { return (chain, None) };
        if object.kind() != Kind::DatabaseUser || wait.object.kind != Kind::Database.to_string() {
            break wait;
        }
        let key = Key::new(Kind::Database, &wait.object.namespace, &wait.object.name);
        match super::get(client, &key).await.ok().flatten().filter(|database| !waits_of(&**database).is_empty()) {
            Some(database) => object = database,
            None => break wait,
        }
    };
    let is_passing =
        [Reason::Predecessor, Reason::RoleUnknown, Reason::ActionRunning, Reason::Updating].contains(&wait.reason);
    let cluster = (is_passing && wait.object.kind == Kind::Cluster.to_string())
        .then(|| (wait.object.namespace.clone(), wait.object.name.clone()));
    super::trace_on(client, chain, wait, Vec::from_iter(cluster)).await
}
