//! A Cluster's desired components and shardings, and the order in which they are created, updated and deleted.

use std::collections::BTreeSet;

use ashlar_api::{Cluster, ClusterComponent, ClusterDefinition, ClusterSharding, Reason, Topology, Wait};
use ashlar_kinds::{AnyObject, Key, Kind};
use ashlar_runtime::Context;
use ashlar_shared::{index, validate};

use super::{ComponentGroups, full_name};

const MAX_COMPONENTS: usize = 128;
const MAX_NAME: usize = 63;

/// The Cluster's spec, completed from its topology.
pub struct Layout<'a> {
    pub topology: Option<&'a Topology>,
    pub components: Vec<DesiredComponent>,
}

/// A component or sharding as the user and the topology specify it, with the topology's definitions filled in.
pub struct DesiredComponent {
    pub name: String,
    /// The component's spec, or the sharding's template.
    pub component: ClusterComponent,
    pub sharding: Option<ClusterSharding>,
}

impl<'a> Layout<'a> {
    pub fn of(ctx: &Context<'a>, cluster: &Cluster) -> Result<Self, Wait> {
        let topology = topology(ctx, cluster)?;
        let components = cluster.spec.component_specs.iter().cloned().map(DesiredComponent::component);
        let mut entries: Vec<DesiredComponent> =
            components.chain(cluster.spec.shardings.iter().cloned().map(DesiredComponent::sharding)).collect();
        check_names(cluster, &entries)?;
        if let Some(topology) = topology {
            complete(cluster, &mut entries, topology)?;
        }
        if entries.is_empty() {
            return Err(cluster.key().invalid("it has no clusterDef, no componentSpecs and no shardings").at("spec"));
        }
        Ok(Self { topology, components: entries })
    }
}

impl DesiredComponent {
    fn component(component: ClusterComponent) -> Self {
        Self { name: component.name.clone(), component, sharding: None }
    }

    fn sharding(mut sharding: ClusterSharding) -> Self {
        Self {
            name: sharding.name.clone(),
            component: sharding.template.take().unwrap_or_default(),
            sharding: Some(sharding),
        }
    }
}

/// The topology that the Cluster selects. None if it has no `clusterDef`.
pub fn topology<'a>(ctx: &Context<'a>, cluster: &Cluster) -> Result<Option<&'a Topology>, Wait> {
    let name = &cluster.spec.cluster_def;
    let wanted = &cluster.spec.topology;
    if name.is_empty() {
        return if wanted.is_empty() {
            Ok(None)
        } else {
            Err(cluster.key().invalid("it has a topology but no clusterDef").at("spec.topology"))
        };
    }
    let definition = ctx.require::<ClusterDefinition>("", name).map_err(|wait| {
        let known: Vec<&str> =
            ctx.names(Kind::ClusterDefinition, &index::cluster_wide()).map(|key| key.name.as_str()).collect();
        Wait { message: format!("{}; there are {}", wait.message, known.join(", ")), ..wait }.at("spec.clusterDef")
    })?;
    validate::usable(definition, definition.status.as_ref().map(|status| &status.common))?;
    let topologies = &definition.spec.topologies;
    let found =
        topologies.iter().find(|topology| if wanted.is_empty() { topology.default } else { topology.name == *wanted });
    found.map(Some).ok_or_else(|| {
        let which = if wanted.is_empty() { "default topology".to_owned() } else { format!("topology {wanted}") };
        let known: Vec<&str> = topologies.iter().map(|topology| topology.name.as_str()).collect();
        let wait = cluster.key().invalid(format!("{} has no {which}; it has {}", definition.key(), known.join(", ")));
        wait.with_remedy("Set topology to one of them.").at("spec.topology")
    })
}

/// The field that holds a component's name: the last one if there are several, and the Cluster's name if there is none.
fn name_field(cluster: &Cluster, name: &str) -> String {
    let component = cluster
        .spec
        .component_specs
        .iter()
        .rposition(|component| component.name == name)
        .map(|index| ("componentSpecs", index));
    let sharding =
        cluster.spec.shardings.iter().rposition(|sharding| sharding.name == name).map(|index| ("shardings", index));
    sharding.or(component).map_or("metadata.name".into(), |(list, index)| format!("spec.{list}[{index}].name"))
}

/// Whether Kubernetes accepts this as the name of a Service.
pub fn is_service_name(name: &str) -> bool {
    let is_plain = name.bytes().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == b'-');
    is_plain && name.len() <= MAX_NAME && name.starts_with(|c: char| c.is_ascii_lowercase()) && !name.ends_with('-')
}

fn check_names(cluster: &Cluster, entries: &[DesiredComponent]) -> Result<(), Wait> {
    if entries.len() > MAX_COMPONENTS {
        return Err(cluster.key().invalid(format!("it has more than {MAX_COMPONENTS} components")).at("spec"));
    }
    let mut names = entries.iter().map(|desired| desired.name.as_str());
    let mut seen = BTreeSet::new();
    let invalid = |name, fault| Err(cluster.key().invalid(fault).at(name_field(cluster, name)));
    if let Some(name) = [cluster.name()].into_iter().chain(names.clone()).find(|name| !is_service_name(name)) {
        let rule = "start with a letter and hold at most 63 small letters, digits and dashes";
        return invalid(name, format!("the name {name:?} becomes part of Services' names, so it must {rule}"));
    }
    match names.find(|name| !seen.insert(*name)) {
        Some(name) => invalid(name, format!("two components are named {name}")),
        None => Ok(()),
    }
}

/// The topology's entry for a component: the one of its name, or else the longest template that is a prefix of it.
fn topology_name<'a>(topology: &'a Topology, name: &str) -> Option<&'a str> {
    let mut all = topology
        .components
        .iter()
        .map(|component| &component.name)
        .chain(topology.shardings.iter().map(|sharding| &sharding.name));
    let templates =
        topology.components.iter().filter(|component| component.template && name.starts_with(&component.name));
    all.find(|known| *known == name)
        .or(templates.map(|component| &component.name).max_by_key(|prefix| prefix.len()))
        .map(String::as_str)
}

/// Fills in the topology's definitions, and adds the components that the user left out. Those have no replicas, which
/// most definitions reject with a message that names the component.
fn complete(cluster: &Cluster, entries: &mut Vec<DesiredComponent>, topology: &Topology) -> Result<(), Wait> {
    let given: BTreeSet<String> = entries.iter().map(|desired| desired.name.clone()).collect();
    let components =
        topology.components.iter().filter(|component| !component.template && !given.contains(&component.name));
    entries.extend(components.map(|component| {
        DesiredComponent::component(ClusterComponent { name: component.name.clone(), ..Default::default() })
    }));
    let shardings = topology.shardings.iter().filter(|sharding| !given.contains(&sharding.name));
    entries.extend(shardings.map(|sharding| {
        DesiredComponent::sharding(ClusterSharding { name: sharding.name.clone(), ..Default::default() })
    }));

    for desired in entries {
        let topology_name = topology_name(topology, &desired.name);
        let (kind, own, known): (_, _, Vec<_>) = match &mut desired.sharding {
            Some(sharding) => (
                "sharding",
                &mut sharding.sharding_def,
                topology.shardings.iter().map(|sharding| (&*sharding.name, &sharding.sharding_def)).collect(),
            ),
            None => (
                "component",
                &mut desired.component.component_def,
                topology.components.iter().map(|component| (&*component.name, &component.comp_def)).collect(),
            ),
        };
        let Some((_, pattern)) = known.iter().find(|(name, _)| Some(*name) == topology_name) else {
            let names: Vec<&str> = known.iter().map(|(name, _)| *name).collect();
            let message = format!("topology {} has no {kind} named {}; it has {names:?}", topology.name, desired.name);
            return Err(cluster.key().invalid(message).at(name_field(cluster, &desired.name)));
        };
        if own.is_empty() {
            own.clone_from(pattern);
        }
    }
    Ok(())
}

/// One of the three orders that a topology can define.
#[derive(Clone, Copy, PartialEq)]
pub enum TopologyOrder {
    Provision,
    Update,
    Terminate,
}

impl TopologyOrder {
    /// The position of a component's stage in this order.
    pub fn stage(self, topology: Option<&Topology>, component: &str) -> Option<usize> {
        let orders = topology?.orders.as_ref()?;
        let topology_name = topology_name(topology?, component)?;
        let stages = match self {
            Self::Provision => &orders.provision,
            Self::Update => &orders.update,
            Self::Terminate => &orders.terminate,
        };
        stages.iter().position(|stage| stage.split(',').any(|name| name.trim() == topology_name))
    }

    /// The wait for a component of the previous stage, if `component` has to wait for one.
    pub fn blocker(
        self,
        cluster: &Cluster,
        topology: Option<&Topology>,
        component: &str,
        groups: &ComponentGroups,
    ) -> Option<Wait> {
        let before = self.stage(topology, component)?.checked_sub(1)?;
        let mut earlier = groups.iter().filter(|(name, _)| self.stage(topology, name) == Some(before));
        let (name, _) = earlier.find(|(_, other)| match self {
            Self::Provision => other.is_wanted && !other.is_steady(),
            Self::Update => {
                other.is_wanted && !other.live.is_empty() && !(other.is_steady() && other.is_applied == Some(true))
            }
            Self::Terminate => !other.is_wanted && !other.live.is_empty(),
        })?;
        let message = match self {
            Self::Provision => format!("{component} is created once it runs"),
            Self::Update => format!("{component} is updated after it"),
            Self::Terminate => format!("{component} is deleted once it is gone"),
        };
        Some(
            Key::new(Kind::Component, cluster.namespace(), &full_name(cluster, name))
                .wait(Reason::Predecessor, message),
        )
    }
}
