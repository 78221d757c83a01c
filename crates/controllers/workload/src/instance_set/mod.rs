//! InstanceSet: pods and claims, their roles, and the order in which they come, change and go.

mod access;
mod agents;
mod claims;
mod concurrent_updates;
mod creation;
mod eviction;
mod failover;
mod health;
mod inputs;
mod last_copy;
mod membership;
mod network;
mod passwords;
mod placement;
mod pooler;
mod reload;
mod resize;
mod restoration;
mod roles;
mod status;
mod teardown;
mod template;
mod update;

use std::collections::{BTreeMap, BTreeSet};

use ashlar_api::{
    Action, InstanceSet, InstanceStatus, Membership, Reason, Wait,
    keys::{finalizer, label},
    names,
};
use ashlar_kinds::{AnyObject, Key, Kind, Labels, labels};
use ashlar_runtime::{Context, Event, Scope, Verb};
use ashlar_shared::{
    action::Request,
    index,
    ordinals::{self, Instance},
    pods,
};
use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::util::intstr::IntOrString};
use serde_json::json;

use self::{health::Health, inputs::Inputs, template::Template};

pub use failover::is_relied_on;
pub use roles::is_leading;
pub use teardown::sweep;
pub use template::SIDECAR;
pub use update::switchover_action;

/// An InstanceSet with what belongs to it.
struct Set<'a> {
    object: &'a InstanceSet,
    /// The pods that exist, wanted or not.
    pods: Vec<&'a Pod>,
    /// The wanted replicas come first, in their order.
    replicas: Vec<Replica<'a>>,
    /// The instance templates by name. The default template's name is empty.
    templates: BTreeMap<&'a str, Template>,
    /// The values of `credentialVars`.
    credentials: Result<BTreeMap<String, String>, Wait>,
    /// A stop would lose data, so the set is reconciled as one that runs.
    is_stop_held: bool,
}

/// A pod that is wanted, exists, or is on record.
struct Replica<'a> {
    instance: Instance,
    wanted: bool,
    pod: Option<&'a Pod>,
    /// What the status says now.
    record: Option<&'a InstanceStatus>,
    /// What the status is to say next. Steps follow the record, so each is on record before it is taken.
    membership: Option<Membership>,
    role: String,
    health: Health,
    /// What a pod made now would be made from.
    inputs: Inputs,
    reload: reload::Need,
}

pub fn reconcile<'a>(ctx: &mut Context<'a>, object: &'a InstanceSet) {
    if object.is_terminating() {
        return teardown::reconcile(ctx, object);
    }
    if !ctx.add_finalizer(object, finalizer::INSTANCE_SET) {
        return status::report_waits(ctx, object);
    }
    let wanted = ordinals::of_set(object);
    let Some(wanted) = ctx.attempt(wanted) else { return status::report_waits(ctx, object) };
    let mut set = Set::observe(ctx, object, wanted);
    set.is_stop_held = last_copy::holds_stop(ctx, &set);

    agents::link(ctx, &set);
    failover::advance(ctx, &set);
    roles::label(ctx, &mut set);
    network::headless_service(ctx, &set);
    eviction::apply_budgets(ctx, &set);
    agents::certificate(ctx, &set);
    health::assess(ctx, &mut set);
    access::await_agents(ctx, &set);
    claims::maintain(ctx, &set);
    if ctx.pause.is_some() {
        // The status also records which replicas join and leave, and a pause must stop that too.
    } else if set.is_stopped() {
        teardown::stop(ctx, &set);
    } else {
        creation::create_missing(ctx, &set);
        update::repair(ctx, &set);
        let is_at_rest = membership::advance(ctx, &mut set);
        // A switchover that fails may be what an update is to fix.
        let switchover = if is_at_rest { eviction::evacuate(ctx, &set).err() } else { None };
        let is_free = switchover.as_ref().is_none_or(|wait| wait.reason == Reason::ActionFailed);
        if let Some(wait) = switchover {
            ctx.wait(wait);
        }
        if reload::advance(ctx, &set) && is_at_rest && is_free {
            update::roll(ctx, &set);
        }
    }
    status::report(ctx, &set);
}

impl<'a> Set<'a> {
    fn observe(ctx: &mut Context<'a>, object: &'a InstanceSet, wanted: Vec<Instance>) -> Self {
        let mut pods = pods::of_set(ctx, object.namespace(), object.name());
        pods.retain(|pod| pod.controller().is_none() || pod.is_owned_by(object));
        pods.extend(unlabelled_pods(ctx, object, &wanted, &pods));
        let records = object.status.iter().flat_map(|status| &status.instance_status);
        let mut records: BTreeMap<&str, &InstanceStatus> =
            records.map(|record| (record.pod_name.as_str(), record)).collect();
        let mut existing: BTreeMap<&str, &Pod> = pods.iter().map(|pod| (pod.name(), *pod)).collect();

        let mut surplus: BTreeMap<&str, &str> =
            records.iter().map(|(name, record)| (*name, &*record.template_name)).collect();
        surplus.extend(existing.iter().map(|(name, pod)| (*name, pod.label(label::SET_TEMPLATE))));
        let mut inherited = BTreeMap::new();
        for claim in claims::of_set(ctx, object).into_iter().filter(|_| records.is_empty()) {
            if let Some(membership) = claims::former_membership(object, claim) {
                inherited.insert(claim.label(label::POD), membership);
                surplus.insert(claim.label(label::POD), claim.label(label::INSTANCE_TEMPLATE));
            }
        }
        for instance in &wanted {
            surplus.remove(instance.name.as_str());
        }
        let surplus = surplus.into_iter().map(|(name, template)| {
            (Instance { name: name.into(), template: template.into(), ordinal: ordinals::ordinal_of(name) }, false)
        });

        let templates = template::all(object);
        let credentials = inputs::credentials(ctx, object);
        let inputs = inputs::by_template(ctx, object, &templates, credentials.as_ref().ok());
        let replicas = wanted.into_iter().map(|instance| (instance, true)).chain(surplus).map(|(instance, wanted)| {
            let name = instance.name.as_str();
            let record = records.remove(name);
            let pod = existing.remove(name);
            // The pod of an earlier set has joined, unless that set has recorded otherwise on its PVC.
            let presumed = inherited.get(name).copied().or(pod.map(|_| Membership::Member));
            Replica {
                wanted,
                pod,
                record,
                membership: record.and_then(|record| record.membership).or(presumed),
                reload: pod.map(|pod| reload::need(object, pod)).unwrap_or_default(),
                role: String::new(),
                health: Health::default(),
                inputs: inputs.get(instance.template.as_str()).cloned().unwrap_or_default(),
                instance,
            }
        });
        Self { object, replicas: replicas.collect(), pods, templates, credentials, is_stop_held: false }
    }

    fn is_stopped(&self) -> bool {
        self.object.spec.stop == Some(true) && !self.is_stop_held
    }

    /// Whether a pod keeps its data when it is replaced.
    fn is_durable(&self) -> bool {
        let mounts_a_claim = |template: &Template| {
            let mut used = pods::containers(&template.spec).flat_map(pods::used_volumes);
            used.any(|name| template.claims.iter().any(|claim| template::claim_name(claim) == name))
        };
        self.wanted().all(|replica| self.template(replica).is_some_and(mounts_a_claim))
    }

    fn wanted(&self) -> impl Iterator<Item = &Replica<'a>> + Clone {
        self.replicas.iter().filter(|replica| replica.wanted)
    }

    fn template(&self, replica: &Replica) -> Option<&Template> {
        self.templates.get(replica.instance.template.as_str())
    }

    fn key(&self, kind: Kind, name: &str) -> Key {
        Key::new(kind, self.object.namespace(), name)
    }

    /// The headless Service that gives the pods their DNS names.
    fn subdomain(&self) -> String {
        let spec = &self.object.spec;
        let own = spec.template.spec.as_ref().filter(|_| spec.disable_default_headless_service);
        own.and_then(|pod| pod.subdomain.clone()).unwrap_or_else(|| names::headless_service(self.object.name()))
    }

    fn fqdn(&self, ctx: &Context, pod: &str) -> String {
        names::host_fqdn(pod, &self.subdomain(), self.object.namespace(), &ctx.settings().cluster_domain)
    }

    /// See [`pods::lacks_driver`].
    fn lacks_driver(&self, pod: &Pod) -> bool {
        self.object.spec.template.spec.as_ref().is_some_and(|template| pods::lacks_driver(pod, template))
    }

    /// A number, or a percentage of the replicas rounded up.
    fn scaled(&self, amount: Option<&IntOrString>) -> Option<usize> {
        match amount? {
            IntOrString::Int(number) => usize::try_from(*number).ok(),
            IntOrString::String(text) => match text.strip_suffix('%') {
                Some(percent) => Some((percent.parse::<usize>().ok()?.min(100) * self.wanted().count()).div_ceil(100)),
                None => text.parse().ok(),
            },
        }
    }

    fn request<'r>(
        &'r self,
        name: &'r str,
        action: &'r Action,
        subject: &'r Replica,
        parameters: Labels,
    ) -> Request<'r> {
        Request { name, action, parameters, set: self.object.key(), pods: &self.pods, subject: Some(subject.name()) }
    }
}

impl Replica<'_> {
    fn name(&self) -> &str {
        &self.instance.name
    }

    fn recorded(&self) -> Option<Membership> {
        self.record?.membership
    }
}

/// The set's pods that have lost the labels by which they are listed. They get them back.
fn unlabelled_pods<'a>(ctx: &mut Context<'a>, set: &InstanceSet, wanted: &[Instance], listed: &[&Pod]) -> Vec<&'a Pod> {
    let records = set.status.iter().flat_map(|status| &status.instance_status).map(|record| record.pod_name.as_str());
    let mut absent: BTreeSet<&str> = wanted.iter().map(|instance| instance.name.as_str()).chain(records).collect();
    for pod in listed {
        absent.remove(pod.name());
    }
    let found = absent.into_iter().filter_map(|name| ctx.get::<Pod>(set.namespace(), name));
    let own: Vec<&Pod> = found.filter(|pod| pod.is_owned_by(set)).collect();
    for pod in &own {
        // A plan has one write for each object and verb, and this reconcile may have a merge patch for the pod too.
        let event = Event::warning("Relabelled", format!("pod {} had lost its labels, and got them back", pod.name()));
        ctx.modify(*pod, Verb::Update, json!({"metadata": {"labels": own_labels(set)}}), Some(event));
    }
    own
}

fn scope(set: &InstanceSet) -> Scope {
    index::instance_set(set.namespace(), set.name())
}

/// The labels of everything that the set makes.
fn own_labels(set: &InstanceSet) -> Labels {
    labels([(label::MANAGED_BY, label::MANAGER), (label::SET_MANAGED_BY, "InstanceSet"), (label::SET, set.name())])
}
