//! The RabbitmqCluster controller: from the manifest of RabbitMQ's cluster operator to a Cluster of the same name.

mod adopted;
mod component;
mod config;
mod data_paths;
mod pod;
mod secrets;
mod services;
mod status;
mod teardown;
mod vault_injector;
mod version;

use ashlar_api::{
    Cluster, ClusterComponent, ClusterSpec, Component, ComponentSettings, Reason, TerminationPolicy, Wait,
    keys::{annotation, finalizer, label},
    names,
    topology::{RabbitmqCluster, RabbitmqClusterSpec, RabbitmqConfig, RabbitmqTls, server},
};
use ashlar_kinds::{AnyObject, Labels, labels};
use ashlar_runtime::Context;
use k8s_openapi::{api::core::v1::ServiceAccount, apimachinery::pkg::apis::meta::v1::ObjectMeta};

pub use self::status::report_standstill;
use crate::spec;

/// Labels and annotations of these tools would make them take an object for one of their manifests, and prune it.
const TRACKING: [&str; 5] = ["argocd.argoproj.io/", "toolkit.fluxcd.io/", "helm.sh/", "kapp.k14s.io/", "ashlar.dev/"];

/// A RabbitmqCluster, with its optional parts filled in.
struct Broker<'a> {
    object: &'a RabbitmqCluster,
    spec: &'a RabbitmqClusterSpec,
    config: RabbitmqConfig,
    tls: RabbitmqTls,
    /// The Cluster that runs it.
    cluster: Option<&'a Cluster>,
    /// The settings that were last applied.
    live: Option<&'a ComponentSettings>,
    /// Whether it may hold data.
    has_run: bool,
}

/// The fields that have no effect, each with the reason.
type Ignored = Vec<String>;

pub fn reconcile<'a>(ctx: &mut Context<'a>, object: &'a RabbitmqCluster) {
    if !object.has_own_crd() {
        return;
    }
    if object.has_finalizer(finalizer::CLUSTER_OPERATOR) {
        let wait = object.key().wait(Reason::NotAdopted, "RabbitMQ's cluster operator runs it, so Ashlar does not");
        ctx.wait(wait.with_remedy("Run `ashlar adopt --from rabbitmq`."));
        return report_standstill(ctx, object);
    }
    let found = ctx.get::<Cluster>(object.namespace(), object.name());
    let cluster = found.filter(|cluster| cluster.is_owned_by(object) || is_orphan(cluster));
    let component = own_component(ctx, object);
    let live = match cluster {
        Some(cluster) => cluster.spec.component_specs.first().map(|component| &component.settings),
        None => component.map(|component| &component.spec.settings),
    };
    let broker = Broker {
        object,
        spec: &object.spec,
        config: object.spec.rabbitmq.clone().unwrap_or_default(),
        tls: object.spec.tls.clone().unwrap_or_default(),
        cluster,
        live,
        has_run: component.is_some_and(|component| component.annotation(annotation::POST_PROVISION_DONE).is_some()),
    };
    if object.is_terminating() {
        teardown::reconcile(ctx, &broker);
        return report_standstill(ctx, object);
    }
    if object.label(label::PAUSE_RECONCILIATION) == "true" {
        let wait = object.key().wait(Reason::Paused, "changes to its spec are not applied");
        ctx.wait(wait.with_remedy(format!("Remove its label {}.", label::PAUSE_RECONCILIATION)));
        return report_standstill(ctx, object);
    }
    if !ctx.add_finalizer(object, finalizer::RABBITMQ_CLUSTER) && ctx.pause.is_none() {
        return report_standstill(ctx, object);
    }
    let mut ignored = Ignored::new();
    let applied = match found.filter(|_| broker.cluster.is_none()) {
        Some(other) => {
            let wait = other.key().wait(Reason::NameTaken, "it exists already, and is not this RabbitmqCluster's");
            Err(wait.with_remedy("Give the RabbitmqCluster another name."))
        }
        None => apply(ctx, &broker, &mut ignored),
    };
    status::report(ctx, &broker, applied, ignored);
}

/// Whether an earlier RabbitmqCluster of this name has left the Cluster behind.
fn is_orphan(cluster: &Cluster) -> bool {
    let is_server = |component: &ClusterComponent| component.component_def.starts_with(server::DEFINITION);
    cluster.controller().is_none() && cluster.spec.component_specs.first().is_some_and(is_server)
}

/// The broker's Component, which goes on running if its Cluster is deleted.
fn own_component<'a>(ctx: &Context<'a>, object: &RabbitmqCluster) -> Option<&'a Component> {
    let component = ctx.get::<Component>(object.namespace(), &names::join(object.name(), server::COMPONENT))?;
    (component.spec.comp_def.starts_with(server::DEFINITION) && !component.is_terminating()).then_some(component)
}

fn apply<'a>(ctx: &mut Context<'a>, broker: &Broker<'a>, ignored: &mut Ignored) -> Result<(), Wait> {
    let account = broker.name_of(server::COMPONENT);
    // Users make this account themselves, to bind it to a role in their cloud.
    let is_users = |live: &ServiceAccount| !live.is_owned_by(broker.object);
    if !ctx.get(broker.namespace(), &account).is_some_and(is_users) {
        ctx.apply(ServiceAccount { metadata: broker.child(&account), ..Default::default() });
    }
    // A spec that is refused must not create the default user, which it may be about to name.
    let mut component = component::build(ctx, broker, ignored)?;
    data_paths::check(broker, &component.settings)?;
    secrets::ensure(ctx, broker, ignored)?;
    adopted::hold_changes(ctx, broker, &mut component)?;
    let spec = ClusterSpec {
        backup: broker.spec.backup.clone(),
        component_specs: vec![component],
        restore: broker.spec.restore.clone(),
        services: services::build(broker, ignored),
        // Only the deletion of the RabbitmqCluster may take the data.
        termination_policy: TerminationPolicy::DoNotTerminate,
        ..Default::default()
    };
    let mut own = broker.labels();
    own.insert(label::MANAGED_BY.into(), label::MANAGER.into());
    ctx.ensure(Cluster { metadata: broker.object.child(broker.name(), own), spec, status: None }).map(drop)
}

impl<'a> Broker<'a> {
    fn name(&self) -> &'a str {
        self.object.name()
    }

    fn namespace(&self) -> &'a str {
        self.object.namespace()
    }

    fn name_of(&self, suffix: &str) -> String {
        names::join(self.name(), suffix)
    }

    fn invalid(&self, field: &str, message: impl Into<String>, remedy: &str) -> Wait {
        self.object.key().invalid(message).with_remedy(remedy).at(format!("spec.{field}"))
    }

    /// The labels by which applications select the broker's objects.
    fn own_labels(&self) -> Labels {
        labels([(label::APP_NAME, self.name()), (label::APP_COMPONENT, "rabbitmq"), (label::PART_OF, "rabbitmq")])
    }

    fn labels(&self) -> Labels {
        let users = copied(&self.object.metadata.labels, &["app.kubernetes.io", label::PAUSE_RECONCILIATION]);
        users.into_iter().chain(self.own_labels()).collect()
    }

    fn annotations(&self) -> Labels {
        copied(&self.object.metadata.annotations, &["kubernetes.io", "k8s.io", "rabbitmq.com/"])
    }

    fn child(&self, name: &str) -> ObjectMeta {
        let mut labels = self.labels();
        labels.insert(label::MANAGED_BY.into(), label::MANAGER.into());
        ObjectMeta { annotations: Some(self.annotations()), ..self.object.child(name, labels) }
    }

    fn has_vault_tls(&self) -> bool {
        spec::vault_tls(self.spec).is_some()
    }

    fn has_tls(&self) -> bool {
        spec::has_tls(self.spec)
    }

    /// The listeners of the plugins that are enabled.
    fn plugin_listeners(&self) -> impl Iterator<Item = server::Listener> + use<'_> {
        let is_on = |name: &&str| self.config.additional_plugins.iter().any(|plugin| plugin == name);
        server::PLUGINS.into_iter().chain([server::WEB_AMQP]).filter(move |listener| listener.plugins.iter().any(is_on))
    }

    fn listeners(&self) -> impl Iterator<Item = server::Listener> + use<'_> {
        [server::AMQP, server::MANAGEMENT, server::PROMETHEUS].into_iter().chain(self.plugin_listeners())
    }
}

/// The entries whose keys hold none of these texts.
fn copied(all: &Option<Labels>, excluded: &[&str]) -> Labels {
    let is_copied = |key: &String| !excluded.iter().chain(&TRACKING).any(|text| key.contains(text));
    all.iter().flatten().filter(|(key, _)| is_copied(key)).map(|(key, value)| (key.clone(), value.clone())).collect()
}
