//! The capabilities that an agent needs for each message.

use crate::{Call, Capabilities, Capability, Configuration, Handler, ToAgent, failover::Role};

impl Capabilities {
    /// A capability that the message needs and this set lacks, if there is any.
    pub fn missing_for(&self, message: &ToAgent) -> Option<Capability> {
        let required = match message {
            ToAgent::Configure(configuration) => configuration.required_capabilities(),
            ToAgent::Call(call) => call.required_capabilities(),
            ToAgent::Withdraw { .. } => vec![Capability::Declarations],
            ToAgent::Rejected(_) => vec![Capability::Rejections],
            ToAgent::Hello { .. } | ToAgent::Ping | ToAgent::Unknown => Vec::new(),
        };
        required.into_iter().find(|capability| !self.contains(*capability))
    }
}

impl Configuration {
    fn required_capabilities(&self) -> Vec<Capability> {
        let probes = self.role_probe.iter().chain(&self.available_probe);
        let actions = probes.map(|probe| &probe.action).chain(&self.data_dump);
        let for_actions = actions.map(|action| action.handler.required_capability());
        let for_role = self.desired_role.as_ref().map(|desired| desired.role.required_capability());
        for_actions.chain(for_role).collect()
    }
}

impl Call {
    fn required_capabilities(&self) -> Vec<Capability> {
        vec![self.action.handler.required_capability()]
    }
}

// These matches have no wildcard, so that a new variant does not compile until it names its capability.

impl Handler {
    fn required_capability(&self) -> Capability {
        match self {
            Self::Exec(_) | Self::Http(_) | Self::Grpc(_) | Self::Driver(_) => Capability::Actions,
            Self::Declare(_) => Capability::Declarations,
        }
    }
}

impl Role {
    fn required_capability(&self) -> Capability {
        match self {
            Self::Detached { .. } | Self::Primary { .. } | Self::SwitchOver { .. } | Self::Replica { .. } => {
                Capability::Failover
            }
        }
    }
}
