//! A sandbox for one test alone, beside the sandbox that the other tests share.

use anyhow::Result;
use ashlar_sandbox::Sandbox;
use tempfile::TempDir;

use super::{Output, Test, ashlar};

/// A sandbox that the test starts itself. It is wiped when this value is dropped.
pub struct PrivateSandbox<'a> {
    test: &'a Test,
    pub sandbox: Sandbox,
    /// The working directory of the commands.
    pub folder: TempDir,
}

impl<'a> PrivateSandbox<'a> {
    pub fn new(test: &'a Test) -> Result<Self> {
        let folder = tempfile::tempdir_in(crate::paths::scratch())?;
        Ok(Self { test, sandbox: Sandbox::at(folder.path().join("a home, with spaces and ümlauts"))?, folder })
    }

    /// Runs `ashlar`. Its kube context is this sandbox while that runs, and never another cluster.
    pub async fn run(&self, args: &[&str]) -> Result<Output> {
        let mut command = ashlar(&self.sandbox, args);
        let kubeconfig = self.sandbox.kubeconfig().unwrap_or_else(|_| self.folder.path().join("no kubeconfig"));
        command.current_dir(self.folder.path()).env("KUBECONFIG", kubeconfig);
        self.test.on_host(async move { Ok(tokio::process::Command::from(command).output().await?.into()) }).await
    }

    pub async fn kubectl(&self, args: &[&str]) -> Result<String> {
        self.run(&[&["sandbox", "kubectl"], args].concat()).await?.success()
    }

    pub fn write(&self, file: &str, text: &str) -> Result<()> {
        Ok(std::fs::write(self.folder.path().join(file), text)?)
    }
}

impl Drop for PrivateSandbox<'_> {
    fn drop(&mut self) {
        let _ = ashlar(&self.sandbox, &["down", "--wipe"]).output();
    }
}
