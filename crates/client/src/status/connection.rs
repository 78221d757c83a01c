//! How applications connect to a Cluster: its addresses, and its Databases and DatabaseUsers with their Secrets.

use anyhow::{Context, Result};
use ashlar_api::{Cluster, Wait, keys::label};
use ashlar_planner::{AnyObject, Kind, LoginResource};
use k8s_openapi::api::core::v1::Service;
use kube::Client;
use serde::Serialize;

use super::Health;
use crate::{stored, why};

/// A Service that clients can use.
#[derive(Serialize)]
pub struct Address {
    pub host: String,
    pub ports: Vec<i32>,
    /// The role of the pods behind it, or else their component.
    pub target: String,
}

/// A Database or a DatabaseUser.
#[derive(Serialize)]
pub struct Login {
    pub kind: String,
    pub namespace: String,
    pub name: String,
    /// Empty until the login works.
    pub secret: String,
    pub health: Health,
    /// The first thing that it waits for.
    pub cause: Option<Wait>,
}

pub fn addresses(services: &[Service]) -> Vec<Address> {
    let address = |service: &Service| {
        let spec = service.spec.as_ref().filter(|spec| spec.cluster_ip.as_deref() != Some("None"))?;
        let selected = [label::ROLE, label::COMPONENT].into_iter().find_map(|key| spec.selector.as_ref()?.get(key));
        Some(Address {
            host: format!("{}.{}.svc", service.name(), service.namespace()),
            ports: spec.ports.iter().flatten().map(|port| port.port).collect(),
            target: selected.cloned().unwrap_or_default(),
        })
    };
    services.iter().filter_map(address).collect()
}

/// Those that need attention come first.
pub async fn logins(client: &Client, cluster: &Cluster) -> Result<Vec<Login>> {
    let others = &cluster.spec.database_namespaces;
    let mut namespaces = Vec::from_iter(others.iter().map(String::as_str).chain([cluster.namespace()]));
    namespaces.sort_unstable();
    namespaces.dedup();
    if namespaces.contains(&"*") {
        namespaces = vec![""];
    }
    let mut all = Vec::new();
    for kind in [Kind::Database, Kind::DatabaseUser] {
        for namespace in &namespaces {
            for (key, object) in stored::list(client, kind, namespace).await?.into_iter().flatten() {
                let object = kind.parse(serde_json::to_value(object)?).with_context(|| format!("cannot read {key}"))?;
                all.extend(
                    LoginResource::of(&*object).filter(|login| login.cluster_key() == cluster.key()).map(Login::of),
                );
            }
        }
    }
    all.sort_by_key(|login| login.health);
    Ok(all)
}

impl Address {
    /// Such as `pg-postgresql-ro.default.svc:5432`.
    pub fn text(&self) -> String {
        format!("{}:{}", self.host, Vec::from_iter(self.ports.iter().map(i32::to_string)).join(", "))
    }
}

impl Login {
    fn of(login: LoginResource) -> Self {
        let cause = why::waits_of_login(login.object).into_iter().next();
        Self {
            kind: login.object.kind().to_string(),
            namespace: login.object.namespace().into(),
            name: login.object.name().into(),
            secret: login.status.and_then(|status| Some(status.binding.as_ref()?.name.clone())).unwrap_or_default(),
            health: cause.as_ref().map_or(Health::Healthy, Health::of_wait),
            cause,
        }
    }

    /// `Ready`, or the reason of its wait.
    pub fn state(&self) -> String {
        self.cause.as_ref().map_or("Ready".into(), |wait| wait.reason.to_string())
    }
}
