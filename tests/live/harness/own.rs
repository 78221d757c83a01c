//! A sandbox for one test alone, beside the one that others share.

use anyhow::Result;
use ashlar_sandbox::Sandbox;
use tempfile::TempDir;

use super::{Output, Test, ashlar};

/// Wiped when dropped.
pub struct Own<'a> {
    test: &'a Test,
    pub sandbox: Sandbox,
    /// Where its commands run.
    pub folder: TempDir,
}

impl<'a> Own<'a> {
    pub fn new(test: &'a Test) -> Result<Self> {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
        Ok(Self { test, sandbox: Sandbox::at(folder.path().join("a home, with spaces and ümlauts"))?, folder })
    }

    /// While the sandbox runs, it is the current kube context, and no other cluster ever is.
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

impl Drop for Own<'_> {
    fn drop(&mut self) {
        let _ = ashlar(&self.sandbox, &["down", "--wipe"]).output();
    }
}
