//! The maintenance that runs every few seconds.

use anyhow::Result;
use ashlar_agent::Signal;
use ashlar_engine_replication::driver::{Engine, certificates};

use super::Postgres;

impl Postgres {
    pub async fn run_maintenance(&self, is_primary: bool) -> Result<()> {
        self.reload(|_| ()).await?;
        let reload = async {
            self.server.signal(Signal::SIGHUP);
            Ok(())
        };
        self.certificate.reload_if_changed(certificates(&self.context).as_ref(), reload).await?;
        let notices = if is_primary { self.maintain_primary().await } else { self.maintain_replica().await };
        self.prefer_own_login().await?;
        let notices = notices?;
        self.notices.with(|known| known.current = notices);
        Ok(())
    }

    /// The repairs all run, even if one of them fails.
    async fn maintain_primary(&self) -> Result<Vec<String>> {
        let roles = self.reconcile_roles().await;
        let results = [
            self.reconcile_overrides(self.overrides()),
            self.refuse_tablespaces(true),
            self.reconcile_slots(false).await,
            self.reconcile_pooler_login().await,
        ];
        if !self.describe_primary().await?.1.has_checkpoint {
            self.checkpoint().await?;
        }
        results.into_iter().collect::<Result<()>>()?;
        Ok([roles?, self.primary_notices().await?].concat())
    }

    async fn maintain_replica(&self) -> Result<Vec<String>> {
        if !self.raised.get().is_empty() && self.raised_limits().await?.is_empty() {
            tracing::info!("restarting, since the primary has the lower limits now");
            self.server.signal(Signal::SIGINT);
            return Ok(Vec::new());
        }
        self.reconcile_overrides(self.overrides())?;
        self.sync_with_primary().await?;
        if self.is_paused_by_a_limit().await? {
            tracing::info!("restarting, since the primary has higher limits now");
            self.server.signal(Signal::SIGINT);
            return Ok(Vec::new());
        }
        self.replica_notices().await
    }
}
