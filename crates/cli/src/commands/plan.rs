//! `ashlar plan`.

use std::path::PathBuf;

use anyhow::Result;
use ashlar_client::check;
use ashlar_client::plan::{live, objects};
use ashlar_client::text::json_text;
use ashlar_manifests as manifest;
use serde_json::json;

use crate::output::{Answer, Format};
use crate::target::Target;

#[derive(clap::Args)]
pub struct Options {
    /// A manifest, a folder of manifests, or - for standard input; several may follow
    #[arg(short, long = "file", value_name = "FILE", required = true, num_args = 1..)]
    files: Vec<PathBuf>,
    /// Say what applying them would do to the running cluster, and change nothing
    #[arg(long)]
    live: bool,
    /// Without --live, text is YAML
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
    /// As the operator has it
    #[arg(long, value_name = "DOMAIN", default_value = check::DEFAULT_DOMAIN)]
    cluster_domain: String,
    #[command(flatten)]
    target: Target,
}

pub async fn run(options: Options) -> Result<Answer> {
    let manifests = manifest::read(&options.files)?;
    if options.live {
        let forecast = live::forecast(&options.target.connect().await?, &manifests, &options.cluster_domain).await?;
        return Ok(Answer::new(options.output.render(&forecast, || forecast.describe())?, !forecast.is_refused()));
    }
    let objects = objects(&manifests, &options.cluster_domain)?;
    let text = match options.output {
        Format::Json => json_text(&json!({"apiVersion": "v1", "kind": "List", "items": objects}))?,
        Format::Text | Format::Yaml => serde_saphyr::to_string_multiple(&objects)?,
    };
    Ok(Answer::new(text, true))
}
