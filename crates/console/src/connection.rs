//! How applications connect to a Cluster.

use ashlar_client::status::Status;
use ashlar_client::why::text;
use maud::{Markup, html};

use crate::page::badge;

/// More rows take a browser long to lay out. Those that need attention come first.
const MAX_LOGINS: usize = 200;

pub fn card(status: &Status) -> Markup {
    let summary = &status.summary;
    html! {
        .card {
            h2 { "Connect" small { code { "ashlar connect " (summary.name) " -n " (summary.namespace) } } }
            table { tbody {
                @for address in &status.addresses { tr { th scope="row" { (address.target) } td { code { (address.text()) } } } }
            } }
            @if !status.logins.is_empty() {
                table {
                    thead { tr { @for head in ["Database or user", "Secret", "Status", "Waiting for"] { th scope="col" { (head) } } } }
                    tbody {
                        @for login in status.logins.iter().take(MAX_LOGINS) {
                            tr {
                                th scope="row" { (login.name) small { (login.kind) " in " (login.namespace) } }
                                td { code { (login.secret) } }
                                td { (badge(login.state(), login.health)) }
                                td.trouble { @if let Some(wait) = &login.cause { (text::one_line(wait)) " " (text::advice(wait)) } }
                            }
                        }
                    }
                }
                @if status.logins.len() > MAX_LOGINS { p.empty { "There are " (status.logins.len() - MAX_LOGINS) " more." } }
            }
        }
    }
}
