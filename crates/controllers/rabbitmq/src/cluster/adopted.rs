//! Pods that RabbitMQ's cluster operator has made. They have no agent, and a stop hook that waits for their peers.

use ashlar_api::{
    ClusterComponent, Reason, Wait,
    keys::{annotation, label},
    topology::server,
};
use ashlar_kinds::AnyObject;
use ashlar_runtime::Context;
use ashlar_shared::pods;
use k8s_openapi::api::core::v1::Pod;
use serde_json::json;

use super::Broker;

/// How long the kubelet may take to show a pod its new label.
const LABEL_SECONDS: i64 = 3;

fn without_agent<'a>(ctx: &Context<'a>, broker: &Broker) -> Vec<&'a Pod> {
    let mut all = pods::of_set(ctx, broker.namespace(), &broker.name_of(server::COMPONENT));
    all.retain(|pod| pods::action_container(pod).is_none());
    all
}

/// Only agents add nodes, remove them and start plugins. So the pods are replaced before such a change is made.
pub fn hold_changes(ctx: &mut Context, broker: &Broker, component: &mut ClusterComponent) -> Result<(), Wait> {
    let Some(live) = broker.live else { return Ok(()) };
    let wanted = &mut component.settings;
    if wanted.is_stopped() {
        return allow_stop(ctx, broker);
    }
    if (wanted.replicas, &wanted.plugins) != (live.replicas, &live.plugins)
        && let Some(pod) = without_agent(ctx, broker).first()
    {
        wanted.replicas = live.replicas;
        wanted.plugins.clone_from(&live.plugins);
        if wanted.volume_claim_templates.is_empty() {
            let message = "it needs a restart before replicas or plugins change, and has no volume to keep its data";
            let remedy = "Take the change back, or delete the pod to give its data up.";
            ctx.wait(pod.key().wait(Reason::LastCopy, message).with_remedy(remedy));
        } else {
            wanted.annotations.entry(annotation::RESTART.into()).or_insert(format!("{:.0}", ctx.now()));
            ctx.wait(
                pod.key().wait(Reason::Updating, "it is restarted with an agent, before replicas or plugins change"),
            );
        }
    }
    Ok(())
}

/// Succeeds once all pods may stop together. Their hooks would otherwise wait a week for a majority.
pub fn allow_stop(ctx: &mut Context, broker: &Broker) -> Result<(), Wait> {
    let all = without_agent(ctx, broker);
    let Some(first) = all.first() else { return Ok(()) };
    let unlabelled = Vec::from_iter(all.iter().filter(|pod| pod.label(label::SKIP_STOP_CHECKS).is_empty()));
    for pod in &unlabelled {
        ctx.patch(**pod, json!({"metadata": {"labels": {label::SKIP_STOP_CHECKS: "true"}}}), None);
    }
    if unlabelled.is_empty() {
        let since = ctx.first_seen("labelled".into());
        if ctx.has_elapsed(since, LABEL_SECONDS) {
            return Ok(());
        }
    }
    Err(first.key().wait(Reason::Reconciling, "its stop hook is being turned off"))
}
