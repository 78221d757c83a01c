//! A Cluster's own Services, which select a member and perhaps a role.

use ashlar_api::{Cluster, ClusterService, ComponentDefinition, Wait, keys::label, names};
use ashlar_kinds::{AnyObject, Kind, Labels, labels};
use ashlar_runtime::Context;
use ashlar_shared::{deletion, endpoints, service};
use k8s_openapi::api::core::v1::Service;

use super::{Members, scope};

pub fn provide(ctx: &mut Context, cluster: &Cluster, members: &Members) {
    let mut wanted = Vec::new();
    for (index, declared) in cluster.spec.services.iter().enumerate() {
        let name = names::join(cluster.name(), &declared.service_name);
        let own = labels([(label::MANAGED_BY, label::MANAGER), (label::INSTANCE, cluster.name())]);
        let selector = if wanted.contains(&name) {
            Err(cluster.key().invalid(format!("two services would be named {name}; give each a serviceName")))
        } else {
            selector(ctx, cluster, declared, members)
        };
        if let Some(mut selector) = ctx.attempt(selector.map_err(|wait| wait.at(format!("spec.services[{index}]")))) {
            selector.extend(own.clone());
            let spec = declared.spec.clone().unwrap_or_default();
            ctx.apply(service::build(cluster.child(&name, own), &declared.annotations, spec, selector));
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

fn selector(ctx: &Context, cluster: &Cluster, declared: &ClusterService, members: &Members) -> Result<Labels, Wait> {
    let invalid = |fault: String| cluster.key().invalid(format!("service {}: {fault}", declared.name));
    let spec = declared.spec.as_ref();
    let needs_ports = spec.is_none_or(|it| it.cluster_ip.as_deref() != Some("None") && it.external_name.is_none());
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
    let member = members.get(target).filter(|member| member.is_wanted);
    let member = member.ok_or_else(|| invalid(format!("the Cluster has no member named {target}")))?;
    selector.insert(if member.is_sharding { label::SHARDING } else { label::COMPONENT }.into(), target.clone());
    if !role.is_empty() {
        // While the member's definition is unknown, its own wait says so.
        let roles = ctx.get::<ComponentDefinition>("", &member.record().comp_def).map(|it| &it.spec.roles);
        let known = roles.map(|roles| roles.iter().find(|known| known.name.eq_ignore_ascii_case(role)).ok_or(roles));
        let known = known.transpose().map_err(|roles| {
            let names: Vec<&str> = roles.iter().map(|role| role.name.as_str()).collect();
            invalid(format!("{target} has no role {role}; it has {names:?}"))
        })?;
        selector.insert(label::ROLE.into(), known.map_or(role, |known| &known.name).clone());
    }
    Ok(selector)
}
