//! The command that add-ons' backup scripts call as `datasafed`, with upstream's verbs, flags and output.

mod list;
mod transfer;

use std::{
    env, fs,
    io::{self, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, ensure};
use clap::{Parser, Subcommand};

use self::transfer::Compression;
use crate::{Passphrase, Repository, Settings, error::describe};

const PASSPHRASE: &str = "DATASAFED_ENCRYPTION_PASS_PHRASE";
const ALGORITHM: &str = "DATASAFED_ENCRYPTION_ALGORITHM";

/// Stores, reads and lists the files of a backup repository
#[derive(Parser)]
#[command(name = "datasafed", version)]
struct Arguments {
    /// The repository's settings
    #[arg(short, long, global = true, default_value = "/etc/datasafed/datasafed.conf")]
    conf: PathBuf,
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Subcommand)]
enum Verb {
    /// Store a file, or with `-` the standard input
    Push {
        #[arg(short = 'z', long)]
        compress: Option<Compression>,
        local: PathBuf,
        path: String,
    },
    /// Read a file back, or with `-` print it
    Pull {
        #[arg(short, long)]
        decompress: Option<Compression>,
        path: String,
        local: PathBuf,
    },
    /// Name a file, or what is in a folder
    List(list::Listing),
    /// Count the files and bytes at a path
    Stat {
        #[arg(long)]
        json: bool,
        path: String,
    },
    /// Remove a file, or with -r a folder and all in it
    Rm {
        #[arg(short, long)]
        recursive: bool,
        path: String,
    },
    /// Does nothing: a folder comes with its first file
    Mkdir { path: String },
    /// Does nothing: a folder goes with its last file
    Rmdir { path: String },
    /// Print one setting, such as storage.type
    Getconf { item: String },
    /// Print the version
    Version,
}

pub fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let outcome = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().map(|runtime| {
        let outcome = runtime.block_on(run(arguments));
        // A thread may still be waiting for the standard input.
        runtime.shutdown_background();
        outcome
    });
    match outcome.context("cannot start").flatten() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let is_broken_pipe =
                error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe);
            if !is_broken_pipe {
                let _ = writeln!(io::stderr(), "datasafed: {}", describe(&error));
            }
            ExitCode::FAILURE
        }
    }
}

async fn run(Arguments { conf, verb }: Arguments) -> Result<()> {
    match verb {
        Verb::Push { compress, local, path } => transfer::push(&open(&conf)?, &local, &path, compress).await,
        Verb::Pull { decompress, path, local } => transfer::pull(&open(&conf)?, &path, &local, decompress).await,
        Verb::List(listing) => listing.print(&open(&conf)?).await,
        Verb::Stat { json, path } => list::print_totals(&open(&conf)?, &path, json).await,
        Verb::Rm { recursive: false, path } => open(&conf)?.remove(&path).await,
        Verb::Rm { recursive: true, path } => open(&conf)?.remove_all(&path).await,
        Verb::Mkdir { path } | Verb::Rmdir { path } => open(&conf)?.locate(&path).map(drop),
        Verb::Getconf { item } => {
            let settings = settings(&conf)?;
            let value = item.strip_prefix("storage.").and_then(|key| settings.get(key));
            Ok(writeln!(io::stdout(), "{}", value.with_context(|| format!("there is no setting {item}"))?)?)
        }
        Verb::Version => Ok(writeln!(io::stdout(), "Ashlar {}", env!("CARGO_PKG_VERSION"))?),
    }
}

/// Reads an environment variable. A blank value counts as unset.
fn variable(name: &str) -> Result<Option<String>> {
    match env::var(name) {
        Err(env::VarError::NotPresent) => Ok(None),
        value => Ok(Some(value.with_context(|| format!("cannot read {name}"))?.trim().into())),
    }
    .map(|value: Option<String>| value.filter(|value| !value.is_empty()))
}

/// Reads the repository's settings from `conf`, unless the environment names a local folder.
pub fn settings(conf: &Path) -> Result<Settings> {
    if let Some(folder) = variable("DATASAFED_LOCAL_BACKEND_PATH")? {
        return Ok(Settings::of_folder(&folder));
    }
    let text = fs::read_to_string(conf).map_err(Into::into);
    text.and_then(|text| Settings::parse(&text)).with_context(|| format!("cannot read {}", conf.display()))
}

fn open(conf: &Path) -> Result<Repository> {
    open_at(conf, &variable("DATASAFED_BACKEND_BASE_PATH")?.unwrap_or_default())
}

/// Opens `folder` in the repository that `conf` and the environment describe.
pub fn open_at(conf: &Path, folder: &str) -> Result<Repository> {
    ensure!(variable("DATASAFED_KOPIA_REPO_ROOT")?.is_none(), "Kopia repositories are not supported");
    let passphrase = Passphrase::new(env::var_os(PASSPHRASE).unwrap_or_default().as_encoded_bytes());
    ensure!(passphrase.is_some() || variable(ALGORITHM)?.is_none(), "{ALGORITHM} is set, and {PASSPHRASE} is not");
    let (location, unused) = settings(conf)?.location().with_context(|| format!("cannot use {}", conf.display()))?;
    if !unused.is_empty() {
        writeln!(io::stderr(), "datasafed: these settings have no effect: {}", unused.join(", "))?;
    }
    Repository::open(&location, folder, passphrase)
}
