//! The sandbox's control groups, under either version of the kernel's interface.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::mount::{MsFlags, mount};
use serde::{Deserialize, Serialize};

const MOUNT_POINT: &str = "/sys/fs/cgroup";
/// The kubelet does not start without these.
const REQUIRED: [&str; 4] = ["cpu", "cpuset", "memory", "pids"];

/// A control group: one folder in each hierarchy under cgroup v1, or a single folder under v2.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Cgroup {
    V1(Vec<Hierarchy>),
    V2(PathBuf),
}

/// A group's folder in one cgroup v1 hierarchy.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hierarchy {
    /// As the kernel lists them, such as `cpu,cpuacct` or `name=systemd`.
    controllers: String,
    folder: PathBuf,
}

impl Cgroup {
    /// Returns where a new group called `name` belongs on this host.
    pub fn locate(name: &str) -> Result<Self> {
        let read = |path| fs::read_to_string(path).with_context(|| format!("cannot read {path}"));
        Ok(Self::parent(&read("/proc/self/mountinfo")?, &read("/proc/self/cgroup")?)?.child(name))
    }

    /// Chooses the parent of the sandbox's group. Under v1 it is the caller's own group, so that the caller's limits
    /// still apply. Under v2 it is the root, because a group that has processes cannot delegate controllers.
    fn parent(mountinfo: &str, membership: &str) -> Result<Self> {
        let mounts: Vec<_> = mountinfo.lines().filter_map(Mount::parse).collect();
        if mounts.iter().rfind(|mount| mount.point == MOUNT_POINT).is_some_and(|mount| mount.kind == "cgroup2") {
            return Ok(Self::V2(MOUNT_POINT.into()));
        }
        let hierarchy = |line: &str| {
            let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
            let first = controllers.split(',').next()?;
            let has_controller = |mount: &Mount| mount.options.split(',').any(|option| option == first);
            let mount = mounts.iter().rfind(|mount| mount.kind == "cgroup" && has_controller(mount))?;
            let below = Path::new(group).strip_prefix(mount.root).ok()?;
            Some(Hierarchy { controllers: controllers.into(), folder: Path::new(mount.point).join(below) })
        };
        let hierarchies: Vec<_> = membership.lines().filter_map(hierarchy).collect();
        require_controllers(hierarchies.iter().flat_map(|hierarchy| hierarchy.controllers.split(',')).collect())?;
        Ok(Self::V1(hierarchies))
    }

    pub fn child(&self, name: &str) -> Self {
        match self {
            Self::V1(hierarchies) => Self::V1(
                hierarchies
                    .iter()
                    .map(|hierarchy| Hierarchy { folder: hierarchy.folder.join(name), ..hierarchy.clone() })
                    .collect(),
            ),
            Self::V2(folder) => Self::V2(folder.join(name)),
        }
    }

    fn folders(&self) -> Vec<&Path> {
        match self {
            Self::V1(hierarchies) => hierarchies.iter().map(|hierarchy| hierarchy.folder.as_path()).collect(),
            Self::V2(folder) => vec![folder],
        }
    }

    /// Makes the group, with the controllers of its parent. Under v2 the parent must hold no process.
    pub fn create(&self) -> Result<()> {
        self.make_folders()?;
        self.inherit()
    }

    fn make_folders(&self) -> Result<()> {
        self.folders().into_iter().try_for_each(|folder| {
            fs::create_dir_all(folder).with_context(|| format!("cannot create the cgroup {}", folder.display()))
        })
    }

    fn inherit(&self) -> Result<()> {
        match self {
            Self::V1(hierarchies) => {
                let cpusets = hierarchies
                    .iter()
                    .filter(|hierarchy| hierarchy.controllers.split(',').any(|name| name == "cpuset"));
                for Hierarchy { folder, .. } in cpusets {
                    for file in ["cpuset.cpus", "cpuset.mems"] {
                        set(folder, file, &fs::read_to_string(folder.join("..").join(file))?)?;
                    }
                }
                Ok(())
            }
            Self::V2(folder) => {
                let parent = folder.parent().context("the cgroup has no parent")?;
                require_controllers(
                    fs::read_to_string(parent.join("cgroup.controllers"))?.split_whitespace().collect(),
                )?;
                set(parent, "cgroup.subtree_control", &REQUIRED.map(|name| format!("+{name}")).join(" "))
                    .context("cannot hand controllers down. In a container, move its processes out of its root cgroup")
            }
        }
    }

    /// Moves this process into the group.
    pub fn join(&self) -> Result<()> {
        self.folders().into_iter().try_for_each(|folder| set(folder, "cgroup.procs", "0"))
    }

    /// Mounts the root of a new cgroup namespace where programs expect it, and moves this process to a leaf group.
    /// The root then holds no process, so it can delegate controllers to the kubelet's groups.
    pub fn mount_as_root(&self) -> Result<()> {
        let mount_at = |point: &Path, kind: &str, options: &str| {
            fs::create_dir_all(point)?;
            mount(Some(kind), point, Some(kind), MsFlags::empty(), Some(options))
                .with_context(|| format!("cannot mount {kind} at {}", point.display()))
        };
        let top = Path::new(MOUNT_POINT);
        let Self::V1(hierarchies) = self else {
            mount_at(top, "cgroup2", "")?;
            let daemons = Self::V2(top.join("daemons"));
            daemons.make_folders()?;
            daemons.join()?;
            daemons.inherit()?;
            return set(top, "daemons/cpu.weight", "1000");
        };
        mount_at(top, "tmpfs", "mode=755")?;
        let mut mounted = Vec::new();
        for Hierarchy { controllers, .. } in hierarchies {
            let name = controllers.trim_start_matches("name=");
            let options = if name == controllers { controllers.clone() } else { format!("none,{controllers}") };
            mount_at(&top.join(name), "cgroup", &options)?;
            for alias in name.split(',').filter(|alias| *alias != name) {
                symlink(name, top.join(alias))?;
            }
            mounted.push(Hierarchy { controllers: controllers.clone(), folder: top.join(name) });
        }
        let daemons = Self::V1(mounted).child("daemons");
        daemons.create()?;
        daemons.join()?;
        // The pods' CPU weight follows the CPUs that the node advertises. Busy pods must not starve the kubelet.
        set(top, "cpu/daemons/cpu.shares", "16384")
    }

    /// Removes the group and its descendants. Fails while any of them holds a process.
    pub fn remove(&self) -> Result<()> {
        self.folders().into_iter().try_for_each(|folder| {
            remove_groups(folder).with_context(|| format!("cannot remove the cgroup {}", folder.display()))
        })
    }
}

fn require_controllers(present: Vec<&str>) -> Result<()> {
    let missing: Vec<_> = REQUIRED.into_iter().filter(|name| !present.contains(name)).collect();
    ensure!(missing.is_empty(), "Kubernetes needs cgroup controllers that this host lacks: {}", missing.join(", "));
    Ok(())
}

fn set(folder: &Path, file: &str, value: &str) -> Result<()> {
    let path = folder.join(file);
    fs::write(&path, value).with_context(|| format!("cannot write {}", path.display()))
}

fn remove_groups(folder: &Path) -> std::io::Result<()> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        entries => entries?,
    };
    for entry in entries.flatten().filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())) {
        remove_groups(&entry.path())?;
    }
    fs::remove_dir(folder)
}

/// A line of `/proc/self/mountinfo`.
struct Mount<'a> {
    root: &'a str,
    point: &'a str,
    kind: &'a str,
    options: &'a str,
}

impl<'a> Mount<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let (place, source) = line.split_once(" - ")?;
        let mut place = place.split(' ');
        let mut source = source.split(' ');
        Some(Self { root: place.nth(3)?, point: place.next()?, kind: source.next()?, options: source.nth(1)? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HYBRID: &str = "\
25 18 0:22 / /sys/fs/cgroup ro shared:9 - tmpfs tmpfs ro,mode=755
26 25 0:23 / /sys/fs/cgroup/unified rw shared:10 - cgroup2 cgroup2 rw,nsdelegate
27 25 0:24 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset
28 25 0:25 / /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct
29 25 0:26 /docker/1 /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory
30 25 0:27 / /sys/fs/cgroup/pids rw - cgroup cgroup rw,pids";

    #[test]
    fn under_v1_the_sandbox_stays_inside_the_callers_groups() {
        let membership = "5:rdma:/\n4:pids:/user.slice\n3:memory:/docker/1/job\n2:cpu,cpuacct:/\n1:cpuset:/\n0::/x";
        let group = Cgroup::parent(HYBRID, membership).unwrap().child("box");
        let expected = ["pids/user.slice/box", "memory/job/box", "cpu,cpuacct/box", "cpuset/box"];
        assert_eq!(group.folders(), expected.map(|folder| Path::new(MOUNT_POINT).join(folder)));
    }

    #[test]
    fn under_v2_the_sandbox_sits_below_the_root() {
        let mounts = "35 24 0:30 / /sys/fs/cgroup rw shared:9 - cgroup2 cgroup2 rw,nsdelegate";
        let group = Cgroup::parent(mounts, "0::/user.slice/session-1.scope").unwrap().child("box");
        assert_eq!(group, Cgroup::V2("/sys/fs/cgroup/box".into()));
    }

    #[test]
    fn a_missing_controller_is_named() {
        let error = Cgroup::parent(HYBRID, "4:pids:/\n2:cpu,cpuacct:/\n1:cpuset:/").unwrap_err();
        assert!(error.to_string().ends_with("lacks: memory"), "{error}");
    }
}
