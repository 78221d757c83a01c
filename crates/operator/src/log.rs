//! The log. Each reconcile carries its own fields, so the lines of two reconciles cannot be mixed up.

use std::sync::Arc;

use ashlar_planner::Key;
use tracing::Level;
use tracing_subscriber::{filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub enum Format {
    Json,
    #[default]
    Text,
}

pub fn start(format: Format, level: Level) {
    // The client's own lines repeat ours, and at its debug level they quote the bodies of Secrets.
    let registry = tracing_subscriber::registry().with(Targets::new().with_target(env!("CARGO_CRATE_NAME"), level));
    let lines = tracing_subscriber::fmt::layer().with_ansi(false).with_target(false).with_writer(std::io::stderr);
    match format {
        Format::Json => {
            registry.with(lines.json().flatten_event(true).with_span_list(false).with_current_span(false)).init()
        }
        Format::Text => registry.with(lines).init(),
    }
    std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
}

/// Logs for one reconcile, and for the writes and calls that it started.
#[derive(Clone)]
pub struct Reconcile {
    pub key: Arc<Key>,
    id: u128,
}

macro_rules! levels {
    ($($level:ident),*) => {$(
        pub fn $level(&self, message: std::fmt::Arguments) {
            let key = &self.key;
            tracing::$level!(
                controller = key.kind.to_string().to_lowercase(),
                controllerGroup = key.kind.resource().group,
                controllerKind = key.kind.to_string(),
                namespace = key.namespace,
                name = key.name,
                reconcileID = format!("{:032x}", self.id),
                "{message}"
            );
        }
    )*};
}

impl Reconcile {
    pub fn new(key: Arc<Key>) -> Self {
        Self { key, id: crate::entropy().into_iter().fold(0, |id, byte| id << 8 | u128::from(byte)) }
    }

    levels!(debug, info, warn, error);
}
