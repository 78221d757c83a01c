//! A Component's Services.

use std::collections::BTreeSet;

use ashlar_api::{Component, ComponentDefinitionSpec, ComponentService, keys::label, names};
use ashlar_kinds::{AnyObject, Kind, labels};
use ashlar_runtime::Context;
use ashlar_shared::{deletion, endpoints, index, service};

use super::{Subject, base_labels, scope};

/// The definition's Services that this Component has, with the user's changes.
pub fn declared(component: &Component, defined: &ComponentDefinitionSpec) -> Vec<ComponentService> {
    let changed = |service: &ComponentService| {
        let mut service = service.clone();
        if let Some(own) = component.spec.services.iter().find(|own| own.name == service.name) {
            let spec = service.spec.get_or_insert_default();
            spec.type_ = own.spec.as_ref().and_then(|spec| spec.type_.clone()).or(spec.type_.take());
            service.annotations.extend(own.annotations.clone());
            service.pod_service = own.pod_service.or(service.pod_service);
            service.disable_auto_provision = false;
        }
        service
    };
    defined.services.iter().map(changed).filter(|service| !service.disable_auto_provision).collect()
}

/// The names of a declared Service's objects, each with its pod if there is one for each.
pub fn names<P>(component: &Component, service: &ComponentService, pods: P) -> Vec<(String, Option<String>)>
where
    P: IntoIterator<Item = String>,
{
    let name = names::join(component.name(), &service.service_name);
    if service.pod_service != Some(true) {
        return vec![(name, None)];
    }
    let of_pod = |pod: String| (format!("{name}{}", pod.strip_prefix(component.name()).unwrap_or(&pod)), Some(pod));
    pods.into_iter().map(of_pod).collect()
}

pub fn provide(ctx: &mut Context, subject: &Subject) {
    // A pod that is leaving keeps its address until it has left.
    let recorded = subject.set.iter().flat_map(|set| &set.status).flat_map(|status| &status.instance_status);
    let pods = subject.instances.iter().map(|instance| &instance.name).chain(recorded.map(|pod| &pod.pod_name));
    let pods: BTreeSet<String> = pods.cloned().collect();

    let mut wanted = BTreeSet::new();
    for declared in declared(subject.object, subject.defined) {
        for (name, pod) in names(subject.object, &declared, pods.clone()) {
            let mut selector = base_labels(subject.object);
            selector.extend(labels([(label::RELEASE_PHASE, "stable")]));
            let role =
                subject.defined.roles.iter().find(|role| role.name.eq_ignore_ascii_case(&declared.role_selector));
            let target = pod.map(|pod| (label::POD, pod)).or(role.map(|role| (label::ROLE, role.name.clone())));
            selector.extend(target.map(|(name, value)| (name.into(), value)));
            let annotations = subject.all_annotations().into_iter().chain(declared.annotations.clone()).collect();
            let metadata = subject.object.child(&name, subject.all_labels());
            ctx.apply(service::build(metadata, &annotations, declared.spec.clone().unwrap_or_default(), selector));
            wanted.insert(name);
        }
    }
    for live in deletion::owned(ctx, subject.object, &scope(subject.object), &[Kind::Service]) {
        if !wanted.contains(live.name()) && !ctx.repair_only {
            ctx.delete(live, None);
        }
    }
    // The headless Service is the InstanceSet's. Until a pod has served, reading the pods would only cost passes.
    let of_set = index::instance_set(subject.object.namespace(), subject.object.name());
    for scope in [scope(subject.object), of_set].into_iter().filter(|_| subject.has_members()) {
        let services = ctx.list(&scope);
        endpoints::follow_up(ctx, &scope, &services);
    }
}
