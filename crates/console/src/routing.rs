//! A broker's exchanges, bindings and queues, as its manifests declare them.

use std::collections::BTreeMap;
use std::fmt::Debug;

use anyhow::Result;
use ashlar_api::topology::{Binding, BrokerReference, DestinationType, Exchange, Queue};
use ashlar_client::connection::Connection;
use ashlar_client::status::Health;
use ashlar_client::why;
use ashlar_planner::{AnyObject, Object};
use k8s_openapi::NamespaceResourceScope;
use kube::{Api, Resource};
use maud::{Markup, html};

const MAX_ROWS: usize = 60;
const ROW: usize = 52;
const WIDTH: usize = 220;
const LEFT: usize = 70;
const RIGHT: usize = 640;

#[derive(Default)]
pub struct Vhost {
    exchanges: BTreeMap<String, Node>,
    queues: BTreeMap<String, Node>,
    bindings: Vec<Edge>,
}

/// An exchange or a queue. Its kind is empty if no manifest declares it and only a binding names it.
#[derive(Default)]
struct Node {
    kind: String,
    problem: Problem,
}

struct Edge {
    source: String,
    destination: String,
    is_to_queue: bool,
    key: String,
    problem: Problem,
}

#[derive(Default)]
struct Problem(Option<ashlar_api::Wait>);

impl Problem {
    fn of(object: &dyn AnyObject) -> Self {
        Self(why::waits_of_topology(object).into_iter().next())
    }

    fn health(&self) -> Health {
        self.0.as_ref().map_or(Health::Healthy, Health::of_wait)
    }
}

/// Lists in all namespaces, or only in the broker's if the user may not list them all.
async fn listed<T: Object + Debug + Resource<Scope = NamespaceResourceScope>>(
    connection: &Connection,
) -> Result<Vec<T>> {
    match Api::all(connection.client.clone()).list(&kube::api::ListParams::default().match_any()).await {
        Ok(all) => Ok(all.items),
        Err(_) => connection.list("").await,
    }
}

pub async fn read(connection: &Connection, broker: &str) -> Result<BTreeMap<String, Vhost>> {
    let (exchanges, queues, bindings) =
        tokio::try_join!(listed::<Exchange>(connection), listed::<Queue>(connection), listed::<Binding>(connection))?;
    let refers_to_broker = |object: &dyn AnyObject, to: &BrokerReference| {
        to.name == broker
            && connection.namespace == if to.namespace.is_empty() { object.namespace() } else { &to.namespace }
    };
    let mut all = BTreeMap::<String, Vhost>::new();
    for exchange in
        exchanges.iter().filter(|exchange| refers_to_broker(*exchange, &exchange.spec.rabbitmq_cluster_reference))
    {
        let node = Node { kind: format!("{} exchange", exchange.spec.r#type), problem: Problem::of(exchange) };
        all.entry(exchange.spec.vhost.clone()).or_default().exchanges.insert(exchange.spec.name.clone(), node);
    }
    for queue in queues.iter().filter(|queue| refers_to_broker(*queue, &queue.spec.rabbitmq_cluster_reference)) {
        let node = Node { kind: format!("{} queue", queue.spec.r#type), problem: Problem::of(queue) };
        all.entry(queue.spec.vhost.clone()).or_default().queues.insert(queue.spec.name.clone(), node);
    }
    for binding in
        bindings.iter().filter(|binding| refers_to_broker(*binding, &binding.spec.rabbitmq_cluster_reference))
    {
        let spec = binding.spec.clone();
        let vhost = all.entry(binding.spec.vhost.clone()).or_default();
        let is_to_queue = spec.destination_type != Some(DestinationType::Exchange);
        vhost.exchanges.entry(spec.source.clone()).or_default();
        let destinations = if is_to_queue { &mut vhost.queues } else { &mut vhost.exchanges };
        destinations.entry(spec.destination.clone()).or_default();
        let source = spec.source;
        let destination = spec.destination;
        let key = spec.routing_key;
        vhost.bindings.push(Edge { source, destination, is_to_queue, key, problem: Problem::of(binding) });
    }
    Ok(all)
}

pub fn card(vhosts: Result<BTreeMap<String, Vhost>>) -> Markup {
    html! {
        .card {
            h2 { "Routing" small { "as declared in manifests" } }
            @match vhosts {
                Err(error) => p.banner { (format!("{error:#}")) },
                Ok(all) if all.is_empty() => p.empty { "No Exchange, Queue or Binding refers to this broker." },
                Ok(all) => @for (name, vhost) in &all { h3 { "Vhost " (name) } (graph(vhost)) },
            }
        }
    }
}

fn short(text: &str, length: usize) -> String {
    if text.chars().count() > length { format!("{text:.0$}…", length - 1) } else { text.into() }
}

/// The vertical position of each node that is drawn. Nodes with a problem are chosen first. They are ordered by `rank`,
/// which puts queues beside their exchanges, so that few lines cross.
fn rows(nodes: &BTreeMap<String, Node>, rank: impl Fn(&str) -> usize) -> BTreeMap<&str, usize> {
    let mut names = Vec::from_iter(nodes);
    names.sort_by_key(|(name, node)| (node.problem.0.is_none(), rank(name)));
    names.truncate(MAX_ROWS);
    names.sort_by_key(|(name, _)| (rank(name), *name));
    names.into_iter().enumerate().map(|(row, (name, _))| (name.as_str(), row * ROW + ROW / 2)).collect()
}

fn graph(vhost: &Vhost) -> Markup {
    let left = rows(&vhost.exchanges, |_| 0);
    let sources = vhost.bindings.iter().filter(|edge| edge.is_to_queue);
    let sources = BTreeMap::from_iter(
        sources.filter_map(|edge| Some((edge.destination.as_str(), *left.get(edge.source.as_str())?))),
    );
    let right = rows(&vhost.queues, |name| sources.get(name).copied().unwrap_or(usize::MAX));
    let mut edges = BTreeMap::<_, (Vec<&str>, Health)>::new();
    for edge in &vhost.bindings {
        let destinations = if edge.is_to_queue { &right } else { &left };
        let (Some(from), Some(to)) = (left.get(edge.source.as_str()), destinations.get(edge.destination.as_str()))
        else {
            continue;
        };
        let (keys, health) = edges.entry((edge.is_to_queue, *to, *from)).or_insert((Vec::new(), Health::Healthy));
        keys.push(&edge.key);
        *health = edge.problem.health().min(*health);
    }
    let node = |x: usize, y: usize, name: &str, node: &Node| {
        html! {
            g class={ "node " @if node.kind.is_empty() { "undeclared" } @else { (node.problem.health()) } } {
                title { (name) }
                rect x=(x) y=(y - 21) width=(WIDTH) height="42" rx=(if x == LEFT { 21 } else { 6 }) {}
                text x=(x + 18) y=(y - 3) { (short(name, 22)) }
                text.kind x=(x + 18) y=(y + 13) { @if node.kind.is_empty() { "not declared" } @else { (node.kind) } }
            }
        }
    };
    let nodes = vhost.exchanges.values().chain(vhost.queues.values()).map(|node| &node.problem);
    let problems = nodes.chain(vhost.bindings.iter().map(|edge| &edge.problem)).flat_map(|problem| &problem.0);
    let hidden = vhost.exchanges.len() + vhost.queues.len() - left.len() - right.len();
    html! {
        svg.graph viewBox={ "0 0 " (RIGHT + WIDTH + 10) " " (left.len().max(right.len()) * ROW) } {
            @for ((is_to_queue, to, from), (keys, health)) in &edges {
                @let start = LEFT + WIDTH;
                @let bend = start + 110;
                g class={ "edge " (health) } {
                    title { (keys.join(", ")) }
                    @if *is_to_queue {
                        path d=(format!("M{start} {from}C{bend} {from} {} {to} {} {to}H{RIGHT}m-7-4l7 4-7 4", start + 80, bend + 80)) {}
                    } @else {
                        path d=(format!("M{LEFT} {from}C10 {from} 10 {to} {LEFT} {to}m-7-4l7 4-7 4")) {}
                    }
                }
            }
            @for (name, y) in &right {
                @let keys = Vec::from_iter(edges.range((true, *y, 0)..(true, y + 1, 0)).flat_map(|(_, (keys, _))| keys.iter().copied()));
                text.key x=(RIGHT - 14) y=(y - 7) { (short(&keys.join(", "), 22)) }
                (node(RIGHT, *y, name, &vhost.queues[*name]))
            }
            @for (name, y) in &left { (node(LEFT, *y, name, &vhost.exchanges[*name])) }
        }
        @if hidden > 0 { p.dim { (hidden) " more are not drawn." } }
        @for wait in problems.take(5) { p.notice { strong { (wait.reason) } " " (why::text::one_line(wait)) } }
    }
}
