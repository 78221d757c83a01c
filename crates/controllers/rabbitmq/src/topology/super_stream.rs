//! A SuperStream is an Exchange, and a Queue and a Binding for each partition.

use std::collections::BTreeSet;

use ashlar_api::{Reason, keys::label, topology::*};
use ashlar_kinds::{Object, labels};
use ashlar_runtime::Context;

use super::{Halt, Resource, Step};

const ORDER: &str = "x-stream-partition-order";
const MAX_LABEL_BYTES: usize = 63;

pub fn reconcile(ctx: &mut Context, resource: Resource, spec: &SuperStreamSpec, status: &mut TopologyStatus) -> Step {
    resource.check()?;
    let stream = resource.object;
    let keys = routing_keys(resource, spec, status)?;
    let name = stream.name();
    let vhost = &spec.vhost;
    let mut reference = resource.reference.clone();
    if reference.namespace.is_empty() {
        reference.namespace = stream.namespace().into();
    }
    let metadata = |suffix: String, key: Option<&str>| {
        let mut own = labels([(label::MANAGED_BY, label::MANAGER), (label::SUPER_STREAM, name)]);
        if let Some(key) = key {
            own.insert(label::SUPER_STREAM_KEY.into(), key.into());
        }
        own.retain(|_, value| is_label_value(value));
        stream.child(&format!("{name}-{suffix}"), own)
    };
    let rabbitmq_cluster_reference = || reference.clone();
    let vhost = || vhost.clone();

    let exchange = ExchangeSpec {
        name: name.into(),
        durable: true,
        r#type: "direct".into(),
        vhost: vhost(),
        rabbitmq_cluster_reference: rabbitmq_cluster_reference(),
        ..Default::default()
    };
    ensure_child(ctx, Exchange { metadata: metadata("exchange".into(), None), spec: exchange, status: None });
    status.partitions = keys.iter().map(|key| format!("{name}-{key}")).collect();
    for (index, (key, partition)) in keys.iter().zip(&status.partitions).enumerate() {
        let queue = QueueSpec {
            name: partition.clone(),
            durable: Some(true),
            r#type: QueueType::Stream.to_string(),
            vhost: vhost(),
            rabbitmq_cluster_reference: rabbitmq_cluster_reference(),
            ..Default::default()
        };
        let binding = BindingSpec {
            source: name.into(),
            destination: partition.clone(),
            destination_type: Some(DestinationType::Queue),
            routing_key: key.clone(),
            arguments: Some(Table([(ORDER.into(), index.into())].into())),
            vhost: vhost(),
            rabbitmq_cluster_reference: rabbitmq_cluster_reference(),
        };
        ensure_child(
            ctx,
            Queue { metadata: metadata(format!("partition-{index}"), Some(key)), spec: queue, status: None },
        );
        ensure_child(
            ctx,
            Binding { metadata: metadata(format!("binding-{index}"), Some(key)), spec: binding, status: None },
        );
    }
    match ctx.waits().first() {
        None => Ok(()),
        Some(wait) if wait.reason == Reason::Reconciling && ctx.pause.is_some() => Err(Halt::Acting),
        Some(wait) => Err(wait.clone().into()),
    }
}

fn routing_keys(resource: Resource, spec: &SuperStreamSpec, status: &TopologyStatus) -> Step<Vec<String>> {
    let partitions = spec.partitions;
    let given = spec.routing_keys.len();
    let (field, fault) = if !(1..=MAX_PARTITIONS).contains(&partitions) {
        ("partitions", format!("partitions must be from 1 to {MAX_PARTITIONS}"))
    } else if status.partitions.len() as i64 > partitions {
        ("partitions", format!("it has {} partitions, and they can only grow", status.partitions.len()))
    } else if given == 0 {
        return Ok((0..partitions).map(|index| index.to_string()).collect());
    } else if given as i64 != partitions {
        ("routingKeys", format!("there are {given} routingKeys for {partitions} partitions"))
    } else if BTreeSet::from_iter(&spec.routing_keys).len() != given {
        ("routingKeys", "a routing key is given twice".into())
    } else {
        return Ok(spec.routing_keys.clone());
    };
    Err(resource.invalid(field, fault).into())
}

/// Creates a child, but leaves an existing one as it is, because users add guards and a deletionPolicy to children.
fn ensure_child<T: Object>(ctx: &mut Context, child: T) {
    let live = ctx.get::<T>(child.namespace(), child.name());
    let Some(live) = live.and_then(|live| Resource::of(live)) else {
        ctx.create(&child, None);
        return ctx.wait(child.key().wait(Reason::Reconciling, "it is being written"));
    };
    let is_ready = live.is_current() && live.status.is_some_and(|status| status.holds(super::status::READY));
    match (ctx.check_ownership(live.object, child.controller()), live.status.and_then(|status| status.waits.first())) {
        (Err(wait), _) => ctx.wait(wait),
        (_, Some(wait)) => ctx.wait(wait.clone()),
        _ if !is_ready => ctx.wait(child.key().wait(Reason::Reconciling, "it is being declared")),
        _ => {}
    }
}

fn is_label_value(text: &str) -> bool {
    let is_edge = |c: char| c.is_ascii_alphanumeric();
    text.len() <= MAX_LABEL_BYTES
        && text.starts_with(is_edge)
        && text.ends_with(is_edge)
        && text.chars().all(|c| is_edge(c) || "-_.".contains(c))
}
