//! What the driver looks after every few seconds.

use anyhow::Result;
use ashlar_agent::Signal;
use ashlar_engine_replication::driver::{Engine, certificates};

use super::Postgres;

impl Postgres {
    pub async fn look_after(&self, is_leading: bool) -> Result<()> {
        self.reload(|_| ()).await?;
        let reload = async {
            self.server.signal(Signal::SIGHUP);
            Ok(())
        };
        self.certificate.reload_if_changed(certificates(&self.context).as_ref(), reload).await?;
        let notices = if is_leading { self.tend_primary().await } else { self.tend_replica().await };
        self.prefer_own_login().await?;
        let notices = notices?;
        self.notices.with(|it| it.current = notices);
        Ok(())
    }

    /// Each part is done whatever becomes of the others.
    async fn tend_primary(&self) -> Result<Vec<String>> {
        let roles = self.keep_roles().await;
        let kept = [self.keep_overrides(self.overrides()), self.refuse_tablespaces(true), self.keep_slots(false).await];
        if !self.describe().await?.1.has_checkpoint {
            self.checkpoint().await?;
        }
        kept.into_iter().collect::<Result<()>>()?;
        Ok([roles?, self.primary_notices().await?].concat())
    }

    async fn tend_replica(&self) -> Result<Vec<String>> {
        if !self.raised.get().is_empty() && self.raised_limits().await?.is_empty() {
            tracing::info!("restarting, since the primary has the lower limits now");
            self.server.signal(Signal::SIGINT);
            return Ok(Vec::new());
        }
        self.keep_overrides(self.overrides())?;
        self.follow_primary().await?;
        if self.is_paused_by_a_limit().await? {
            tracing::info!("restarting, since the primary has higher limits now");
            self.server.signal(Signal::SIGINT);
            return Ok(Vec::new());
        }
        self.replica_notices().await
    }
}
