//! Resolves `clusterRef` to the Component that takes the login, its primary, and its addresses.

use ashlar_api::{
    ClientFeature, ClientSupport, Cluster, Component, ComponentDefinition, Reason, Wait, keys::label, names,
};
use ashlar_kinds::AnyObject;
use ashlar_runtime::Context;
use ashlar_shared::{deletion, index, lookup, pods};
use k8s_openapi::api::core::v1::Pod;

use crate::Resource;

const FIELD: &str = "spec.clusterRef";

/// Only the specs of the Cluster and the Component may be read, because their statuses do not queue the reader.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub cluster: &'a Cluster,
    /// In a sharding, the first shard. Its engine passes the login on to the others.
    pub component: &'a Component,
    pub definition: &'a ComponentDefinition,
    pub clients: &'a ClientSupport,
    pooler: Option<(&'a Component, &'a ComponentDefinition)>,
}

/// A host name and a port.
pub type Address = (String, i32);

/// The Cluster, if it exists. The object need not be allowed to use it.
pub fn cluster<'a>(ctx: &Context<'a>, resource: Resource) -> Option<&'a Cluster> {
    let key = resource.cluster_key();
    ctx.get_spec(&key.namespace, &key.name)
}

/// The Cluster, if the object may use it.
pub fn allowed_cluster<'a>(ctx: &Context<'a>, resource: Resource) -> Result<&'a Cluster, Wait> {
    let own = resource.object.namespace();
    let key = resource.cluster_key();
    if key.name.is_empty() {
        return Err(resource.object.key().invalid("it has no clusterRef").at("spec"));
    }
    cluster(ctx, resource).filter(|cluster| cluster.allows_databases_of(own)).ok_or_else(|| {
        if resource.is_local() {
            return key.missing().at(FIELD);
        }
        // One answer for both cases, so that nobody learns which Clusters another namespace has.
        let wait =
            key.wait(Reason::NotAllowed, format!("it does not exist, or does not allow namespace {own} to use it"));
        wait.with_remedy(format!("Add {own} to its spec.databaseNamespaces.")).at(FIELD)
    })
}

impl<'a> Target<'a> {
    pub fn of(ctx: &Context<'a>, resource: Resource, cluster: &'a Cluster) -> Result<Self, Wait> {
        let mut components = ctx.list_specs::<Component>(lookup::scope(cluster));
        components.retain(|component| component.is_owned_by(cluster) && !component.is_terminating());
        let defined =
            Vec::from_iter(components.into_iter().filter_map(|component| {
                Some((component, ctx.get::<ComponentDefinition>("", &component.spec.comp_def)?))
            }));
        let pooler = defined.iter().copied().find(|(_, definition)| !definition.spec.pooler_of.is_empty());
        let named = resource.settings.cluster_ref.component.as_str();
        let candidates = Vec::from_iter(defined.iter().filter_map(|&(component, definition)| {
            let clients =
                definition.spec.clients.as_ref().filter(|_| ["", lookup::name_of(component)].contains(&named))?;
            Some(Self { cluster, component, definition, clients, pooler })
        }));
        let key = cluster.key();
        let Some(first) = candidates.first().copied() else {
            let is_created = |name: &str| defined.iter().any(|(component, _)| lookup::name_of(*component) == name);
            if defined.is_empty() || !lookup::all(cluster).all(is_created) {
                return Err(key.wait(Reason::Predecessor, "its components have not been created yet"));
            }
            let which = if named.is_empty() { String::new() } else { format!(" named {named}") };
            let wait = key.wait(Reason::Unsupported, format!("it has no component{which} whose engine takes logins"));
            return Err(wait.with_remedy("Use a built-in PostgreSQL, MySQL, Redis or Valkey.").at(FIELD));
        };
        if candidates.iter().any(|other| lookup::name_of(other.component) != lookup::name_of(first.component)) {
            let wait = resource.object.key().invalid(format!("{key} has several components that take logins"));
            return Err(wait.with_remedy("Set clusterRef.component.").at(FIELD));
        }
        Ok(first)
    }

    pub fn has(self, feature: ClientFeature) -> bool {
        self.clients.has(feature)
    }

    pub fn has_tls(self) -> bool {
        self.component.spec.tls_config.as_ref().is_some_and(|tls| tls.enable)
    }

    /// The pod whose agent keeps the login.
    pub fn primary(self, ctx: &Context<'a>) -> Result<&'a Pod, Wait> {
        let key = self.cluster.key();
        if !deletion::lives_on(self.cluster) {
            return Err(key.wait(Reason::ClusterStopped, "it is being deleted"));
        }
        if self.component.spec.settings.is_stopped() {
            return Err(key.wait(Reason::ClusterStopped, "it is stopped").with_remedy("Start it."));
        }
        let roles = &self.definition.spec.roles;
        let leads = |pod: &&Pod| {
            roles.iter().any(|role| role.is_exclusive && role.name == pod.label(label::ROLE))
                && pods::running_agent(pod).is_some()
        };
        let pods = ctx.list::<Pod>(&index::instance_set(self.component.namespace(), self.component.name()));
        pods.into_iter().find(leads).ok_or_else(|| key.wait(Reason::RoleUnknown, "it has no primary"))
    }

    pub fn address(self, ctx: &Context) -> Address {
        // A shard's own Service goes with that shard, so one of the Cluster's is better.
        let sharding = self.component.label(label::SHARDING);
        let port = engine_port(self.definition);
        let shared = self
            .cluster
            .spec
            .services
            .iter()
            .filter(|service| !sharding.is_empty() && service.component_selector == sharding);
        let shared = shared.filter_map(|service| {
            let mut ports = service.spec.as_ref()?.ports.iter().flatten();
            ports.any(|own| own.port == port).then(|| names::join(self.cluster.name(), &service.service_name))
        });
        match shared.min() {
            Some(service) => (self.host(ctx, &service), port),
            None => self.service(ctx, self.component, self.definition, &self.clients.service),
        }
    }

    /// The primary's address if there is no replica.
    pub fn read_only_address(self, ctx: &Context) -> Address {
        if self.clients.read_only_service.is_empty() || self.component.spec.settings.replicas < 2 {
            return self.address(ctx);
        }
        self.service(ctx, self.component, self.definition, &self.clients.read_only_service)
    }

    pub fn pooler(self) -> Option<&'a Component> {
        self.pooler.map(|(component, _)| component)
    }

    pub fn pooler_address(self, ctx: &Context) -> Option<Address> {
        let (component, definition) = self.pooler?;
        Some(self.service(ctx, component, definition, &definition.spec.services.first()?.name))
    }

    fn service(self, ctx: &Context, component: &Component, definition: &ComponentDefinition, name: &str) -> Address {
        let service = match definition.spec.services.iter().find(|service| service.name == name) {
            Some(service) => names::join(component.name(), &service.service_name),
            None => names::headless_service(component.name()),
        };
        (self.host(ctx, &service), engine_port(definition))
    }

    fn host(self, ctx: &Context, service: &str) -> String {
        format!("{service}.{}.svc.{}", self.cluster.namespace(), ctx.settings().cluster_domain)
    }
}

fn engine_port(definition: &ComponentDefinition) -> i32 {
    let ports = definition.spec.runtime.containers.first().and_then(|engine| engine.ports.as_ref());
    ports.and_then(|ports| ports.first()).map_or(0, |port| port.container_port)
}
