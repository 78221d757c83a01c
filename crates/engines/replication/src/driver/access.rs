//! Who may connect. The last word of the operator is saved, so that a container that resumes without it opens nothing.

use std::{convert::Infallible, fs};

use anyhow::Result;
use ashlar_agent::Context;
use ashlar_engine_kit::driver::write_durably;
use ashlar_protocol::access::Access;
use tokio::time::sleep;

use super::{Engine, ReplicationDriver, certificates, primary::TICK};

/// It lasts as long as the pod, as the saved role does.
const FILE: &str = "/tmp/ashlar-access.json";

/// The access that the engine is to have.
pub fn access(context: &Context) -> Access {
    let saved = || serde_json::from_slice(&fs::read(context.path(FILE)).ok()?).ok();
    let access: Access = context.configuration().map_or_else(saved, |sent| sent.access.clone()).unwrap_or_default();
    Access { requires_tls: access.requires_tls && certificates(context).is_some(), ..access }
}

impl<E: Engine> ReplicationDriver<E> {
    pub async fn follow_access(&self) -> Infallible {
        let mut configurations = self.context.watch_configuration();
        let mut applied = None;
        loop {
            let wanted = configurations.borrow_and_update().as_ref().map(|sent| sent.access.clone());
            if let Some(access) = wanted.clone().filter(|_| wanted != applied) {
                if self.apply_access(access).await.is_err() {
                    // The engine is starting. The operator reports a pod that stays behind.
                    sleep(TICK).await;
                    continue;
                }
                applied = wanted;
            }
            let _ = configurations.changed().await;
        }
    }

    async fn apply_access(&self, access: Option<Access>) -> Result<()> {
        write_durably(&self.context.path(FILE), &serde_json::to_vec(&access)?)?;
        self.engine.apply_access().await?;
        self.context.set_access(access);
        Ok(())
    }
}
