//! One Cluster's page.

use std::collections::BTreeSet;

use ashlar_client::request::Change;
use ashlar_client::status::{self, Health, Reference, Status, Summary};
use ashlar_client::text::age;
use ashlar_client::why::{Explanation, text};
use axum::extract::{Path, State};
use kube::ResourceExt;
use maud::{Markup, html};

use crate::page::{Page, badge, link, page};
use crate::state::Shared;
use crate::{actions, component, connection, history, routing};

pub async fn show(State(console): Shared, Path((namespace, name)): Path<(String, String)>) -> Page {
    let connection = console.connection_for(&namespace, &name)?;
    let status = Status::read(&connection, &name).await?;
    let is_broker = status.components.iter().any(|component| component.definition.contains("rabbitmq"));
    let routes = if is_broker { Some(routing::read(&connection, &name).await) } else { None };

    let clusters = console.cache.clusters();
    let own = Reference { namespace, name };
    let users = clusters.iter().filter(|cluster| status::references(cluster).contains(&own));
    let users = BTreeSet::from_iter(
        users.map(|cluster| Reference { namespace: cluster.namespace().unwrap_or_default(), name: cluster.name_any() }),
    );
    let neighbour = |reference: &Reference| {
        let found = clusters.iter().find(|cluster| {
            (cluster.metadata.namespace.as_ref(), cluster.metadata.name.as_ref())
                == (Some(&reference.namespace), Some(&reference.name))
        });
        let summary = found.map(|cluster| Summary::of(cluster));
        html! {
            a.neighbour id={ "to-" (reference.namespace) "/" (reference.name) } href=(link(&reference.namespace, &reference.name)) {
                b { (reference.name) }
                @match summary {
                    Some(summary) => { span.dim { (summary.engine) } (badge(summary.phase, summary.health)) },
                    None => (badge("Not found", Health::Attention)),
                }
            }
        }
    };
    let Status { summary, .. } = &status;
    page(html! {
        section #head {
            nav.dim { a #back href="#/" { "Clusters" } " / " (summary.namespace) }
            .title {
                h1 { (summary.name) (badge(&summary.phase, summary.health)) small { (summary.engine) " " (summary.version) " in the context " (connection.context) } }
                .buttons { (actions::button("back-up", "Back up", None, Change::Backup { name: None, method: None, retention: None })) }
            }
            @for error in &status.unreadable { p.banner { "Not shown: " (error) } }
        }
        section #cause { (cause(&status.why)) }
        section #components {
            @if !users.is_empty() { .neighbours { @for reference in &users { (neighbour(reference)) } span.dim { "refers to this ↓" } } }
            @for component in &status.components { (component::card(&status, component)) }
            @if !status.uses.is_empty() { .neighbours { span.dim { "↓ This refers to" } @for reference in &status.uses { (neighbour(reference)) } } }
        }
        section #connection { (connection::card(&status)) }
        section #routing { @if let Some(routes) = routes { (routing::card(routes)) } }
        section #history .pair { (history::operations(&status)) (history::backups(&status)) }
        section #notices { @for notice in &status.notices { p.notice { (notice) } } }
    })
}

fn cause(explanation: &Explanation) -> Markup {
    let Some(cause) = &explanation.cause else { return html! {} };
    let others = explanation.waits.iter().filter(|wait| *wait != cause);
    html! {
        div class={ "card cause " (Health::of_wait(cause)) } {
            h2 { (cause.reason) @if let Some(since) = &cause.since { small { "for " (age(Some(since.0))) @if cause.overdue { ", which is longer than normal" } } } }
            ol.chain aria-label="From the Cluster to the cause" {
                @for (index, object) in explanation.chain.iter().enumerate() {
                    li {
                        small { (object.kind) }
                        @if object.kind == "Cluster" && index > 0 { a href=(link(&object.namespace, &object.name)) { (object.name) } } @else { (object.name) }
                    }
                }
            }
            pre { (cause.message) @for event in &explanation.events { "\n" (event) } }
            p { strong { "What to do: " } (text::advice(cause)) @if !cause.field.is_empty() { " It comes from " code { (cause.field) } "." } }
            @for wait in others { p.dim { "Also: " (text::one_line(wait)) } }
        }
    }
}
