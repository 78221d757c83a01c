//! Starting, finding and entering the sandbox's own processes.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};
use std::thread;

use anyhow::{Context, Result, anyhow};
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::{Pid, setsid};

use crate::home::State;

/// The hidden first argument that starts this program as the supervisor or a machine.
pub const HELPER_ARGUMENT: &str = "--sandbox-helper";
/// The supervisor's argument and the name of its cgroup. Running sandboxes have this spelling.
pub const SUPERVISOR_ROLE: &str = "keeper";
pub const PATH: &str = "/usr/local/bin:/usr/sbin:/usr/bin";

/// Returns a command that runs this program as the supervisor or a machine. `/proc/self/exe` stays valid when the
/// file is rebuilt or removed.
pub fn helper(role: &str, state: &State) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("ashlar").args([HELPER_ARGUMENT, role]).arg(state.folder()).current_dir("/");
    command
}

/// Starts the first process of a new PID namespace: when it ends, the kernel ends all that it started.
///
/// It has a session of its own and none of our open files, so it outlives the terminal and holds no pipe open.
pub fn spawn_init(mut command: Command) -> Result<Child> {
    // SAFETY: the closure makes two system calls and allocates nothing.
    unsafe {
        command.pre_exec(|| {
            setsid()?;
            libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC);
            Ok(())
        });
    }
    // `unshare` affects every later child of the calling thread, so that thread is thrown away.
    let spawner = thread::spawn(move || {
        unshare(CloneFlags::CLONE_NEWPID).context(
            "cannot create a PID namespace. The sandbox needs CAP_SYS_ADMIN: in a container, make it privileged",
        )?;
        command.spawn().context("cannot start a process of the sandbox")
    });
    spawner.join().map_err(|_| anyhow!("the thread that starts the sandbox panicked"))?
}

/// A file lock that shows that a process is alive. The kernel releases the lock when the process dies, and reports
/// who holds it, so unlike a PID file it is never stale.
pub struct PidLock(File);

impl PidLock {
    pub fn acquire(path: &Path) -> Result<Self> {
        let file = File::create(path).with_context(|| format!("cannot create {}", path.display()))?;
        fcntl(&file, FcntlArg::F_SETLK(&whole_file())).with_context(|| format!("{} is taken", path.display()))?;
        Ok(Self(file))
    }

    /// Whether the file has been deleted, so that nobody can find its holder.
    pub fn is_deleted(&self) -> bool {
        self.0.metadata().is_ok_and(|file| file.nlink() == 0)
    }

    /// Returns the process that holds the lock. The holder itself must not call this function, because closing any
    /// handle to the file would release its lock.
    pub fn holder(path: &Path) -> Option<Pid> {
        let mut lock = whole_file();
        fcntl(File::open(path).ok()?, FcntlArg::F_GETLK(&mut lock)).ok()?;
        (i32::from(lock.l_type) != libc::F_UNLCK && lock.l_pid > 0).then(|| Pid::from_raw(lock.l_pid))
    }
}

fn whole_file() -> libc::flock {
    libc::flock { l_type: libc::F_WRLCK as _, l_whence: libc::SEEK_SET as _, l_start: 0, l_len: 0, l_pid: 0 }
}

/// Whether the process is running. A zombie counts as ended, since its parent may never reap it.
pub fn is_alive(pid: Pid) -> bool {
    status_field(pid, "State").is_some_and(|state| !state.starts_with(['Z', 'X']))
}

/// Reads a field of `/proc/PID/status`.
pub fn status_field(pid: Pid, field: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(':')?.trim().to_owned()))
}

pub fn namespace(pid: Pid, kind: &str) -> io::Result<File> {
    File::open(format!("/proc/{pid}/ns/{kind}"))
}

/// A command for one of the sandbox's programs, which starts in the given namespaces.
pub fn program(name: &str, namespaces: Vec<File>) -> Command {
    let mut command = Command::new(name);
    command.env_clear().env("PATH", PATH);
    // SAFETY: the closure makes system calls only and allocates nothing.
    unsafe {
        command.pre_exec(move || Ok(namespaces.iter().try_for_each(|file| setns(file, CloneFlags::empty()))?));
    }
    command
}

/// Runs a command to its end. A failure carries what it wrote to standard error.
pub fn run(command: &mut Command) -> Result<()> {
    let output = command.output().with_context(|| format!("cannot run {}", command.get_program().display()))?;
    let words: Vec<_> = [command.get_program()].into_iter().chain(command.get_args()).collect();
    let stderr = String::from_utf8_lossy(&output.stderr);
    anyhow::ensure!(output.status.success(), "`{}` failed: {}", words.join(" ".as_ref()).display(), stderr.trim());
    Ok(())
}
