//! Actions that concern a whole Component.

use ashlar_api::{Action, Cluster, Component, InstanceSet, Phase, Reason, Wait, keys::annotation::POST_PROVISION_DONE};

use super::{Subject, cluster_of};
use crate::{AnyObject, Event, Key, Kind, action::Request, kind::Labels, pass::Pass, pods};

#[derive(Clone, Copy, PartialEq, strum::Display, strum::EnumString)]
pub enum Precondition {
    #[strum(serialize = "", to_string = "Immediately")]
    Immediately,
    RuntimeReady,
    ComponentReady,
    ClusterReady,
}

impl Precondition {
    pub fn of(action: &Action) -> Result<Self, String> {
        action.pre_condition.parse().map_err(|_| format!("the preCondition {:?} is unknown", action.pre_condition))
    }

    pub fn holds(self, pass: &Pass, component: &Component) -> bool {
        let is_running = |phase| phase == Some(Phase::Running);
        match self {
            Self::Immediately => true,
            Self::RuntimeReady => {
                let set = pass.get::<InstanceSet>(component.namespace(), component.name());
                let status = set
                    .and_then(|set| set.status.as_ref().filter(|it| it.observed_generation == set.metadata.generation));
                status.is_some_and(|status| status.instance_status.iter().all(|pod| pod.ready && pod.up_to_date))
            }
            Self::ComponentReady => is_running(component.status.as_ref().and_then(|status| status.phase)),
            Self::ClusterReady => {
                let cluster = cluster_of(pass, component).and_then(|it| pass.get::<Cluster>(it.namespace(), it.name()));
                is_running(cluster.and_then(|it| it.status.as_ref()?.phase))
            }
        }
    }

    /// Succeeds if the action's precondition holds for the Component.
    pub fn check(pass: &Pass, component: &Component, name: &str, action: &Action) -> Result<(), Wait> {
        let precondition = Self::of(action).map_err(|fault| component.key().invalid(format!("{name}: {fault}")))?;
        let wait = || component.key().wait(Reason::Reconciling, format!("{name} waits for {precondition}"));
        precondition.holds(pass, component).then_some(()).ok_or_else(wait)
    }
}

pub fn run(
    pass: &mut Pass,
    component: &Component,
    name: &str,
    action: &Action,
    parameters: Labels,
) -> Result<(), Wait> {
    let pods = pods::of_set(pass, component.namespace(), component.name());
    let set = Key::new(Kind::InstanceSet, component.namespace(), component.name());
    Request { name, action, parameters, set, pods: &pods, subject: None }.run(pass).map(drop)
}

/// When postProvision succeeded. The InstanceSet has a copy, in case the Component is deleted by accident.
pub fn provisioned<'a>(component: &'a Component, set: Option<&'a InstanceSet>) -> Option<&'a str> {
    component.annotation(POST_PROVISION_DONE).or(set.and_then(|set| set.annotation(POST_PROVISION_DONE)))
}

pub fn post_provision(pass: &mut Pass, subject: &Subject) {
    let Some(action) = subject.defined.lifecycle_actions.as_ref().and_then(|it| it.post_provision.as_ref()) else {
        return;
    };
    if let Some(time) = provisioned(subject.object, subject.set) {
        pass.annotate(subject.object, POST_PROVISION_DONE, time, None);
    } else if subject.set.is_some() && !subject.settings.is_stopped() {
        let result = Precondition::check(pass, subject.object, "postProvision", action)
            .and_then(|()| run(pass, subject.object, "postProvision", action, Labels::new()));
        if pass.attempt(result).is_some() {
            let event = Event::normal("Provisioned", "postProvision succeeded");
            pass.annotate(subject.object, POST_PROVISION_DONE, &format!("{:.0}", pass.now()), Some(event));
        }
    }
}
