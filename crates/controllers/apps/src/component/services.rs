//! A Component's Services.

use std::collections::BTreeSet;

use ashlar_api::{Component, ComponentDefinitionSpec, ComponentService, keys::label, names};
use ashlar_kinds::{AnyObject, Kind, labels};
use ashlar_runtime::Context;
use ashlar_shared::{deletion, endpoints, index, service};

use super::{ResolvedComponent, base_labels, plugins, scope};

/// The Services that the definition declares for this Component, with the user's overrides.
pub fn declared(component: &Component, defined: &ComponentDefinitionSpec) -> Vec<ComponentService> {
    let changed = |service: &ComponentService| {
        let mut service = service.clone();
        plugins::add_ports(component, defined, &mut service);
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

/// The object names of a declared Service. A per-pod Service has one for each pod, paired with the pod's name.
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

pub fn ensure(ctx: &mut Context, resolved: &ResolvedComponent) {
    // A pod that is leaving keeps its address until it has left.
    let recorded = resolved.set.iter().flat_map(|set| &set.status).flat_map(|status| &status.instance_status);
    let pods = resolved.instances.iter().map(|instance| &instance.name).chain(recorded.map(|pod| &pod.pod_name));
    let pods: BTreeSet<String> = pods.cloned().collect();

    let mut wanted = BTreeSet::new();
    for declared in declared(resolved.object, resolved.defined) {
        for (name, pod) in names(resolved.object, &declared, pods.clone()) {
            let mut selector = base_labels(resolved.object);
            selector.extend(labels([(label::RELEASE_PHASE, "stable")]));
            let role =
                resolved.defined.roles.iter().find(|role| role.name.eq_ignore_ascii_case(&declared.role_selector));
            let target = pod.map(|pod| (label::POD, pod)).or(role.map(|role| (label::ROLE, role.name.clone())));
            selector.extend(target.map(|(name, value)| (name.into(), value)));
            let annotations = resolved.all_annotations().into_iter().chain(declared.annotations.clone()).collect();
            let metadata = resolved.object.child(&name, resolved.all_labels());
            ctx.apply(service::build(metadata, &annotations, declared.spec.clone().unwrap_or_default(), selector));
            wanted.insert(name);
        }
    }
    for live in deletion::owned(ctx, resolved.object, &scope(resolved.object), &[Kind::Service]) {
        if !wanted.contains(live.name()) && !ctx.repair_only {
            ctx.delete(live, None);
        }
    }
    // The InstanceSet owns the headless Service. Until a pod has served, reading the pods would only cause more
    // reconciles.
    let of_set = index::instance_set(resolved.object.namespace(), resolved.object.name());
    if resolved.has_served() {
        for scope in [scope(resolved.object), of_set] {
            let services = ctx.list(&scope);
            endpoints::follow_up(ctx, &scope, &services);
        }
    }
}
