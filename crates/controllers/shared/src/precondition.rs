//! When an action of a whole Component may run.

use ashlar_api::{Action, Cluster, Component, InstanceSet, Phase, Reason, Wait};
use ashlar_kinds::AnyObject;
use ashlar_runtime::Context;

use crate::{lookup::cluster_of, validate::Invalid};

#[derive(Clone, Copy, PartialEq, strum::Display, strum::EnumString)]
pub enum Precondition {
    #[strum(serialize = "", to_string = "Immediately")]
    Immediately,
    RuntimeReady,
    ComponentReady,
    ClusterReady,
}

impl Precondition {
    pub fn of(action: &Action) -> Result<Self, Invalid> {
        let name = &action.pre_condition;
        name.parse().map_err(|_| Invalid::new(format!("the preCondition {name:?} is unknown")))
    }

    pub fn holds(self, ctx: &Context, component: &Component) -> bool {
        let is_running = |phase| phase == Some(Phase::Running);
        match self {
            Self::Immediately => true,
            Self::RuntimeReady => {
                let set = ctx.get::<InstanceSet>(component.namespace(), component.name());
                let status = set.and_then(|set| {
                    set.status.as_ref().filter(|status| status.observed_generation == set.metadata.generation)
                });
                status.is_some_and(|status| status.instance_status.iter().all(|pod| pod.ready && pod.up_to_date))
            }
            Self::ComponentReady => is_running(component.status.as_ref().and_then(|status| status.phase)),
            Self::ClusterReady => {
                let cluster = cluster_of(ctx, component)
                    .and_then(|cluster| ctx.get::<Cluster>(cluster.namespace(), cluster.name()));
                is_running(cluster.and_then(|cluster| cluster.status.as_ref()?.phase))
            }
        }
    }

    /// Succeeds if the action's precondition holds for the Component.
    pub fn check(ctx: &Context, component: &Component, name: &str, action: &Action) -> Result<(), Wait> {
        let precondition = Self::of(action).map_err(|fault| component.key().invalid(format!("{name}: {fault}")))?;
        let wait = || component.key().wait(Reason::Reconciling, format!("{name} waits for {precondition}"));
        if precondition.holds(ctx, component) { Ok(()) } else { Err(wait()) }
    }
}
