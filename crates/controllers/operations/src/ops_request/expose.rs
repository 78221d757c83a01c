//! Expose requests: adds and removes entries in the Cluster's `services`.

use ashlar_api::{
    Cluster, ClusterService, ComponentDefinition, Wait, names,
    operations::{Expose, ExposeSwitch, ExposedService, OpsRequest, Progress},
};
use ashlar_kinds::{AnyObject, Key, Kind};
use ashlar_runtime::Context;
use ashlar_shared::{lookup, service::LOAD_BALANCER};
use k8s_openapi::api::core::v1::{Service, ServicePort, ServiceSpec};

use super::{Operation, progress::Observation};

fn entry_name(expose: &Expose, service: &ExposedService) -> String {
    if expose.component_name.is_empty() {
        service.name.clone()
    } else {
        names::join(&expose.component_name, &service.name)
    }
}

pub fn apply(ctx: &Context, request: &OpsRequest, cluster: &mut Cluster, expose: &Expose) -> Result<(), Wait> {
    for service in &expose.services {
        let name = entry_name(expose, service);
        if expose.switch == ExposeSwitch::Disable {
            cluster.spec.services.retain(|entry| entry.name != name);
            continue;
        }
        let entry = entry(request, lookup::definition(ctx, cluster, &expose.component_name), expose, service)?;
        let full_name = names::join(cluster.name(), &name);
        if !ashlar_apps::is_service_name(&full_name) {
            return Err(request.key().invalid(format!(
                "{full_name:?} cannot be a Service's name: that has at most 63 small letters, digits and dashes"
            )));
        }
        if let Some(taken) =
            ctx.get::<Service>(cluster.namespace(), &full_name).filter(|existing| !existing.is_terminating())
        {
            ctx.check_ownership(taken, Some(&cluster.as_owner()))
                .map_err(|fault| fault.with_remedy("Choose another name."))?;
        }
        match cluster.spec.services.iter_mut().find(|existing| existing.name == name) {
            Some(existing) => *existing = entry,
            None => cluster.spec.services.push(entry),
        }
    }
    Ok(())
}

fn entry(
    request: &OpsRequest,
    definition: Option<&ComponentDefinition>,
    expose: &Expose,
    service: &ExposedService,
) -> Result<ClusterService, Wait> {
    let invalid = |fault: String| Err(request.key().invalid(format!("service {}: {fault}", service.name)));
    let roles: Vec<&str> =
        definition.iter().flat_map(|definition| &definition.spec.roles).map(|role| role.name.as_str()).collect();
    let role = &service.role_selector;
    if role.is_empty() && service.pod_selector.is_none() && !roles.is_empty() {
        return invalid(format!("it needs a podSelector, or a roleSelector from {roles:?}"));
    }
    if !role.is_empty() && !roles.iter().any(|known| known.eq_ignore_ascii_case(role)) {
        return invalid(format!("there is no role {role}; there are {roles:?}"));
    }
    if let Some(kind) =
        service.service_type.as_deref().filter(|kind| !["ClusterIP", "NodePort", LOAD_BALANCER].contains(kind))
    {
        return invalid(format!("serviceType is {kind}, and must be ClusterIP, NodePort or {LOAD_BALANCER}"));
    }
    let mut ports = service.ports.clone();
    let defined =
        definition.iter().flat_map(|definition| &definition.spec.services).filter(|_| service.ports.is_empty());
    for port in defined.flat_map(|service| &service.spec).flat_map(|spec| spec.ports.iter().flatten()) {
        if ports.iter().all(|existing| existing.port != port.port && existing.name != port.name) {
            ports.push(ServicePort { node_port: None, ..port.clone() });
        }
    }
    if ports.is_empty() {
        return invalid("it needs ports".into());
    }
    let ExposedService {
        annotations,
        external_traffic_policy,
        internal_traffic_policy,
        ip_families,
        ip_family_policy,
        pod_selector,
        service_type,
        ..
    } = service.clone();
    let spec = ServiceSpec {
        external_traffic_policy,
        internal_traffic_policy,
        ip_families,
        ip_family_policy,
        ports: Some(ports),
        selector: pod_selector,
        type_: service_type,
        ..Default::default()
    };
    let name = entry_name(expose, service);
    let component_selector = expose.component_name.clone();
    Ok(ClusterService {
        labels: Default::default(),
        service_name: name.clone(),
        name,
        annotations,
        component_selector,
        role_selector: role.clone(),
        sharding_selector: None,
        spec: Some(spec),
    })
}

impl Operation<'_, '_> {
    pub fn observe_services(&self) -> Vec<Observation> {
        let observe = |(expose, service): (&Expose, &ExposedService)| {
            let object = Key::new(
                Kind::Service,
                self.cluster.namespace(),
                &names::join(self.cluster.name(), &entry_name(expose, service)),
            );
            let live =
                self.ctx.get::<Service>(&object.namespace, &object.name).filter(|live| live.is_owned_by(self.cluster));
            let kind = service.service_type.as_deref().unwrap_or("ClusterIP");
            let is_up = |live: &Service| {
                let addresses = live.status.as_ref().and_then(|status| status.load_balancer.as_ref()?.ingress.as_ref());
                live.spec.as_ref().and_then(|spec| spec.type_.as_deref()) == Some(kind)
                    && (kind != LOAD_BALANCER || addresses.is_some_and(|addresses| !addresses.is_empty()))
            };
            let mut waits = self.cluster.status.iter().flat_map(|status| &status.waits);
            let is_written = self.await_cluster().is_ok() && waits.all(|wait| wait.object != object.object_name());
            let is_done = is_written
                && if expose.switch == ExposeSwitch::Enable { live.is_some_and(is_up) } else { live.is_none() };
            Observation {
                component: expose.component_name.clone(),
                object,
                progress: if is_done { Progress::Succeed } else { Progress::Processing },
            }
        };
        self.request
            .spec
            .expose
            .iter()
            .flat_map(|expose| expose.services.iter().map(move |service| (expose, service)))
            .map(observe)
            .collect()
    }
}
