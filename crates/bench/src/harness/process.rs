//! A program that runs until it is dropped, and its use of CPU and memory.

use std::{
    fs::{self, File},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use nix::sys::{prctl::set_pdeathsig, signal::Signal};

/// The unit in which Linux reports CPU time, on every architecture that Ashlar runs on.
const TICKS_PER_SECOND: f64 = 100.0;

pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    pub fn start(command: &mut Command, log: &Path) -> Result<Self> {
        let file = File::create(log)?;
        // SAFETY: prctl is async-signal-safe and allocates nothing. It ends the child if the benchmark is killed.
        unsafe { command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGKILL)?)) };
        let child = command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file).spawn();
        Ok(Self { child: child.with_context(|| format!("cannot run {:?}", command.get_program()))?, log: log.into() })
    }

    pub fn pid(&self) -> Pid {
        Pid(self.child.id())
    }

    pub fn stop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    pub fn log(&self) -> Result<String> {
        Ok(String::from_utf8_lossy(&fs::read(&self.log)?).into_owned())
    }

    /// Waits until the program has logged `text`.
    pub async fn wait_for_log(&mut self, text: &str) -> Result<()> {
        for _ in 0..30_000 {
            let log = self.log()?;
            if log.contains(text) {
                return Ok(());
            }
            ensure!(self.child.try_wait()?.is_none(), "the program has ended:\n{log}");
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        anyhow::bail!("the program has not said {text:?} in five minutes")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.stop();
    }
}

#[derive(Clone, Copy)]
pub struct Pid(pub u32);

impl Pid {
    /// The CPU time of the process and of the children that it has waited for.
    pub fn cpu_seconds(self) -> Result<f64> {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.0))?;
        let times = stat.rsplit(") ").next().unwrap_or_default().split(' ').skip(11).take(4);
        Ok(times.map(str::parse::<f64>).sum::<Result<f64, _>>()? / TICKS_PER_SECOND)
    }

    pub fn mebibytes(self) -> Result<f64> {
        self.memory("VmRSS:")
    }

    pub fn peak_mebibytes(self) -> Result<f64> {
        self.memory("VmHWM:")
    }

    /// Resident memory without the executable's pages, which all of its processes on a machine share.
    pub fn anonymous_mebibytes(self) -> Result<f64> {
        self.memory("RssAnon:")
    }

    fn memory(self, name: &str) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0))?;
        let kibibytes = status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
        Ok(kibibytes.context("the process has ended")?.parse::<f64>()? / 1024.0)
    }
}
