//! A Cluster's own Services, which can select a component and a role.

use ashlar_api::{Cluster, ClusterService, ComponentDefinition, Wait, keys::label, names};
use ashlar_kinds::{AnyObject, Kind, Labels, labels};
use ashlar_runtime::Context;
use ashlar_shared::{deletion, endpoints, service};
use k8s_openapi::api::core::v1::Service;

use super::{ComponentGroups, connection, scope};

pub fn ensure(ctx: &mut Context, cluster: &Cluster, groups: &ComponentGroups) {
    let mut wanted = Vec::new();
    for (index, declared) in cluster.spec.services.iter().chain(&connection::services(ctx, cluster, groups)).enumerate()
    {
        let name = names::join(cluster.name(), &declared.service_name);
        let own = labels([(label::MANAGED_BY, label::MANAGER), (label::INSTANCE, cluster.name())]);
        let selector = if wanted.contains(&name) {
            Err(cluster.key().invalid(format!("two services would be named {name}; give each a serviceName")))
        } else {
            selector(ctx, cluster, declared, groups)
        };
        if let Some(mut selector) = ctx.attempt(selector.map_err(|wait| wait.at(format!("spec.services[{index}]")))) {
            selector.extend(own.clone());
            let spec = declared.spec.clone().unwrap_or_default();
            let all = declared.labels.clone().into_iter().chain(own).collect();
            ctx.apply(service::build(cluster.child(&name, all), &declared.annotations, spec, selector));
        }
        wanted.push(name);
    }
    for live in deletion::owned(ctx, cluster, &scope(cluster), &[Kind::Service]) {
        if !wanted.iter().any(|name| name == live.name()) {
            deletion::discard(ctx, live);
        }
    }
    let mut services = ctx.list::<Service>(&scope(cluster));
    services.retain(|service| service.is_owned_by(cluster));
    endpoints::follow_up(ctx, &scope(cluster), &services);
}

fn selector(
    ctx: &Context,
    cluster: &Cluster,
    declared: &ClusterService,
    groups: &ComponentGroups,
) -> Result<Labels, Wait> {
    let invalid = |fault: String| cluster.key().invalid(format!("service {}: {fault}", declared.name));
    let spec = declared.spec.as_ref();
    let needs_ports =
        spec.is_none_or(|spec| spec.cluster_ip.as_deref() != Some("None") && spec.external_name.is_none());
    if needs_ports && spec.and_then(|spec| spec.ports.as_ref()).is_none_or(Vec::is_empty) {
        return Err(invalid("its spec has no ports".into()));
    }
    let target = &declared.component_selector;
    let role = &declared.role_selector;
    let mut selector = labels([(label::RELEASE_PHASE, "stable")]);
    if target.is_empty() {
        return if role.is_empty() {
            Ok(selector)
        } else {
            Err(invalid("a roleSelector needs a componentSelector".into()))
        };
    }
    let group = groups.get(target).filter(|group| group.is_wanted);
    let group = group.ok_or_else(|| invalid(format!("the Cluster has no component named {target}")))?;
    selector.insert(if group.is_sharding { label::SHARDING } else { label::COMPONENT }.into(), target.clone());
    if !role.is_empty() {
        // If the component's definition is unknown, the component reports that itself.
        let roles =
            ctx.get::<ComponentDefinition>("", &group.record().comp_def).map(|definition| &definition.spec.roles);
        let known = roles.map(|roles| roles.iter().find(|known| known.name.eq_ignore_ascii_case(role)).ok_or(roles));
        let known = known.transpose().map_err(|roles| {
            let names: Vec<&str> = roles.iter().map(|role| role.name.as_str()).collect();
            invalid(format!("{target} has no role {role}; it has {names:?}"))
        })?;
        selector.insert(label::ROLE.into(), known.map_or(role, |known| &known.name).clone());
    }
    Ok(selector)
}
