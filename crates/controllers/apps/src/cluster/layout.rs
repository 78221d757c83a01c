//! Which members a Cluster has, and in which order they come, change and go.

use std::collections::BTreeSet;

use ashlar_api::{Cluster, ClusterComponent, ClusterDefinition, ClusterSharding, Reason, Topology, Wait};
use ashlar_kinds::{AnyObject, Key, Kind};
use ashlar_runtime::Context;
use ashlar_shared::{index, validate};

use super::{Members, full_name};

const MAX_MEMBERS: usize = 128;
const MAX_NAME: usize = 63;

pub struct Layout<'a> {
    pub topology: Option<&'a Topology>,
    pub wishes: Vec<Wish>,
}

/// A member as the user and the topology ask for it, with the topology's definitions filled in.
pub struct Wish {
    pub name: String,
    /// For a sharding, its template.
    pub component: ClusterComponent,
    pub sharding: Option<ClusterSharding>,
}

impl<'a> Layout<'a> {
    pub fn of(ctx: &Context<'a>, cluster: &Cluster) -> Result<Self, Wait> {
        let topology = topology(ctx, cluster)?;
        let components = cluster.spec.component_specs.iter().cloned().map(Wish::component);
        let mut wishes: Vec<Wish> =
            components.chain(cluster.spec.shardings.iter().cloned().map(Wish::sharding)).collect();
        check_names(cluster, &wishes)?;
        if let Some(topology) = topology {
            complete(cluster, &mut wishes, topology)?;
        }
        if wishes.is_empty() {
            return Err(cluster.key().invalid("it has no clusterDef, no componentSpecs and no shardings").at("spec"));
        }
        Ok(Self { topology, wishes })
    }
}

impl Wish {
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
    let found = topologies.iter().find(|it| if wanted.is_empty() { it.default } else { it.name == *wanted });
    found.map(Some).ok_or_else(|| {
        let which = if wanted.is_empty() { "default topology".to_owned() } else { format!("topology {wanted}") };
        let known: Vec<&str> = topologies.iter().map(|topology| topology.name.as_str()).collect();
        let wait = cluster.key().invalid(format!("{} has no {which}; it has {}", definition.key(), known.join(", ")));
        wait.with_remedy("Set topology to one of them.").at("spec.topology")
    })
}

/// Where the user names a member, if at all. Of two with one name, the later.
fn name_field(cluster: &Cluster, name: &str) -> String {
    let component =
        cluster.spec.component_specs.iter().rposition(|it| it.name == name).map(|index| ("componentSpecs", index));
    let sharding = cluster.spec.shardings.iter().rposition(|it| it.name == name).map(|index| ("shardings", index));
    sharding.or(component).map_or("metadata.name".into(), |(list, index)| format!("spec.{list}[{index}].name"))
}

pub fn is_service_name(name: &str) -> bool {
    let is_plain = name.bytes().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == b'-');
    is_plain && name.len() <= MAX_NAME && name.starts_with(|c: char| c.is_ascii_lowercase()) && !name.ends_with('-')
}

fn check_names(cluster: &Cluster, wishes: &[Wish]) -> Result<(), Wait> {
    if wishes.len() > MAX_MEMBERS {
        return Err(cluster.key().invalid(format!("it has more than {MAX_MEMBERS} members")).at("spec"));
    }
    let members = wishes.iter().map(|wish| wish.name.as_str());
    let mut seen = BTreeSet::new();
    let invalid = |name, fault| Err(cluster.key().invalid(fault).at(name_field(cluster, name)));
    if let Some(name) = [cluster.name()].into_iter().chain(members.clone()).find(|name| !is_service_name(name)) {
        let rule = "start with a letter and hold at most 63 small letters, digits and dashes";
        return invalid(name, format!("the name {name:?} becomes part of Services' names, so it must {rule}"));
    }
    members
        .into_iter()
        .find(|name| !seen.insert(*name))
        .map_or(Ok(()), |name| invalid(name, format!("two members are named {name}")))
}

/// The topology's name for a member.
fn place<'a>(topology: &'a Topology, name: &str) -> Option<&'a str> {
    let mut all = topology.components.iter().map(|it| &it.name).chain(topology.shardings.iter().map(|it| &it.name));
    let templates = topology.components.iter().filter(|it| it.template && name.starts_with(&it.name));
    all.find(|known| *known == name).or(templates.map(|it| &it.name).max_by_key(|it| it.len())).map(String::as_str)
}

/// Members that the user leaves out are added without replicas, which most definitions refuse by name.
fn complete(cluster: &Cluster, wishes: &mut Vec<Wish>, topology: &Topology) -> Result<(), Wait> {
    let given: BTreeSet<String> = wishes.iter().map(|wish| wish.name.clone()).collect();
    let components = topology.components.iter().filter(|it| !it.template && !given.contains(&it.name));
    wishes
        .extend(components.map(|it| Wish::component(ClusterComponent { name: it.name.clone(), ..Default::default() })));
    let shardings = topology.shardings.iter().filter(|it| !given.contains(&it.name));
    wishes.extend(shardings.map(|it| Wish::sharding(ClusterSharding { name: it.name.clone(), ..Default::default() })));

    for wish in wishes {
        let place = place(topology, &wish.name);
        let (kind, own, known): (_, _, Vec<_>) = match &mut wish.sharding {
            Some(it) => (
                "sharding",
                &mut it.sharding_def,
                topology.shardings.iter().map(|it| (&*it.name, &it.sharding_def)).collect(),
            ),
            None => (
                "component",
                &mut wish.component.component_def,
                topology.components.iter().map(|it| (&*it.name, &it.comp_def)).collect(),
            ),
        };
        let Some((_, pattern)) = known.iter().find(|(name, _)| Some(*name) == place) else {
            let names: Vec<&str> = known.iter().map(|(name, _)| *name).collect();
            let message = format!("topology {} has no {kind} named {}; it has {names:?}", topology.name, wish.name);
            return Err(cluster.key().invalid(message).at(name_field(cluster, &wish.name)));
        };
        if own.is_empty() {
            own.clone_from(pattern);
        }
    }
    Ok(())
}

#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    Provision,
    Update,
    Terminate,
}

impl Order {
    pub fn stage(self, topology: Option<&Topology>, member: &str) -> Option<usize> {
        let orders = topology?.orders.as_ref()?;
        let place = place(topology?, member)?;
        let stages = match self {
            Self::Provision => &orders.provision,
            Self::Update => &orders.update,
            Self::Terminate => &orders.terminate,
        };
        stages.iter().position(|stage| stage.split(',').any(|name| name.trim() == place))
    }

    /// The member of the stage before that `member` has to wait for.
    pub fn obstacle(
        self,
        cluster: &Cluster,
        topology: Option<&Topology>,
        member: &str,
        members: &Members,
    ) -> Option<Wait> {
        let before = self.stage(topology, member)?.checked_sub(1)?;
        let mut earlier = members.iter().filter(|(name, _)| self.stage(topology, name) == Some(before));
        let (name, _) = earlier.find(|(_, other)| match self {
            Self::Provision => other.is_wanted && !other.is_at_rest(),
            Self::Update => {
                other.is_wanted && !other.live.is_empty() && !(other.is_at_rest() && other.is_applied == Some(true))
            }
            Self::Terminate => !other.is_wanted && !other.live.is_empty(),
        })?;
        let message = match self {
            Self::Provision => format!("{member} is created once it runs"),
            Self::Update => format!("{member} is updated after it"),
            Self::Terminate => format!("{member} is deleted once it is gone"),
        };
        Some(
            Key::new(Kind::Component, cluster.namespace(), &full_name(cluster, name))
                .wait(Reason::Predecessor, message),
        )
    }
}
