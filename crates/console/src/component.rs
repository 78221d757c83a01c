//! A component's card. Each shard has its primary on the left, and the other replicas on the right.

use ashlar_client::request::Change;
use ashlar_client::status::{Component, Replica, Status};
use ashlar_client::text::count;
use maud::{Markup, html};

use crate::actions::button;

pub fn card(status: &Status, component: &Component) -> Markup {
    let name = Some(component.name.as_str());
    let scale = |id: &str, title: &str, replicas, shards| {
        button(
            &format!("{id}-{}", component.name),
            title,
            name,
            Change::Scale { replicas, shards, amounts: Default::default() },
        )
    };
    let shards = status
        .cluster
        .spec
        .shardings
        .iter()
        .find(|sharding| sharding.name == component.name)
        .map(|sharding| sharding.shards);
    html! {
        .card {
            .title {
                h2 { (component.name) small { (component.definition) ", version " (component.version) @if component.is_sharding { ", " (count(component.groups.len(), "shard")) } } }
                .buttons {
                    @if let Some(shards) = shards {
                        (scale("fewer-shards", "Remove shard", None, Some(shards.saturating_sub(1))))
                        (scale("more-shards", "Add shard", None, Some(shards.saturating_add(1))))
                    }
                    @if let Some(replicas) = status.settings(&component.name).map(|settings| settings.replicas) {
                        @if replicas > 1 { (scale("fewer", "Remove replica", Some(replicas - 1), None)) }
                        (scale("more", "Add replica", Some(replicas.saturating_add(1)), None))
                    }
                    (button(&format!("restart-{}", component.name), "Restart", name, Change::Restart))
                }
            }
            @for group in &component.groups {
                @let has_leader = group.pods.iter().any(|replica| replica.is_leader);
                .shard {
                    @if component.is_sharding { h3 { (group.name) } }
                    @for replica in group.pods.iter().filter(|replica| replica.is_leader) { (pod(component, replica, false)) }
                    @if has_leader && group.pods.len() > 1 { .flow aria-hidden="true" {} }
                    .followers { @for replica in group.pods.iter().filter(|replica| !replica.is_leader) { (pod(component, replica, has_leader && replica.ready)) } }
                }
            }
        }
    }
}

fn pod(component: &Component, pod: &Replica, can_switch_over: bool) -> Markup {
    let restarts =
        usize::try_from(pod.restarts).ok().filter(|number| *number > 0).map(|number| count(number, "restart"));
    let version = Some(pod.version.clone()).filter(|version| *version != component.version);
    let facts = [Some(pod.node.clone()), version, Some(pod.replication()), restarts];
    html! {
        article class={ "pod " (pod.health) @if pod.is_leader { " leader" } } {
            header { span.role { @if pod.role.is_empty() { "pod" } @else { (pod.role) } } span.state { (pod.state) } }
            b { (pod.name) }
            span.dim { (Vec::from_iter(facts.into_iter().flatten().filter(|fact| !fact.is_empty())).join(" · ")) }
            .buttons {
                button id={ "log-" (pod.name) } data-log=(pod.name) { "Log" }
                @if can_switch_over { (button(&format!("lead-{}", pod.name), "Switch over", Some(&component.name), Change::Switchover { to: Some(pod.name.clone()) })) }
            }
        }
    }
}
