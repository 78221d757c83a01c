//! Leader election. No clock is compared with another host's: a lease has run out when this process has seen it
//! unchanged for its whole duration.

use std::{collections::BTreeSet, time::Duration};

use ashlar_api::keys::annotation;
use jiff::Timestamp;
use k8s_openapi::{api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime};
use kube::{Api, Client};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::health::Readiness;

const DURATION: Duration = Duration::from_secs(30);
const RENEW_EVERY: Duration = Duration::from_secs(10);
/// The leader stops this long after the last renewal began, well before anyone else may start.
const RENEW_WITHIN: Duration = Duration::from_secs(24);
const RETRY_EVERY: Duration = Duration::from_secs(2);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(6);

/// One operator's part in the election.
pub struct Election {
    leases: Api<Lease>,
    name: &'static str,
    identity: String,
    /// The watched namespaces. They are written on the lease, so that `ashlar why` can tell that an object is not
    /// watched.
    watched: Option<String>,
    /// The lease as last seen, and when that version was first seen.
    seen: Option<(Lease, Instant)>,
}

impl Election {
    pub fn new(
        client: Client,
        namespace: &str,
        name: &'static str,
        identity: &str,
        watched: &BTreeSet<String>,
    ) -> Self {
        let watched = (!watched.is_empty()).then(|| Vec::from_iter(watched.iter().cloned()).join(","));
        Self { leases: Api::namespaced(client, namespace), name, identity: identity.into(), watched, seen: None }
    }

    /// Returns once this operator holds the lease.
    pub async fn acquire(&mut self, readiness: &Readiness) {
        loop {
            let result = self.attempt().await;
            readiness.set(result.is_ok());
            match result {
                Ok(true) => return tracing::info!("leading, as {}", self.identity),
                Ok(false) => {}
                Err(error) => tracing::warn!("cannot reach the lease: {error:#}"),
            }
            sleep(RETRY_EVERY).await;
        }
    }

    /// Renews the lease, and returns when it is lost.
    pub async fn keep_renewing(&mut self) {
        while let Some((_, renewed)) = self.seen {
            let renewal = async {
                sleep(RENEW_EVERY).await;
                loop {
                    match self.attempt().await {
                        Ok(is_held) => return is_held,
                        Err(error) => tracing::warn!("cannot renew the lease: {error:#}"),
                    }
                    sleep(RETRY_EVERY).await;
                }
            };
            if timeout_at(renewed + RENEW_WITHIN, renewal).await != Ok(true) {
                return tracing::warn!("the lease is lost; standing by");
            }
        }
    }

    /// Gives the lease up, so that the next operator can start at once.
    pub async fn release(self) {
        if let Some((mut lease, _)) = self.seen.filter(|(lease, _)| holder(lease) == self.identity) {
            lease.spec.get_or_insert_default().holder_identity = None;
            let _ = timeout(REQUEST_TIMEOUT, self.leases.replace(self.name, &Default::default(), &lease)).await;
        }
    }

    async fn attempt(&mut self) -> anyhow::Result<bool> {
        let result = timeout(REQUEST_TIMEOUT, self.acquire_or_renew()).await;
        if !matches!(result, Ok(Ok(_))) {
            // The write may have gone through or not, so the next attempt reads first.
            self.seen.take_if(|(lease, _)| holder(lease) == self.identity);
        }
        Ok(result??)
    }

    async fn acquire_or_renew(&mut self) -> kube::Result<bool> {
        let started = Instant::now();
        let own = self.seen.as_ref().map(|(lease, _)| lease).filter(|lease| holder(lease) == self.identity);
        let mut lease = match own {
            Some(lease) => lease.clone(),
            None => self.leases.get_opt(self.name).await?.unwrap_or_default(),
        };
        let is_own = holder(&lease) == self.identity;
        if !is_own && !holder(&lease).is_empty() {
            self.seen.take_if(|(seen, _)| seen.metadata.resource_version != lease.metadata.resource_version);
            if self.seen.get_or_insert_with(|| (lease.clone(), Instant::now())).1.elapsed() < DURATION {
                return Ok(false);
            }
        }
        let spec = lease.spec.get_or_insert_default();
        let now = MicroTime(Timestamp::now());
        if !is_own {
            spec.holder_identity = Some(self.identity.clone());
            spec.acquire_time = Some(now.clone());
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        spec.lease_duration_seconds = DURATION.as_secs().try_into().ok();
        spec.renew_time = Some(now);
        let annotations = lease.metadata.annotations.get_or_insert_default();
        annotations.remove(annotation::WATCHED_NAMESPACES);
        annotations.extend(self.watched.clone().map(|names| (annotation::WATCHED_NAMESPACES.into(), names)));
        let written = match lease.metadata.name.replace(self.name.into()) {
            Some(_) => self.leases.replace(self.name, &Default::default(), &lease).await?,
            None => self.leases.create(&Default::default(), &lease).await?,
        };
        self.seen = Some((written, started));
        Ok(true)
    }
}

fn holder(lease: &Lease) -> &str {
    lease.spec.as_ref().and_then(|spec| spec.holder_identity.as_deref()).unwrap_or_default()
}
