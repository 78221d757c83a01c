//! `ashlar list` and `ashlar status`.

use std::time::Duration;

use anyhow::{Context, Result};
use ashlar_api::Cluster;
use ashlar_client::api_error::explain;
use ashlar_client::screen::Screen;
use ashlar_client::status::{Status, Summary};
use ashlar_client::why;
use console::Term;
use kube::Api;
use serde_json::json;

use crate::output::{Format, print};
use crate::status_text;
use crate::target::{ClusterArgs, NamespaceFlags};

const INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct List {
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
    #[command(flatten)]
    scope: NamespaceFlags,
}

#[derive(clap::Args)]
pub struct Inspect {
    /// Show the status again whenever it changes
    #[arg(short, long)]
    watch: bool,
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
    #[command(flatten)]
    subject: ClusterArgs,
}

pub async fn list(List { all_namespaces, output, scope }: List) -> Result<String> {
    let connection = scope.connect().await?;
    let screen = Screen::new();
    let api: Api<Cluster> = if all_namespaces { Api::all(connection.client.clone()) } else { connection.api() };
    let mut clusters = match api.list(&Default::default()).await {
        Err(kube::Error::Api(status)) if status.code == 404 => {
            anyhow::bail!("Ashlar is not installed in the context {}; see `ashlar install`", connection.context)
        }
        found => found.map_err(explain).context("cannot list Clusters")?,
    };
    clusters.iter_mut().for_each(Cluster::read_legacy_fields);
    let items = Vec::from_iter(clusters.iter().map(Summary::of));
    if items.is_empty() && output == Format::Text {
        let place = if all_namespaces { String::new() } else { format!("the namespace {} of ", connection.namespace) };
        screen.notice(&format!("there are no Clusters in {place}the context {}", connection.context));
        return Ok(String::new());
    }
    if let Some(wait) = why::absent_operator(&connection).await {
        screen.notice(&wait.message);
    }
    output.render(&json!({"items": items}), || status_text::list(&items, all_namespaces))
}

pub async fn status(Inspect { watch, output, subject }: Inspect) -> Result<String> {
    let connection = subject.scope.connect().await?;
    let terminal = Term::stdout();
    let mut status = Status::read(&connection, &subject.name).await?;
    let mut shown = String::new();
    loop {
        let text = output.render(&status, || status_text::tree(&status))?;
        if !watch {
            return Ok(text);
        }
        // The JSON is compared, because the text has ages, which change all the time.
        let json = ashlar_client::text::json_text(&status)?;
        let has_changed = json != shown;
        shown = json;
        let is_read = if output == Format::Text && terminal.is_term() {
            terminal.clear_screen().is_ok() && print(&text)?
        } else if !has_changed {
            true
        } else if output == Format::Yaml {
            print(&format!("---\n{text}"))?
        } else {
            print(&format!("{text}\n"))?
        };
        if !is_read {
            return Ok(String::new());
        }
        tokio::time::sleep(INTERVAL).await;
        match Status::read(&connection, &subject.name).await {
            Ok(newer) => status = newer,
            Err(error) if error.is::<kube::Error>() => status.unreadable = vec![format!("anything newer: {error:#}")],
            Err(error) => return Err(error),
        }
    }
}
