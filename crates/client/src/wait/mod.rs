//! Waits for applied objects, and shows what each of them is waiting for.

mod readiness;

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, bail};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Api, ListParams};
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};

use self::readiness::Sign;
pub use self::readiness::Unready;
use crate::api_error::explain;
use crate::apply::Applied;
use crate::screen::Screen;

const INTERVAL: Duration = Duration::from_millis(500);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
/// A failure that lasts this long ends the wait early. A shorter one may predate the change, or may be transient.
const FAILURE_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Waiter<'a> {
    pub client: &'a kube::Client,
    pub image_builder: Option<&'a dyn ImageBuilder>,
    pub screen: &'a Screen,
}

/// A cluster that builds its images itself, as the sandbox does.
pub trait ImageBuilder: Send + Sync {
    /// Those of the images that are still being built, or whose build has failed.
    fn blockers(&self, images: &BTreeSet<String>, screen: &Screen) -> Vec<Blocker>;
}

/// Something that is not ready, under the name that the user knows it by.
pub struct Blocker {
    pub subject: String,
    pub cause: Unready,
}

impl Waiter<'_> {
    /// Returns when all objects are ready at the same time.
    pub async fn wait(&self, objects: &[Applied], limit: Duration) -> Result<()> {
        let began = Instant::now();
        let mut last_without_failure = began;
        loop {
            let blockers = self.poll(objects).await;
            if blockers.is_empty() {
                return Ok(());
            }
            if !blockers.iter().any(|blocker| blocker.cause.has_failed) {
                last_without_failure = Instant::now();
            }
            if began.elapsed() >= limit || last_without_failure.elapsed() >= FAILURE_TIMEOUT {
                let causes: String = blockers.iter().map(|blocker| format!("\n  {}", blocker.with_remedy())).collect();
                bail!("not ready after {} s:{causes}", began.elapsed().as_secs());
            }
            self.screen.details(blockers.iter().map(Blocker::line).collect());
            sleep(INTERVAL).await;
        }
    }

    /// Reads each object once, and returns what is not ready.
    async fn poll(&self, objects: &[Applied]) -> Vec<Blocker> {
        let mut blockers = Vec::new();
        let mut images = BTreeSet::new();
        for object in objects {
            let Some(sign) = Sign::of(&object.kind) else { continue };
            let subject = object.to_string();
            let verdict = match timeout(REQUEST_TIMEOUT, self.fetch(object, sign)).await {
                Ok(Ok(Some((state, pods)))) => {
                    images.extend(pods.iter().chain([&state]).flat_map(readiness::images).map(str::to_owned));
                    readiness::notices(&state).for_each(|notice| self.screen.notice(&format!("{subject}: {notice}")));
                    sign.judge(&state, &pods)
                }
                Ok(Ok(None)) => Err(Unready::failed("it has been deleted; run this command again to create it anew")),
                Ok(Err(error)) => Err(Unready::failed(format!("{error:#}"))),
                Err(_) => Err(Unready::pending("the API server does not answer")),
            };
            if let Err(cause) = verdict {
                blockers.push(Blocker { subject, cause });
            }
        }
        let builds = self.image_builder.map(|builder| builder.blockers(&images, self.screen)).unwrap_or_default();
        if blockers.is_empty() {
            return blockers;
        }
        // Kubernetes reports a failed pull for an image that is still being built.
        if builds.iter().any(|build| !build.cause.has_failed) {
            blockers.iter_mut().for_each(|blocker| blocker.cause.has_failed = false);
        }
        builds.into_iter().chain(blockers).collect()
    }

    /// The object and its pods.
    async fn fetch(&self, object: &Applied, sign: Sign) -> Result<Option<(Value, Vec<Value>)>> {
        let Some(state) = object.api.get_opt(&object.name).await.map_err(explain)? else { return Ok(None) };
        let state = serde_json::to_value(state)?;
        let mut pods = Vec::new();
        if let Some((namespace, selector)) = object.namespace.as_ref().zip(sign.pods(&state)) {
            let api = Api::<Pod>::namespaced(self.client.clone(), namespace);
            for pod in api.list(&ListParams::default().labels(&selector)).await.map_err(explain)? {
                pods.push(serde_json::to_value(pod)?);
            }
        }
        Ok(Some((state, pods)))
    }
}

impl Blocker {
    pub fn line(&self) -> String {
        format!("{}: {}", self.subject, self.cause.reason)
    }

    fn with_remedy(&self) -> String {
        self.line() + &self.cause.remedy.as_ref().map(|remedy| format!("\n    {remedy}")).unwrap_or_default()
    }
}
