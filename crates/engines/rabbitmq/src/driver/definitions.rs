//! A backup's contents, in RabbitMQ's definitions format, and how they are split for a restore.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::plugins::{self, Choices};

/// The prefix of the driver's global parameters. Only those for plugins apply to a restored cluster.
const OWN_PREFIX: &str = "ashlar.";
const PLUGIN_PREFIX: &str = "ashlar.plugin.";
/// The global parameters that would give the restored cluster the original's identity.
const IDENTITY: [&str; 2] = ["internal_cluster_id", "cluster_name"];
/// The runtime parameter components that take messages from another broker, each with its plugin.
const LINKS: [(&str, &str); 2] = [("shovel", "rabbitmq_shovel"), ("federation-upstream", "rabbitmq_federation")];
/// The suffix of the component under which a disabled shovel or upstream is stored.
const OFF: &str = "-off";
const EVENTS: (&str, &str) = ("amq.rabbitmq.event", "rabbitmq_event_exchange");

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Definitions {
    users: Vec<Named>,
    vhosts: Vec<Named>,
    permissions: Vec<Permission>,
    global_parameters: Vec<GlobalParameter>,
    parameters: Vec<Parameter>,
    exchanges: Vec<Typed>,
    queues: Vec<Typed>,
    bindings: Vec<Binding>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Serialize, Deserialize)]
struct Named {
    name: String,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Serialize, Deserialize)]
struct Permission {
    vhost: String,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Serialize, Deserialize)]
struct GlobalParameter {
    name: String,
    value: Value,
}

#[derive(Serialize, Deserialize)]
pub struct Parameter {
    vhost: String,
    component: String,
    name: String,
    value: Value,
}

/// A queue or an exchange.
#[derive(Serialize, Deserialize)]
struct Typed {
    #[serde(default)]
    r#type: String,
    #[serde(default)]
    arguments: Map<String, Value>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Serialize, Deserialize)]
struct Binding {
    source: String,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

/// The parts of a backup, in the order in which they are imported.
pub struct Parts {
    /// Users, virtual hosts, exchanges, policies, and the parameters that are safe to import.
    pub base: Definitions,
    /// Shovels and federation upstreams. They stay disabled, since they could take messages from the original.
    pub links: Vec<Parameter>,
    /// Queues and bindings.
    pub queues: Definitions,
    /// Virtual host limits. They come last, because a virtual host may have more queues than its limit allows.
    pub limits: Definitions,
}

impl Definitions {
    pub fn set_plugins(&mut self, choices: Choices) {
        self.global_parameters.retain(|parameter| !parameter.name.starts_with(OWN_PREFIX));
        let parameter = |(name, is_on): (String, bool)| GlobalParameter {
            name: PLUGIN_PREFIX.to_owned() + &name,
            value: is_on.into(),
        };
        self.global_parameters.extend(choices.into_iter().map(parameter));
    }

    /// The plugins that the backup records, and those without which its definitions cannot be imported.
    pub fn plugins(&self) -> Choices {
        let recorded = self.global_parameters.iter();
        let recorded = recorded
            .filter_map(|parameter| Some((parameter.name.strip_prefix(PLUGIN_PREFIX)?, parameter.value.as_bool()?)));
        let of_exchanges = self.exchanges.iter().filter_map(|exchange| plugins::for_exchange_type(&exchange.r#type));
        let of_links =
            LINKS.iter().filter(|(kind, _)| self.parameters.iter().any(|parameter| parameter.component == *kind));
        let of_events = self.bindings.iter().any(|binding| binding.source == EVENTS.0).then_some(EVENTS.1);
        let needed = of_exchanges.chain(of_links.map(|(_, plugin)| *plugin)).chain(of_events);
        recorded.chain(needed.map(|name| (name, true))).map(|(name, is_on)| (name.into(), is_on)).collect()
    }

    /// Splits the definitions for a restore. The user `account` is left out, so that it keeps the new Cluster's
    /// password.
    pub fn split(mut self, account: &str) -> Parts {
        self.users.retain(|user| user.name != account);
        self.global_parameters.retain(|parameter| {
            !IDENTITY.contains(&parameter.name.as_str()) && !parameter.name.starts_with(OWN_PREFIX)
        });
        self.permissions.retain(|permission| self.vhosts.iter().any(|vhost| vhost.name == permission.vhost));
        // Some versions export a missing default as the type `undefined`, with which no client could declare a queue.
        for metadata in self.vhosts.iter_mut().filter_map(|vhost| vhost.rest.get_mut("metadata")?.as_object_mut()) {
            metadata.retain(|name, value| name != "default_queue_type" || *value != "undefined");
        }
        // An import reads a queue's type from its arguments, and otherwise uses the virtual host's default.
        for queue in
            self.queues.iter_mut().filter(|queue| ["classic", "quorum", "stream"].contains(&queue.r#type.as_str()))
        {
            queue.arguments.insert("x-queue-type".into(), queue.r#type.clone().into());
        }
        let mut links = Vec::new();
        let mut limits = Self::default();
        for parameter in std::mem::take(&mut self.parameters) {
            match parameter.component.trim_end_matches(OFF) {
                kind if LINKS.iter().any(|(link, _)| *link == kind) => {
                    links.push(Parameter { component: kind.into(), ..parameter })
                }
                "vhost-limits" => limits.parameters.push(parameter),
                _ => self.parameters.push(parameter),
            }
        }
        let queues = std::mem::take(&mut self.queues);
        let bindings = std::mem::take(&mut self.bindings);
        Parts { base: self, links, queues: Self { queues, bindings, ..Default::default() }, limits }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// A backup that records no plugins.
    fn backup() -> Definitions {
        let parameter =
            |component| json!({"vhost": "/", "component": component, "name": "p", "value": {"uri": "amqp://live"}});
        let components = ["shovel", "federation-upstream", "shovel-off", "federation-upstream-set", "vhost-limits"];
        let backup = json!({
            "rabbit_version": "3.13.7",
            "users": [{"name": "root", "password_hash": "old"}, {"name": "ann", "password_hash": "hers"}],
            "vhosts": [{"name": "/", "metadata": {"default_queue_type": "undefined", "tags": []}}],
            "permissions": [{"user": "ann", "vhost": "/"}, {"user": "root", "vhost": "deleted"}],
            "global_parameters": [{"name": "cluster_name", "value": "live"}, {"name": "own", "value": 1}],
            "parameters": components.map(parameter),
            "policies": [{"name": "short"}],
            "exchanges": [{"vhost": "/", "name": "x", "type": "x-consistent-hash", "arguments": {}}],
            "queues": [{"vhost": "/", "name": "q", "type": "classic", "arguments": {}}],
            "bindings": [{"vhost": "/", "source": "x", "destination": "q"}],
        });
        serde_json::from_value(backup).unwrap()
    }

    #[test]
    fn no_link_is_imported_or_lost_and_the_rest_is_kept() {
        let Parts { base, links, queues, limits } = backup().split("root");
        let components = |all: &[Parameter]| Vec::from_iter(all.iter().map(|parameter| parameter.component.clone()));
        assert_eq!(components(&links), ["shovel", "federation-upstream", "shovel"]);
        assert!(links.iter().all(|link| link.value["uri"] == "amqp://live"));
        assert_eq!(components(&base.parameters), ["federation-upstream-set"]);
        assert_eq!(components(&limits.parameters), ["vhost-limits"]);

        let base = json!(base);
        let queues = json!(queues);
        assert_eq!(base["users"], json!([{"name": "ann", "password_hash": "hers"}]));
        assert_eq!(base["vhosts"], json!([{"name": "/", "metadata": {"tags": []}}]));
        assert_eq!(base["permissions"], json!([{"user": "ann", "vhost": "/"}]));
        assert_eq!(base["global_parameters"], json!([{"name": "own", "value": 1}]));
        assert_eq!((&base["policies"][0]["name"], &base["rabbit_version"]), (&json!("short"), &json!("3.13.7")));
        assert_eq!(queues["queues"][0]["arguments"], json!({"x-queue-type": "classic"}));
        assert_eq!(queues["bindings"][0]["destination"], "q");
    }

    #[test]
    fn a_backup_has_the_plugins_that_it_records_and_those_that_it_needs() {
        let mut backup = backup();
        let needed = ["rabbitmq_consistent_hash_exchange", "rabbitmq_federation", "rabbitmq_shovel"];
        let mut expected = Choices::from(needed.map(|name| (name.into(), true)));
        assert_eq!(backup.plugins(), expected);

        let recorded = Choices::from([("rabbitmq_mqtt".into(), true), ("rabbitmq_prometheus".into(), false)]);
        backup.set_plugins(recorded.clone());
        expected.extend(recorded);
        assert_eq!(backup.plugins(), expected);
    }
}
