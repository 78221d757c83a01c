//! What KubeBlocks has made. It is left alone until `ashlar adopt` has handed it over, and again if KubeBlocks returns.
//!
//! After that each object waits until its owner has rewritten it. A pod's inputs are recorded when it is first seen,
//! and those of KubeBlocks' template would make ours look like a change.

use ashlar_api::{Cluster, Reason, Wait, keys::annotation};

use crate::{AnyObject, Key, Kind, Plan, Settings, cluster, definitions, operations::members, pass::Pass};

pub fn is_left_to_kubeblocks(settings: &Settings, key: &Key) -> bool {
    let adopted = &settings.adopted_namespaces;
    !adopted.is_empty() && !adopted.contains(&key.namespace) && key.namespace != settings.namespace
}

/// Two operators would undo each other's status. Our pods still need the ClusterRole of their definition.
pub fn plan_shared(mut pass: Pass, key: &Key) -> Plan {
    if key.kind == Kind::ComponentDefinition {
        pass.run(key, definitions::component_definition);
    }
    let mut plan = pass.finish();
    plan.writes.retain(|write| write.key != *key);
    plan
}

pub fn obstacle(pass: &Pass, key: &Key) -> Option<Wait> {
    let object =
        matches!(key.kind, Kind::Cluster | Kind::Component | Kind::InstanceSet).then(|| pass.get_any(key))??;
    let parts = match key.kind {
        Kind::Cluster => pass.list_any(Kind::Component, &members::scope(pass.get(&key.namespace, &key.name)?)),
        _ => pass.get_any(&Key { kind: Kind::InstanceSet, ..key.clone() }).into_iter().chain([object]).collect(),
    };
    let is_theirs = |part: &&dyn AnyObject| {
        part.controller().is_some() && part.annotation(annotation::KUBEBLOCKS_GENERATION).is_some()
    };
    if let Some(part) = parts.into_iter().find(is_theirs) {
        let wait = part.key().wait(Reason::NotAdopted, "KubeBlocks has written it, so Ashlar leaves the Cluster alone");
        return Some(wait.with_remedy("Run `ashlar adopt`."));
    }
    let is_untouched =
        object.annotation(annotation::ADOPTED).is_some() && object.annotation(annotation::APPLIED).is_none();
    (is_untouched && object.controller().is_some() && !object.is_terminating())
        .then(|| key.wait(Reason::Reconciling, "it is being taken over"))
}

/// Only a Cluster says so. KubeBlocks may be running, and the status of the others is its record.
pub fn report(pass: &mut Pass, key: &Key, wait: Wait) {
    if let Some(object) = pass.get::<Cluster>(&key.namespace, &key.name).filter(|_| key.kind == Kind::Cluster) {
        pass.wait(wait);
        cluster::report_standstill(pass, object);
    }
}
