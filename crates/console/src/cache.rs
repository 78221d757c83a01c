//! The Clusters that the console shows. One watch keeps them, however often pages are requested.

use std::sync::Arc;

use anyhow::{Context, Result};
use ashlar_api::Cluster;
use ashlar_client::api_error::explain;
use ashlar_client::connection::Connection;
use futures::StreamExt;
use kube::runtime::{WatchStreamExt, reflector, reflector::Store, watcher};
use kube::{Api, ResourceExt, api::ListParams};
use tokio::sync::watch;

pub struct ClusterCache {
    clusters: Store<Cluster>,
    last_error: watch::Receiver<Option<String>>,
}

impl ClusterCache {
    /// Returns once the first list has arrived.
    pub async fn watch(connection: &Connection, is_namespaced: bool) -> Result<Self> {
        let api: Api<Cluster> = if is_namespaced { connection.api() } else { Api::all(connection.client.clone()) };
        let hint = if is_namespaced { "" } else { " of all namespaces (-n takes one)" };
        api.list(&ListParams::default().limit(1))
            .await
            .map_err(explain)
            .with_context(|| format!("cannot list the Clusters{hint}"))?;
        let (clusters, writer) = reflector::store();
        let (report, last_error) = watch::channel(None);
        let events = watcher(api, Default::default()).default_backoff().modify(|cluster| {
            cluster.managed_fields_mut().clear();
            cluster.read_legacy_fields();
        });
        tokio::spawn(events.reflect(writer).for_each(move |event| {
            report.send_replace(event.err().map(|error| error.to_string()));
            std::future::ready(())
        }));
        clusters.wait_until_ready().await?;
        Ok(Self { clusters, last_error })
    }

    pub fn clusters(&self) -> Vec<Arc<Cluster>> {
        self.clusters.state()
    }

    /// The error of the watch's latest event, if that failed.
    pub fn last_error(&self) -> Option<String> {
        self.last_error.borrow().clone()
    }
}
