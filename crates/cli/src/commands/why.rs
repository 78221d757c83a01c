//! `ashlar why`.

use anyhow::{Context, Result};
use ashlar_client::connection::object_name;
use ashlar_client::why::{self, text};
use ashlar_planner::Kind;

use crate::output::{Answer, Format};
use crate::target::NamespaceFlags;

#[derive(clap::Args)]
pub struct Options {
    /// The name of a Cluster, or KIND/NAME such as database/shop or queue/orders
    #[arg(value_name = "NAME", value_parser = subject)]
    subject: (Kind, String),
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
    #[command(flatten)]
    scope: NamespaceFlags,
}

/// Parses `NAME` or `KIND/NAME`. The kind may be singular or plural, and may have its API group.
fn subject(text: &str) -> Result<(Kind, String)> {
    let (given, name) = text.split_once('/').unwrap_or(("cluster", text));
    let given = given.split('.').next().unwrap_or_default().to_lowercase();
    let given = match given.as_str() {
        "ops" => "opsrequest",
        "rmq" => "rabbitmqcluster",
        other => other,
    };
    let kinds = Kind::ALL.iter().filter(|kind| why::can_explain(**kind));
    let singular = |kind: &Kind| kind.to_string().to_lowercase();
    let kind = kinds.clone().find(|kind| given == singular(kind) || given == kind.resource().plural);
    let unknown = || format!("the kind must be one of {}", Vec::from_iter(kinds.map(singular)).join(", "));
    Ok((*kind.with_context(unknown)?, object_name(name)?))
}

pub async fn run(options: Options) -> Result<Answer> {
    let connection = options.scope.connect().await?;
    let key = connection.key(options.subject.0, &options.subject.1);
    let explanation = why::examine(&connection, &key).await?.with_context(|| connection.absence(&key))?;
    Ok(Answer::new(options.output.render(&explanation, || text::describe(&explanation))?, !explanation.waiting))
}
