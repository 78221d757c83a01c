//! The metrics, the rules and the dashboard, under a real Prometheus. It needs `prometheus` and `promtool` on the PATH.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use ashlar_e2e::{SYSTEM_NAMESPACE, Test, eventually, is_pod_ready, name, repository};
use serde_json::{Value, json};

#[test]
fn each_alert_fires_for_its_fault_alone() -> Result<()> {
    let output =
        Command::new("promtool").args(["test", "rules"]).arg(repository("tests/live/commands/alerts.yaml")).output();
    ashlar_e2e::Output::from(output.context("install Prometheus")?).success().map(drop)
}

/// The ports and labels that the chart's PodMonitors choose.
async fn jobs(t: &Test) -> Result<Value> {
    let targets = |pods: Vec<Value>, names: &[&str]| {
        let target = |pod: &Value| {
            let mut ports = pod["spec"]["containers"][0]["ports"].as_array()?.iter();
            let port = ports.find(|port| names.iter().any(|name| port["name"] == *name))?;
            let address = format!("{}:{}", pod["status"]["podIP"].as_str()?, port["containerPort"]);
            let cluster = pod["metadata"]["labels"]["app.kubernetes.io/instance"].as_str().unwrap_or_default();
            Some(
                json!({"targets": [address], "labels": {"pod": name(pod), "namespace": pod["metadata"]["namespace"], "cluster": cluster}}),
            )
        };
        Vec::from_iter(pods.iter().filter(|pod| is_pod_ready(pod)).filter_map(target))
    };
    let operator = t.list_in(SYSTEM_NAMESPACE, "Pod", "app.kubernetes.io/name=ashlar-operator").await?;
    let engines = t.list("Pod", "app.kubernetes.io/managed-by=kubeblocks").await?;
    Ok(json!([
        {"job_name": "operator", "honor_labels": true, "static_configs": targets(operator, &["health"])},
        {"job_name": "engines", "static_configs": targets(engines, &["http-metrics", "prometheus"])},
    ]))
}

/// Every target answers, `metrics` are there, and so is data for each panel that is about Ashlar or one of `engines`.
pub async fn check(t: &Test, engines: &[&str], metrics: &[&str]) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let global = json!({"scrape_interval": "4s", "evaluation_interval": "4s"});
    let rules = [repository("contrib/monitoring/alerts.yaml")];
    let config = json!({"global": global, "rule_files": rules, "scrape_configs": jobs(t).await?});
    std::fs::write(folder.path().join("prometheus.yml"), config.to_string())?;
    // It starts from this thread, and so in the sandbox's network.
    let address = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?;
    let mut server = tokio::process::Command::new("prometheus");
    server.args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        &format!("--web.listen-address={address}"),
    ]);
    let _server =
        server.current_dir(&folder).stderr(Stdio::null()).kill_on_drop(true).spawn().context("install Prometheus")?;
    let client = reqwest::Client::builder().no_proxy().build()?;
    let ask = async |path: &str| {
        anyhow::Ok(client.get(format!("http://{address}/api/v1/{path}")).send().await?.json::<Value>().await?)
    };

    let dashboard: Value = std::fs::read_to_string(repository("contrib/monitoring/dashboard.json"))?.parse()?;
    let panels =
        dashboard["panels"].as_array().into_iter().flatten().filter_map(|it| it["targets"][0]["expr"].as_str());
    let is_conditional =
        |query: &str| ["wait_start", "backup_last", "certificate"].iter().any(|part| query.contains(part));
    let is_lagless = |query: &str| query.contains("lag_seconds") && engines == ["redis_"];
    let has_data = |query: &str| {
        engines.iter().chain(&["ashlar_"]).any(|it| query.contains(it)) && !is_conditional(query) && !is_lagless(query)
    };
    let panels =
        panels.map(|query| (query.replace("$namespace", &t.namespace).replace("$cluster", ".*"), has_data(query)));
    let own = metrics.iter().map(|metric| (format!("{metric}{{namespace=\"{}\"}} > 0", t.namespace), true));
    let all_up =
        ["min(up) == 1", r#"min({__name__=~"(pg|mysql|redis)_up"}) == 1"#].map(|query| (query.to_owned(), true));
    for (query, has_data) in own.chain(panels).chain(all_up) {
        let encoded = percent_encoding::utf8_percent_encode(&query, percent_encoding::NON_ALPHANUMERIC);
        let answered = eventually(&query, 90, async || {
            let answer = ask(&format!("query?query={encoded}")).await?;
            ensure!(
                answer["status"] == "success" && (!has_data || answer["data"]["result"][0].is_object()),
                "{answer}"
            );
            Ok(())
        });
        if let Err(error) = answered.await {
            return Err(error.context(ask("targets").await?));
        }
    }
    let rules = ask("rules").await?.to_string();
    ensure!(rules.contains("AshlarClusterIsStuck") && !rules.contains(r#""health":"err""#), "{rules}");
    Ok(())
}
