//! The sandbox as a Kubernetes: what pods and kubectl can expect of it.

mod lifecycle;
mod refusals;

use std::fs;

use anyhow::{Context, Result, ensure};
use ashlar_e2e::{Live, eventually};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::ASHLAR;

/// A web server that shows what it wrote to its volume at its first start.
const WEB: &str = include_str!("web.yaml");

/// A pod that the `restricted` level admits.
fn pod(image: &str, pull_policy: &str, command: &[&str]) -> String {
    let security = json!({
        "runAsNonRoot": true, "runAsUser": 999, "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"]}, "seccompProfile": {"type": "RuntimeDefault"},
    });
    let container = json!({
        "name": "main", "image": image, "imagePullPolicy": pull_policy, "command": command, "securityContext": security,
    });
    let spec = json!({"terminationGracePeriodSeconds": 0, "containers": [container]});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "one", "namespace": "__NS__"}, "spec": spec})
        .to_string()
}

async fn page(address: String) -> Result<String> {
    let mut stream = TcpStream::connect(address).await?;
    let mut reply = String::new();
    stream.write_all(b"GET /born HTTP/1.0\r\n\r\n").await?;
    stream.read_to_string(&mut reply).await?;
    Ok(reply.split_once("\r\n\r\n").context("the reply has no body")?.1.to_owned())
}

#[test]
fn a_pod_is_reached_in_every_way_that_a_cloud_offers() {
    Live::concurrent().run(async |t| {
        t.up(WEB, "180").await?.success()?;
        let born = t.kubectl(&["exec", "web", "--", "cat", "/data/born"]).await?;
        assert_eq!(t.kubectl(&["logs", "web"]).await?, born);

        let service = t.wait_for("Service", "web", 30, |it| it["status"]["loadBalancer"]["ingress"].is_array()).await?;
        let balancer = service["status"]["loadBalancer"]["ingress"][0]["ip"].as_str().context("no address")?;
        let node_port = &service["spec"]["ports"][0]["nodePort"];
        let mut addresses = vec![format!("{}:8080", t.pod_ip("web").await?), "web:80".into(), format!("{balancer}:80")];
        for node in t.list("Node", "").await? {
            addresses.push(format!("{}:{node_port}", node["status"]["addresses"][0]["address"].as_str().unwrap()));
        }
        for address in addresses {
            assert_eq!(eventually(&address, 30, async || page(address.clone()).await).await?, born);
        }
        assert_eq!(t.exec("web", "web", &["wget", "-qO-", &format!("http://{}/born", t.host("web"))]).await?, born);

        let forward = format!("'{ASHLAR}' sandbox kubectl -n {} port-forward service/web :80", t.namespace);
        let forward = t.port_forward(&forward).await?;
        assert_eq!(t.on_host(page(forward.address.clone())).await?, born);

        let limit = "cd /sys/fs/cgroup; cat memory.max 2>/dev/null || cat memory/memory.limit_in_bytes";
        assert_eq!(t.exec("web", "web", &["sh", "-c", limit]).await?.trim(), (32 << 20).to_string());
        Ok(())
    });
}

#[test]
fn a_volume_belongs_to_root_outlives_its_pod_and_goes_with_its_claim() {
    Live::concurrent().run(async |t| {
        t.up(WEB, "180").await?.success()?;
        assert_eq!(t.exec("web", "web", &["stat", "-c", "%u %g", "/data"]).await?, "0 1000\n");
        let born = t.kubectl(&["logs", "web"]).await?;
        t.kubectl(&["delete", "pod", "web"]).await?;
        t.up(WEB, "180").await?.success()?;
        assert_eq!(t.kubectl(&["logs", "web"]).await?, born);

        let pod = t.get("Pod", "web").await?;
        let claim = t.get("PersistentVolumeClaim", "data").await?;
        let node = pod["spec"]["nodeName"].as_str().unwrap();
        let volume = claim["spec"]["volumeName"].as_str().unwrap();
        let folder = t.sandbox.home().join(format!("sandbox/{node}/lib/volumes/{volume}"));
        assert_eq!(fs::read_to_string(folder.join("born"))?, born);
        t.kubectl(&["delete", "pod/web", "pvc/data"]).await?;
        t.wait_gone("PersistentVolume", volume).await?;
        assert!(!folder.exists());
        Ok(())
    });
}

#[test]
fn a_killed_container_starts_again() {
    Live::concurrent().run(async |t| {
        t.up(WEB, "180").await?.success()?;
        t.kill_container("web", "web").await?;
        let pod =
            t.wait_for("Pod", "web", 90, |pod| pod["status"]["containerStatuses"][0]["restartCount"] == 1).await?;
        assert_eq!(pod["status"]["containerStatuses"][0]["lastState"]["terminated"]["exitCode"], 137);
        Ok(())
    });
}

/// Reads tables and sends nothing. Every node's default route leads to the network that the test is in.
#[test]
fn there_is_no_route_out() {
    Live::concurrent().run(async |_| {
        let routes = fs::read_to_string("/proc/thread-self/net/route")?;
        let routes: Vec<Vec<_>> = routes.lines().skip(1).map(|line| line.split('\t').collect()).collect();
        let is_inward = |route: &Vec<&str>| route[0] == "nodes" && route[1] != "00000000";
        assert!(!routes.is_empty() && routes.iter().all(is_inward), "{routes:?}");
        let links = fs::read_to_string("/proc/thread-self/net/dev")?;
        assert!(links.contains("node3:") && !links.contains("eth"), "{links}");
        Ok(())
    });
}

#[test]
fn the_nearest_version_stands_in_and_the_user_is_told() {
    Live::concurrent().run(async |t| {
        let output = t.up(&pod("redis:7.4.999", "IfNotPresent", &["redis-server"]), "300").await?;
        let told = output.stderr.split_once("redis:7.4.999, so version ").and_then(|(_, rest)| rest.split(' ').next());
        let told = told.with_context(|| format!("no notice in {output:#?}"))?.to_owned();
        output.success()?;
        let info =
            eventually("Redis", 30, async || t.exec("one", "main", &["redis-cli", "info", "server"]).await).await?;
        assert!(told.starts_with("7.4.") && info.contains(&format!("redis_version:{told}\r")), "{told}: {info}");
        Ok(())
    });
}

#[test]
fn an_image_that_cannot_be_built_says_how_to_load_it() {
    Live::concurrent().run(async |t| {
        let absent = pod("example.org/absent:1", "IfNotPresent", &["true"]);
        t.apply(&absent).await?;
        let has_failed = async || {
            ensure!(!t.sandbox.image_reports(["example.org/absent:1"]).is_empty(), "no node has asked for it");
            Ok(())
        };
        eventually("a failed pull", 60, has_failed).await?;
        t.up(&absent, "1").await?.assert_failure(&["Image example.org/absent:1", "ashlar sandbox load"]);
        Ok(())
    });
}

#[test]
fn a_loaded_image_is_on_the_nodes_without_a_pull() {
    Live::concurrent().run(async |t| {
        let image = format!("local/busybox:{}", t.namespace);
        let archive = tempfile::NamedTempFile::new()?;
        let path = archive.path().to_str().unwrap();
        t.ashlar(&["sandbox", "save", &image, path]).await?.success()?;
        assert_eq!(t.ashlar(&["sandbox", "load", path]).await?.success()?, format!("Loaded docker.io/{image}\n"));
        t.up(&pod(&image, "Never", &["sleep", "inf"]), "120").await?.success()?;
        t.ashlar(&["sandbox", "load", "Cargo.toml"]).await?.assert_failure(&["Cargo.toml", "not a tar archive"]);
        Ok(())
    });
}
