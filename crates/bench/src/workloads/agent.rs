//! The idle agent in a real pod of a sandbox, compared with KubeBlocks' agent running the same probe.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::fleet::{PROBED, cluster, component};
use crate::{
    Report,
    harness::{Harness, process::Pid},
};

/// A temporary sandbox, which is wiped when dropped.
struct Sandbox {
    ashlar: PathBuf,
    home: TempDir,
}

impl Sandbox {
    fn run(&self, arguments: &str) -> Result<String> {
        let mut command = Command::new(&self.ashlar);
        command.env("ASHLAR_HOME", self.home.path()).env_remove("KUBECONFIG").current_dir(self.home.path());
        let output = command.args(arguments.split(' ')).output()?;
        ensure!(output.status.success(), "`ashlar {arguments}` failed: {}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?)
    }

    /// Returns the host's PID of the oldest process with this name in a container.
    fn process(&self, pod: &str, container: &str, program: &str) -> Result<Pid> {
        let pod: Value = self.run(&format!("sandbox kubectl get pod {pod} -o json"))?.parse()?;
        let mut statuses = pod["status"]["containerStatuses"].as_array().into_iter().flatten();
        let id = statuses
            .find(|status| status["name"] == container)
            .and_then(|status| status["containerID"].as_str()?.rsplit('/').next());
        let id = id.context("the container does not run")?;
        let is_inside =
            |pid: &u32| fs::read_to_string(format!("/proc/{pid}/cgroup")).is_ok_and(|cgroups| cgroups.contains(id));
        let is_named =
            |pid: &u32| fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name.trim() == program);
        let pids = fs::read_dir("/proc")?.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        pids.filter(is_inside).find(is_named).map(Pid).context("the container has no process")
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        let _ = self.run("down --wipe");
    }
}

pub fn compare(harness: &Harness, minutes: usize, report: &mut Report) -> Result<()> {
    let sandbox = Sandbox { ashlar: harness.ashlar.join("ashlar"), home: tempfile::tempdir_in("/var/tmp")? };
    fs::write(
        sandbox.home.path().join("own.yaml"),
        format!("{PROBED}---\n{}", cluster("own", component("probed", 1))),
    )?;
    sandbox.run("up --nodes 1 -f own.yaml")?;
    let mut agents = vec![("Ashlar", sandbox.process("own-store-0", "ashlar-agent", "ashlar-agent")?)];
    if let Some(folder) = &harness.baselines.kubeblocks {
        agents.push(("kbagent", start_kbagent(&sandbox, &folder.join("kbagent"))?));
    }
    std::thread::sleep(Duration::from_secs(20));
    let before = agents.iter().map(|(_, pid)| pid.cpu_seconds()).collect::<Result<Vec<_>>>()?;
    let start = Instant::now();
    let mut costs = Vec::new();
    std::thread::sleep(Duration::from_mins(minutes as u64));
    let figures = ["% of a core, with children", "MiB resident", "MiB anonymous"];
    for ((name, pid), before) in agents.into_iter().zip(before) {
        let share = 100.0 * (pid.cpu_seconds()? - before) / start.elapsed().as_secs_f64();
        let cost = [share, pid.mebibytes()?, pid.anonymous_mebibytes()?];
        for (figure, value) in figures.iter().zip(cost) {
            report.add(name, figure, value);
        }
        costs.push(cost);
    }
    if let [ashlar, kbagent] = costs[..] {
        for (index, figure) in figures.iter().enumerate() {
            report.add("Ashlar over kbagent", figure, ashlar[index] / kbagent[index]);
        }
    }
    Ok(())
}

/// Starts kbagent in the image that our agent uses, with permission to write Events as it has under KubeBlocks.
/// As a container's first process kbagent would look for tini, so a shell runs it. The shell is not measured.
fn start_kbagent(sandbox: &Sandbox, program: &Path) -> Result<Pid> {
    let action = json!([{"name": "roleProbe", "exec": {"command": ["sh", "-c", "echo -n leader"]}}]);
    let probe = json!([{"instance": "peer", "action": "roleProbe", "periodSeconds": 1, "reportPeriodSeconds": 15}]);
    let field = |name: &str, path: &str| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}});
    let container = json!({
        "name": "kbagent",
        "image": "local/busybox:1",
        "command": ["sh", "-c", "until [ -x /tmp/kbagent ]; do sleep 1; done; /tmp/kbagent; exit"],
        "env": [
            {"name": "KB_AGENT_ACTION", "value": action.to_string()},
            {"name": "KB_AGENT_PROBE", "value": probe.to_string()},
            field("KB_AGENT_NAMESPACE", "metadata.namespace"),
            field("KB_AGENT_POD_NAME", "metadata.name"),
            field("KB_AGENT_POD_UID", "metadata.uid"),
            field("KB_AGENT_NODE_NAME", "spec.nodeName"),
        ],
    });
    let spec = json!({"terminationGracePeriodSeconds": 1, "containers": [container]});
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "peer"}, "spec": spec});
    fs::write(sandbox.home.path().join("peer.json"), pod.to_string())?;
    let kubectl = |arguments: &str| sandbox.run(&format!("sandbox kubectl {arguments}"));
    kubectl("create role events --verb=* --resource=events")?;
    kubectl("create rolebinding events --role=events --serviceaccount=default:default")?;
    kubectl("create -f peer.json")?;
    kubectl("wait --for=condition=Ready --timeout=120s pod/peer")?;
    let folder = PathBuf::from(format!("/proc/{}/root/tmp", sandbox.process("peer", "kbagent", "sh")?.0));
    fs::copy(program, folder.join("partial")).with_context(|| format!("cannot copy {program:?}"))?;
    fs::rename(folder.join("partial"), folder.join("kbagent"))?;
    std::thread::sleep(Duration::from_secs(20));
    let has_reported = kubectl("get events")?.contains("roleProbe");
    ensure!(has_reported, "kbagent reports no role: {}", kubectl("logs peer")?);
    sandbox.process("peer", "kbagent", "kbagent")
}
