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

/// One that only a binding names has no kind.
#[derive(Default)]
struct Node {
    kind: String,
    trouble: Trouble,
}

struct Edge {
    source: String,
    destination: String,
    is_to_queue: bool,
    key: String,
    trouble: Trouble,
}

#[derive(Default)]
struct Trouble(Option<ashlar_api::Wait>);

impl Trouble {
    fn of(object: &dyn AnyObject) -> Self {
        Self(why::waits_of_topology(object).into_iter().next())
    }

    fn health(&self) -> Health {
        self.0.as_ref().map_or(Health::Well, Health::of_wait)
    }
}

/// In all namespaces, or else in the broker's own.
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
    let is_its = |object: &dyn AnyObject, to: &BrokerReference| {
        to.name == broker
            && connection.namespace == if to.namespace.is_empty() { object.namespace() } else { &to.namespace }
    };
    let mut all = BTreeMap::<String, Vhost>::new();
    for it in exchanges.iter().filter(|it| is_its(*it, &it.spec.rabbitmq_cluster_reference)) {
        let node = Node { kind: format!("{} exchange", it.spec.r#type), trouble: Trouble::of(it) };
        all.entry(it.spec.vhost.clone()).or_default().exchanges.insert(it.spec.name.clone(), node);
    }
    for it in queues.iter().filter(|it| is_its(*it, &it.spec.rabbitmq_cluster_reference)) {
        let node = Node { kind: format!("{} queue", it.spec.r#type), trouble: Trouble::of(it) };
        all.entry(it.spec.vhost.clone()).or_default().queues.insert(it.spec.name.clone(), node);
    }
    for it in bindings.iter().filter(|it| is_its(*it, &it.spec.rabbitmq_cluster_reference)) {
        let spec = it.spec.clone();
        let vhost = all.entry(it.spec.vhost.clone()).or_default();
        let is_to_queue = spec.destination_type != Some(DestinationType::Exchange);
        vhost.exchanges.entry(spec.source.clone()).or_default();
        if is_to_queue { &mut vhost.queues } else { &mut vhost.exchanges }.entry(spec.destination.clone()).or_default();
        let source = spec.source;
        let destination = spec.destination;
        let key = spec.routing_key;
        vhost.bindings.push(Edge { source, destination, is_to_queue, key, trouble: Trouble::of(it) });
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

/// What is in trouble is never left out. Queues follow the exchanges that feed them, so that few lines cross.
fn rows(nodes: &BTreeMap<String, Node>, rank: impl Fn(&str) -> usize) -> BTreeMap<&str, usize> {
    let mut names = Vec::from_iter(nodes);
    names.sort_by_key(|(name, node)| (node.trouble.0.is_none(), rank(name)));
    names.truncate(MAX_ROWS);
    names.sort_by_key(|(name, _)| (rank(name), *name));
    names.into_iter().enumerate().map(|(row, (name, _))| (name.as_str(), row * ROW + ROW / 2)).collect()
}

fn graph(vhost: &Vhost) -> Markup {
    let left = rows(&vhost.exchanges, |_| 0);
    let feeders = vhost.bindings.iter().filter(|it| it.is_to_queue);
    let feeders =
        BTreeMap::from_iter(feeders.filter_map(|it| Some((it.destination.as_str(), *left.get(it.source.as_str())?))));
    let right = rows(&vhost.queues, |name| feeders.get(name).copied().unwrap_or(usize::MAX));
    let mut edges = BTreeMap::<_, (Vec<&str>, Health)>::new();
    for it in &vhost.bindings {
        let ends =
            left.get(it.source.as_str()).zip(if it.is_to_queue { &right } else { &left }.get(it.destination.as_str()));
        let Some((from, to)) = ends else { continue };
        let (keys, health) = edges.entry((it.is_to_queue, *to, *from)).or_insert((Vec::new(), Health::Well));
        keys.push(&it.key);
        *health = it.trouble.health().min(*health);
    }
    let node = |x: usize, y: usize, name: &str, node: &Node| {
        html! {
            g class={ "node " @if node.kind.is_empty() { "undeclared" } @else { (node.trouble.health()) } } {
                title { (name) }
                rect x=(x) y=(y - 21) width=(WIDTH) height="42" rx=(if x == LEFT { 21 } else { 6 }) {}
                text x=(x + 18) y=(y - 3) { (short(name, 22)) }
                text.kind x=(x + 18) y=(y + 13) { @if node.kind.is_empty() { "not declared" } @else { (node.kind) } }
            }
        }
    };
    let nodes = vhost.exchanges.values().chain(vhost.queues.values()).map(|node| &node.trouble);
    let troubles = nodes.chain(vhost.bindings.iter().map(|edge| &edge.trouble)).flat_map(|trouble| &trouble.0);
    let hidden = vhost.exchanges.len() + vhost.queues.len() - left.len() - right.len();
    html! {
        svg.graph viewBox={ "0 0 " (RIGHT + WIDTH + 10) " " (left.len().max(right.len()) * ROW) } {
            @for ((is_to_queue, to, from), (keys, health)) in &edges {
                @let (start, bend) = (LEFT + WIDTH, LEFT + WIDTH + 110);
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
        @for wait in troubles.take(5) { p.notice { strong { (wait.reason) } " " (why::text::gist(wait)) } }
    }
}
