//! `ashlar console`.

use anyhow::Result;
use ashlar_client::screen::Screen;
use ashlar_console::Server;

use crate::output::print;
use crate::target::NamespaceFlags;

#[derive(clap::Args)]
#[command(mut_arg("namespace", |flag| flag.help("Show only this namespace [default: all]")))]
pub struct Options {
    /// On 127.0.0.1 [default: any free one]
    #[arg(long)]
    port: Option<u16>,
    #[command(flatten)]
    scope: NamespaceFlags,
}

pub async fn run(Options { port, scope }: Options) -> Result<String> {
    let connection = scope.connect().await?;
    let context = connection.context.clone();
    let server = Server::bind(connection, scope.namespace.is_some(), port).await?;
    print(&format!("{}\n", server.url()))?;
    Screen::new()
        .notice(&format!("open this link; whoever has it acts as you in the context {context}. Ctrl-C ends it."));
    server.run().await?;
    Ok(String::new())
}
