//! The objects as KubeBlocks has left them. They stay untyped, so that a field which Ashlar does not know survives.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use ashlar_api::keys::{annotation, label};
use ashlar_client::stored;
use ashlar_planner::{Family, Key, Kind};
use kube::{Client, ResourceExt, api::DynamicObject};

/// The operator's name as a field manager.
pub const MANAGER: &str = "ashlar";

pub struct Inventory {
    /// Includes the objects outside `only`, because Clusters may refer to them.
    pub objects: BTreeMap<Key, DynamicObject>,
    /// The namespaces to take over. If it is empty, everything is taken over.
    pub only: Vec<String>,
    /// The field managers of KubeBlocks' controllers. Their names depend on its version and its flags.
    pub managers: BTreeSet<String>,
}

/// Whether a Component or an InstanceSet has yet to be handed over.
pub fn is_kubeblocks(object: &DynamicObject) -> bool {
    object.annotations().contains_key(annotation::KUBEBLOCKS_GENERATION)
}

pub fn label<'a>(object: &'a DynamicObject, name: &str) -> &'a str {
    object.labels().get(name).map_or("", String::as_str)
}

pub fn status_writers(object: &DynamicObject) -> impl Iterator<Item = &str> {
    let entries = object.managed_fields().iter().filter(|entry| entry.subresource.as_deref() == Some("status"));
    entries.filter_map(|entry| entry.manager.as_deref())
}

impl Inventory {
    pub async fn read(client: &Client, only: &[String]) -> Result<Self> {
        let mut objects = BTreeMap::new();
        for &kind in Kind::ALL
            .iter()
            .filter(|kind| ashlar_planner::registry().reads(Family::Clusters, **kind) && **kind != Kind::EndpointSlice)
        {
            objects.extend(stored::list(client, kind, "").await?.into_iter().flatten());
        }
        Ok(Self::new(objects, only))
    }

    pub fn new(objects: BTreeMap<Key, DynamicObject>, only: &[String]) -> Self {
        let planned = objects.iter().filter(|(key, _)| ashlar_planner::is_served(key.kind));
        let writers = planned.flat_map(|(_, object)| status_writers(object));
        let managers = writers.filter(|name| !name.starts_with(MANAGER) && !name.starts_with("kubectl"));
        Self { managers: managers.map(String::from).collect(), objects, only: only.into() }
    }

    /// Whether the object is taken over. With `only`, KubeBlocks goes on running and keeps all cluster-scoped objects.
    pub fn includes(&self, key: &Key) -> bool {
        self.only.is_empty() || self.only.contains(&key.namespace)
    }

    /// The objects of a kind that are taken over.
    pub fn of(&self, kind: Kind) -> impl Iterator<Item = (&Key, &DynamicObject)> {
        let from_first = self.objects.range(Key::new(kind, "", "")..);
        from_first.take_while(move |(key, _)| key.kind == kind).filter(|(key, _)| self.includes(key))
    }

    /// The Clusters that have yet to be handed over.
    pub fn clusters(&self) -> impl Iterator<Item = (&Key, &DynamicObject)> {
        let theirs = self.of(Kind::Component).filter(|(_, component)| is_kubeblocks(component));
        let keys = BTreeSet::from_iter(theirs.map(|(key, component)| Self::cluster_of(key, component)));
        keys.into_iter().filter_map(|key| self.objects.get_key_value(&key))
    }

    pub fn cluster_of(key: &Key, object: &DynamicObject) -> Key {
        let name = if key.kind == Kind::Cluster { &key.name } else { label(object, label::INSTANCE) };
        Key::new(Kind::Cluster, &key.namespace, name)
    }

    /// The Component that the object's labels name, if that Component has yet to be handed over.
    pub fn component_of(&self, key: &Key, object: &DynamicObject) -> Option<&DynamicObject> {
        let name = format!("{}-{}", label(object, label::INSTANCE), label(object, label::COMPONENT));
        self.objects.get(&Key::new(Kind::Component, &key.namespace, &name)).filter(|component| is_kubeblocks(component))
    }
}
