//! Running one action: its environment, its handler, its timeout and its retries.

mod grpc;
mod http;
mod reflection;

use std::{collections::BTreeMap, process::Stdio, sync::Arc, time::Duration};

use anyhow::Context as _;
use ashlar_protocol::{Action, Handler, Outcome};
use tokio::process::Command;

use crate::{
    Context, Driver, Parameters, Process,
    capture::{Capture, Output},
};

pub type Environment = BTreeMap<String, String>;

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// A call may leave a process in the background when it succeeds.
    Call,
    /// A probe repeats for ever, so it may leave no process behind.
    Probe,
}

/// The result of one attempt. `outcome` is ready to report; `stdout` and `stderr` are neither masked nor shortened yet.
pub struct Attempt {
    pub outcome: Outcome,
    pub stdout: String,
    pub stderr: String,
}

/// Runs actions with the agent's environment and driver.
#[derive(Clone)]
pub struct Runner {
    pub context: Context,
    driver: Option<Arc<dyn Driver>>,
}

impl Runner {
    pub fn new(context: Context, driver: Option<Arc<dyn Driver>>) -> Self {
        Self { context, driver }
    }

    pub fn driver(&self) -> anyhow::Result<&dyn Driver> {
        self.driver.as_deref().context("this agent runs no driver: its command must be `ashlar-agent run ENGINE`")
    }

    /// Runs an action, with its retries.
    pub async fn run(&self, action: &Action, parameters: &Parameters, purpose: Purpose) -> Attempt {
        self.context.secrets().add_passwords(parameters);
        for _ in 0..action.retries {
            let attempt = self.attempt(action, parameters, purpose).await;
            if !matches!(attempt.outcome, Outcome::Failed(_)) {
                return attempt;
            }
            tokio::time::sleep(Duration::from_millis(action.retry_interval_millis)).await;
        }
        self.attempt(action, parameters, purpose).await
    }

    async fn attempt(&self, action: &Action, parameters: &Parameters, purpose: Purpose) -> Attempt {
        let mut capture = Capture::default();
        let handled = within_timeout(action, self.handle(&action.handler, parameters, purpose, &mut capture)).await;
        let mut stdout = capture.stdout();
        let mut stderr = capture.stderr();
        let outcome = match handled.unwrap_or_else(|error| Err(anyhow::anyhow!("{error}\n{stderr}"))) {
            Ok(Outcome::Succeeded(output)) => {
                stdout = output;
                Outcome::Succeeded(self.context.secrets().mask(&stdout))
            }
            Ok(Outcome::NotYet(reason)) => Outcome::NotYet(self.context.sanitize(&reason)),
            Ok(Outcome::Failed(cause)) => Outcome::Failed(self.context.sanitize(&cause)),
            Err(error) => Outcome::Failed(self.context.sanitize(&format!("{error:#}"))),
        };
        if let Outcome::Failed(cause) | Outcome::NotYet(cause) = &outcome
            && stderr.trim().is_empty()
        {
            stderr.clone_from(cause);
        }
        Attempt { outcome, stdout, stderr }
    }

    async fn handle(
        &self,
        handler: &Handler,
        parameters: &Parameters,
        purpose: Purpose,
        capture: &mut Capture,
    ) -> anyhow::Result<Outcome> {
        let output = match handler {
            Handler::Driver(name) => {
                let driver = self.driver()?;
                return match crate::Operation::parse(name, parameters)? {
                    crate::Operation::ListNeeds => {
                        Ok(Outcome::Succeeded(serde_json::to_string(&driver.needs().await?)?))
                    }
                    operation => driver.operate(operation).await,
                };
            }
            Handler::Declare(_) => anyhow::bail!("a declaration is no action"),
            Handler::Http(request) => http::call(request, &self.environment(parameters)).await?,
            Handler::Grpc(request) => grpc::call(request, &self.environment(parameters)).await?,
            Handler::Exec(_) => {
                let mut process = self.spawn(handler, parameters, Stdio::null())?;
                let output = Output::checked(capture.finish(&mut process).await)?;
                if purpose == Purpose::Call {
                    process.release();
                }
                output
            }
        };
        Ok(Outcome::Succeeded(output))
    }

    /// Starts an exec action with its output piped.
    pub fn spawn(&self, handler: &Handler, parameters: &Parameters, stdin: Stdio) -> anyhow::Result<Process> {
        let Handler::Exec(words) = handler else { anyhow::bail!("only an exec action can stream data") };
        let (program, arguments) = words.split_first().context("the action's command is empty")?;
        let mut command = Command::new(program);
        command.args(arguments).env_clear().envs(self.environment(parameters));
        Process::spawn_helper(command.stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped()))
    }

    /// An action's environment: the container's variables, overlaid by the call's and then by the definition's. A shell
    /// cannot read a name such as `max-size`, so it also gets the alias `MAX_SIZE`, unless a variable has that name.
    fn environment(&self, parameters: &Parameters) -> Environment {
        let configuration = self.context.configuration().unwrap_or_default();
        let given = || parameters.iter().chain(&configuration.vars).chain(&configuration.credentials);
        let aliases = given().map(|(name, value)| (name.to_uppercase().replace(['-', '.'], "_"), value.clone()));
        let named = self.context.container_environment().iter().chain(given());
        aliases.chain(named.map(|(name, value)| (name.clone(), value.clone()))).collect()
    }
}

pub async fn within_timeout<T>(action: &Action, work: impl Future<Output = T>) -> anyhow::Result<T> {
    let Some(seconds) = action.timeout_seconds else { return Ok(work.await) };
    let finished = tokio::time::timeout(Duration::from_secs(seconds), work).await;
    finished.ok().with_context(|| format!("timed out after {seconds} s"))
}
