//! The model of a Cluster's status that both the commands and the console show. Its JSON form is documented.

mod components;
mod connection;
pub mod history;
mod summary;
mod transfers;

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use ashlar_api::{Cluster, ClusterComponentStatus, ComponentSettings, keys::label, operations::OpsRequest};
use ashlar_planner::Kind;
use kube::ResourceExt;
use serde::Serialize;

pub use self::components::{Component, PodGroup, Replica};
pub use self::connection::{Address, Login};
pub use self::summary::{Health, Summary};
pub use self::transfers::Transfer;
use crate::connection::Connection;
use crate::why::{self, Explanation};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    #[serde(flatten)]
    pub summary: Summary,
    #[serde(rename = "members")]
    pub components: Vec<Component>,
    /// The Clusters that this one refers to with `serviceRefs`.
    pub uses: BTreeSet<Reference>,
    pub addresses: Vec<Address>,
    /// The Databases and DatabaseUsers that refer to this Cluster.
    pub logins: Vec<Login>,
    pub notices: Vec<String>,
    pub operations: Vec<history::Operation>,
    pub backups: Vec<history::BackupSummary>,
    /// The backups and restores that are moving data.
    pub transfers: Vec<Transfer>,
    /// The same as the output of `ashlar why`.
    pub why: Explanation,
    /// An error for each part that could not be read, and is therefore missing here.
    pub unreadable: Vec<String>,
    #[serde(skip)]
    pub cluster: Cluster,
    /// The Cluster's unfinished OpsRequests, oldest first.
    #[serde(skip)]
    pub queue: Vec<OpsRequest>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Reference {
    pub namespace: String,
    pub name: String,
}

/// The label selector of a Cluster's objects.
pub fn selector(cluster: &str) -> String {
    format!("{}={cluster}", label::INSTANCE)
}

/// A list that cannot be read counts as empty, and its error is recorded, so that the rest can still be shown.
fn or_note<T>(result: Result<Vec<T>>, unreadable: &mut Vec<String>) -> Vec<T> {
    result.unwrap_or_else(|error| {
        unreadable.push(format!("{error:#}"));
        Vec::new()
    })
}

impl Status {
    pub async fn read(connection: &Connection, name: &str) -> Result<Self> {
        let key = connection.key(Kind::Cluster, name);
        let own = selector(name);
        let (cluster, why, sets, pods, requests, backups, restores, services) = tokio::join!(
            connection.cluster(name),
            why::examine(connection, &key),
            connection.list(&own),
            connection.list(&own),
            connection.list(""),
            connection.list(&own),
            connection.list(&own),
            connection.list(&own),
        );
        let cluster = cluster?;
        let why = why?.with_context(|| connection.absence(&key))?;
        let logins = self::connection::logins(&connection.client, &cluster).await;
        let mut unreadable = Vec::new();
        let conditions = cluster.status.iter().flat_map(|status| &status.conditions);
        let notices = conditions.filter(|condition| {
            ["Misconfigured", "Notice", "FieldsIgnored"].contains(&condition.type_.as_str())
                && condition.status == "True"
        });
        let requests: Vec<OpsRequest> = or_note(requests, &mut unreadable);
        let mut queue = Vec::from_iter(
            requests.iter().filter(|request| request.spec.cluster_name == name && !request.phase().is_final()).cloned(),
        );
        queue.sort_by_key(|request| request.metadata.creation_timestamp.clone());
        let backups = or_note(backups, &mut unreadable);
        Ok(Self {
            summary: Summary::of(&cluster),
            components: components::of(&cluster, &or_note(sets, &mut unreadable), &or_note(pods, &mut unreadable)),
            uses: references(&cluster),
            addresses: self::connection::addresses(&or_note(services, &mut unreadable)),
            logins: or_note(logins, &mut unreadable),
            notices: notices.flat_map(|condition| condition.message.lines()).map(Into::into).collect(),
            operations: history::operations(&requests, name),
            backups: history::backups(&backups),
            // Roles that were written for an earlier release need not allow reading Restores.
            transfers: Transfer::all(&backups, &restores.unwrap_or_default()),
            why,
            unreadable,
            cluster,
            queue,
        })
    }

    /// The component of this name. Without a name it is the main component, which clients connect to: the first that
    /// has a leader, or else the first.
    pub fn component(&self, name: Option<&str>) -> Result<&Component> {
        let found = match name {
            Some(name) => self.components.iter().find(|component| component.name == name),
            None => self
                .components
                .iter()
                .find(|component| component.pods().any(|pod| pod.is_leader))
                .or(self.components.first()),
        };
        let names = || Vec::from_iter(self.components.iter().map(|component| component.name.as_str())).join(", ");
        found.with_context(|| {
            format!("{} has no component {}; it has: {}", self.why.object, name.unwrap_or("yet"), names())
        })
    }

    /// Finds a pod by its full name in any component, or by a suffix such as its ordinal in the given component.
    pub fn pod(&self, component: Option<&str>, name: &str) -> Result<(&Component, &PodGroup, &Replica)> {
        let main = self.component(component)?;
        let all = self.components.iter().flat_map(|component| {
            component.groups.iter().flat_map(move |group| group.pods.iter().map(move |pod| (component, group, pod)))
        });
        let suffix = format!("-{name}");
        let is_meant = |component: &Component, pod: &Replica| {
            pod.name == name || (component.name == main.name && pod.name.ends_with(&suffix))
        };
        match Vec::from_iter(all.clone().filter(|(component, _, pod)| is_meant(component, pod)))[..] {
            [only] => Ok(only),
            _ => {
                let names = Vec::from_iter(all.take(24).map(|(.., pod)| pod.name.as_str())).join(", ");
                anyhow::bail!("{name} does not name one pod of {}; it has: {names}", self.why.object)
            }
        }
    }

    pub fn settings(&self, component: &str) -> Option<&ComponentSettings> {
        all_settings(&self.cluster).find_map(|(name, settings)| (name == component).then_some(settings))
    }
}

/// The name and settings of each sharding and component in the spec.
pub fn all_settings(cluster: &Cluster) -> impl Iterator<Item = (&str, &ComponentSettings)> {
    let shardings = cluster
        .spec
        .shardings
        .iter()
        .filter_map(|sharding| Some((sharding.name.as_str(), &sharding.template.as_ref()?.settings)));
    shardings.chain(cluster.spec.component_specs.iter().map(|spec| (spec.name.as_str(), &spec.settings)))
}

/// The Clusters that this one refers to with `serviceRefs`.
pub fn references(cluster: &Cluster) -> BTreeSet<Reference> {
    let reference = |service_ref: &ashlar_api::ServiceRef| {
        let name = service_ref
            .cluster_service_selector
            .as_ref()
            .map_or(&service_ref.cluster, |selector| &selector.cluster)
            .clone();
        let namespace =
            if service_ref.namespace.is_empty() { cluster.namespace()? } else { service_ref.namespace.clone() };
        (!name.is_empty()).then_some(Reference { namespace, name })
    };
    all_settings(cluster).flat_map(|(_, settings)| &settings.service_refs).filter_map(reference).collect()
}

/// The components in the spec's order, followed by those that only the topology adds.
fn component_names(cluster: &Cluster) -> Vec<&str> {
    let known = cluster
        .status
        .iter()
        .flat_map(|status| status.shardings.keys().chain(status.components.keys()))
        .map(String::as_str);
    let mut seen = BTreeSet::new();
    all_settings(cluster)
        .map(|(name, _)| name)
        .chain(known)
        .filter(|name| !name.is_empty() && seen.insert(*name))
        .collect()
}

fn component_status<'a>(cluster: &'a Cluster, name: &str) -> Option<&'a ClusterComponentStatus> {
    let status = cluster.status.as_ref()?;
    status.components.get(name).or(status.shardings.get(name).map(|sharding| &sharding.common))
}
