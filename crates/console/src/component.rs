//! A member, with each shard's leader on the left and those that follow it on the right.

use ashlar_client::request::Change;
use ashlar_client::status::{Instance, Member, Status};
use ashlar_client::text::count;
use maud::{Markup, html};

use crate::actions::button;

pub fn member(status: &Status, member: &Member) -> Markup {
    let name = Some(member.name.as_str());
    let scale = |id: &str, title: &str, replicas, shards| {
        button(
            &format!("{id}-{}", member.name),
            title,
            name,
            Change::Scale { replicas, shards, amounts: Default::default() },
        )
    };
    let shards = status.cluster.spec.shardings.iter().find(|it| it.name == member.name).map(|it| it.shards);
    html! {
        .card {
            .title {
                h2 { (member.name) small { (member.definition) ", version " (member.version) @if member.is_sharding { ", " (count(member.components.len(), "shard")) } } }
                .buttons {
                    @if let Some(shards) = shards {
                        (scale("fewer-shards", "Remove shard", None, Some(shards.saturating_sub(1))))
                        (scale("more-shards", "Add shard", None, Some(shards.saturating_add(1))))
                    }
                    @if let Some(replicas) = status.settings(&member.name).map(|settings| settings.replicas) {
                        @if replicas > 1 { (scale("fewer", "Remove replica", Some(replicas - 1), None)) }
                        (scale("more", "Add replica", Some(replicas.saturating_add(1)), None))
                    }
                    (button(&format!("restart-{}", member.name), "Restart", name, Change::Restart))
                }
            }
            @for group in &member.components {
                @let has_leader = group.pods.iter().any(|it| it.is_leader);
                .shard {
                    @if member.is_sharding { h3 { (group.name) } }
                    @for it in group.pods.iter().filter(|it| it.is_leader) { (pod(member, it, false)) }
                    @if has_leader && group.pods.len() > 1 { .flow aria-hidden="true" {} }
                    .followers { @for it in group.pods.iter().filter(|it| !it.is_leader) { (pod(member, it, has_leader && it.ready)) } }
                }
            }
        }
    }
}

fn pod(member: &Member, pod: &Instance, can_lead: bool) -> Markup {
    let restarts =
        usize::try_from(pod.restarts).ok().filter(|number| *number > 0).map(|number| count(number, "restart"));
    let version = Some(pod.version.clone()).filter(|version| *version != member.version);
    let facts = [Some(pod.node.clone()), version, Some(pod.replication()), restarts];
    html! {
        article class={ "pod " (pod.health) @if pod.is_leader { " leader" } } {
            header { span.role { @if pod.role.is_empty() { "pod" } @else { (pod.role) } } span.state { (pod.state) } }
            b { (pod.name) }
            span.dim { (Vec::from_iter(facts.into_iter().flatten().filter(|it| !it.is_empty())).join(" · ")) }
            .buttons {
                button id={ "log-" (pod.name) } data-log=(pod.name) { "Log" }
                @if can_lead { (button(&format!("lead-{}", pod.name), "Switch over", Some(&member.name), Change::Switchover { to: Some(pod.name.clone()) })) }
            }
        }
    }
}
