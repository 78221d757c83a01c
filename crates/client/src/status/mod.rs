//! The one model of a Cluster's status, which the commands and the console show.

mod components;
pub mod history;
mod summary;

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use ashlar_api::{Cluster, ClusterComponentStatus, ComponentSettings, keys::label, operations::OpsRequest};
use ashlar_planner::Kind;
use kube::ResourceExt;
use serde::Serialize;

pub use self::components::{Group, Instance, Member};
pub use self::summary::{Health, Summary};
use crate::connection::Connection;
use crate::why::{self, Explanation};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    #[serde(flatten)]
    pub summary: Summary,
    pub members: Vec<Member>,
    /// The Clusters that it refers to.
    pub uses: BTreeSet<Reference>,
    pub notices: Vec<String>,
    pub operations: Vec<history::Operation>,
    pub backups: Vec<history::Copy>,
    /// What `ashlar why` gives.
    pub why: Explanation,
    /// What could not be read, and is therefore missing here.
    pub unreadable: Vec<String>,
    #[serde(skip)]
    pub cluster: Cluster,
    /// Its requests that have not ended, oldest first.
    #[serde(skip)]
    pub queue: Vec<OpsRequest>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Reference {
    pub namespace: String,
    pub name: String,
}

pub fn selector(cluster: &str) -> String {
    format!("{}={cluster}", label::INSTANCE)
}

fn or_note<T>(result: Result<Vec<T>>, unreadable: &mut Vec<String>) -> Vec<T> {
    result.map_err(|error| unreadable.push(format!("{error:#}"))).unwrap_or_default()
}

impl Status {
    pub async fn read(connection: &Connection, name: &str) -> Result<Self> {
        let key = connection.key(Kind::Cluster, name);
        let own = selector(name);
        let (cluster, why, sets, pods, requests, backups) = tokio::join!(
            connection.cluster(name),
            why::examine(connection, &key),
            connection.list(&own),
            connection.list(&own),
            connection.list(""),
            connection.list(&own),
        );
        let cluster = cluster?;
        let why = why?.with_context(|| connection.absence(&key))?;
        let mut unreadable = Vec::new();
        let conditions = cluster.status.iter().flat_map(|status| &status.conditions);
        let notices = conditions.filter(|it| {
            ["Misconfigured", "Notice", "FieldsIgnored"].contains(&it.type_.as_str()) && it.status == "True"
        });
        let requests: Vec<OpsRequest> = or_note(requests, &mut unreadable);
        let mut queue = Vec::from_iter(
            requests.iter().filter(|it| it.spec.cluster_name == name && !it.phase().is_final()).cloned(),
        );
        queue.sort_by_key(|request| request.metadata.creation_timestamp.clone());
        Ok(Self {
            summary: Summary::of(&cluster),
            members: components::of(&cluster, &or_note(sets, &mut unreadable), &or_note(pods, &mut unreadable)),
            uses: references(&cluster),
            notices: notices.flat_map(|condition| condition.message.lines()).map(Into::into).collect(),
            operations: history::operations(&requests, name),
            backups: history::backups(&or_note(backups, &mut unreadable)),
            why,
            unreadable,
            cluster,
            queue,
        })
    }

    /// Without a name, the one that clients talk to: the first that has a leader, or else the first.
    pub fn member(&self, name: Option<&str>) -> Result<&Member> {
        let found = match name {
            Some(name) => self.members.iter().find(|member| member.name == name),
            None => self.members.iter().find(|it| it.pods().any(|pod| pod.is_leader)).or(self.members.first()),
        };
        let names = || Vec::from_iter(self.members.iter().map(|member| member.name.as_str())).join(", ");
        found.with_context(|| {
            format!("{} has no component {}; it has: {}", self.why.object, name.unwrap_or("yet"), names())
        })
    }

    /// By its whole name, or by the end of it, such as its number.
    pub fn pod(&self, member: Option<&str>, name: &str) -> Result<(&Member, &Group, &Instance)> {
        let main = self.member(member)?;
        let all = self.members.iter().flat_map(|member| {
            member.components.iter().flat_map(move |group| group.pods.iter().map(move |pod| (member, group, pod)))
        });
        let suffix = format!("-{name}");
        let is_meant = |member: &Member, pod: &Instance| {
            pod.name == name || (member.name == main.name && pod.name.ends_with(&suffix))
        };
        match Vec::from_iter(all.clone().filter(|(member, _, pod)| is_meant(member, pod)))[..] {
            [only] => Ok(only),
            _ => {
                let names = Vec::from_iter(all.take(24).map(|(.., pod)| pod.name.as_str())).join(", ");
                anyhow::bail!("{name} does not name one pod of {}; it has: {names}", self.why.object)
            }
        }
    }

    pub fn settings(&self, member: &str) -> Option<&ComponentSettings> {
        all_settings(&self.cluster).find_map(|(name, settings)| (name == member).then_some(settings))
    }
}

pub fn all_settings(cluster: &Cluster) -> impl Iterator<Item = (&str, &ComponentSettings)> {
    let shardings =
        cluster.spec.shardings.iter().filter_map(|it| Some((it.name.as_str(), &it.template.as_ref()?.settings)));
    shardings.chain(cluster.spec.component_specs.iter().map(|it| (it.name.as_str(), &it.settings)))
}

pub fn references(cluster: &Cluster) -> BTreeSet<Reference> {
    let reference = |it: &ashlar_api::ServiceRef| {
        let name = it.cluster_service_selector.as_ref().map_or(&it.cluster, |selector| &selector.cluster).clone();
        let namespace = Some(it.namespace.clone()).filter(|it| !it.is_empty()).or(cluster.namespace())?;
        (!name.is_empty()).then_some(Reference { namespace, name })
    };
    all_settings(cluster).flat_map(|(_, settings)| &settings.service_refs).filter_map(reference).collect()
}

/// As the spec lists them, and then those that only its topology has.
fn member_names(cluster: &Cluster) -> Vec<&str> {
    let known =
        cluster.status.iter().flat_map(|it| it.shardings.keys().chain(it.components.keys())).map(String::as_str);
    let mut seen = BTreeSet::new();
    all_settings(cluster)
        .map(|(name, _)| name)
        .chain(known)
        .filter(|name| !name.is_empty() && seen.insert(*name))
        .collect()
}

fn member_status<'a>(cluster: &'a Cluster, name: &str) -> Option<&'a ClusterComponentStatus> {
    let status = cluster.status.as_ref()?;
    status.components.get(name).or(status.shardings.get(name).map(|sharding| &sharding.common))
}
