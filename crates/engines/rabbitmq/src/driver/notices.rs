//! Notices: what users should know about a node, although it blocks nothing.

use super::{Layout, RabbitMq, backup::SHOVEL_PLUGIN, bridge::Status, plugins::Names, quorum::FAULT_TOLERANT_SIZE};

impl RabbitMq {
    /// A resource alarm is a notice and not a wait reason, since it must not block the update that raises the limit.
    pub(super) fn notices(&self, status: &Status, missing_plugins: &Names) -> Vec<String> {
        let pod = self.node.pod();
        let alarm = |resource| format!("{pod} is short of {resource}, so RabbitMQ blocks all publishers.");
        let mut notices: Vec<_> = status.alarms.iter().map(alarm).collect();
        notices.extend(status.overridden.iter().map(|setting| {
            let place = if self.layout == Layout::Cluster { "`ashlar configure`" } else { "additionalConfig" };
            format!("{setting} was changed by hand on {pod}, until that pod restarts. {place} keeps a value.")
        }));
        notices.extend(
            missing_plugins.iter().map(|name| format!("The plugin {name} is enabled, but the image lacks it.")),
        );
        notices.extend(
            status
                .losses
                .iter()
                .map(|loss| format!("{loss} `rabbitmqctl clear_global_parameter ashlar.losses` removes this notice.")),
        );
        if let Some((link, others)) = status.links_off.split_first() {
            let others = if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
            notices.push(format!(
                "The restore has left shovels and federation upstreams off, since they may take messages from the \
                 original: {} {:?} in virtual host {:?}{others}. `rabbitmqctl eval 'ashlar_links:start().'` starts them.",
                link.kind, link.name, link.vhost
            ));
        }
        if !self.plugins.listed().iter().any(|name| name.starts_with(SHOVEL_PLUGIN)) && self.has_static_shovels() {
            notices.push(format!(
                "The shovels of advanced.config are off. `rabbitmq-plugins enable {SHOVEL_PLUGIN}` starts them."
            ));
        }
        if status.lacks_flags && self.layout == Layout::RabbitmqCluster && !self.enables_flags() {
            notices.push(
                "Some of this version's feature flags are off, and the next upgrade needs them. Run `rabbitmqctl \
                 enable_feature_flag all`, or set autoEnableAllFeatureFlags."
                    .into(),
            );
        }
        let Some(configuration) = self.context.configuration() else { return notices };
        if configuration.replicas.len() < FAULT_TOLERANT_SIZE {
            notices.push("With fewer than three members, queues are unavailable while any member restarts.".into());
        }
        if !configuration.durable {
            let cause = match self.layout {
                Layout::Cluster => "There is no volume claim named data",
                Layout::RabbitmqCluster => "The storage is 0",
            };
            notices.push(format!("{cause}, so a pod loses its data when it is replaced."));
        }
        notices
    }
}
