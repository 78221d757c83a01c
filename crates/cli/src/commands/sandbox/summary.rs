//! Tells the user how to reach what `ashlar up` has started. It never reads a password, and prints a command that does.

use std::collections::BTreeSet;
use std::env;

use anyhow::Result;
use ashlar_client::api_error::explain;
use ashlar_client::apply::Applied;
use ashlar_client::text::count;
use k8s_openapi::api::core::v1::{Secret, Service};
use kube::api::{Api, ListParams, ObjectMeta, PartialObjectMeta, ResourceExt};

const ACCOUNT: &str = "apps.kubeblocks.io/system-account";
const COMPONENT: &str = "apps.kubeblocks.io/component-name";
const SHARDING: &str = "apps.kubeblocks.io/sharding-name";
const POD: &str = "apps.kubeblocks.io/pod-name";
/// The agent's ports, which the headless Service lists too.
const AGENT_PORT_PREFIX: &str = "ashlar-";

pub async fn describe(client: &kube::Client, applied: &[Applied]) -> Result<String> {
    let mut text = String::new();
    let mut seen = BTreeSet::new();
    for cluster in
        applied.iter().filter(|object| object.kind.group == "apps.kubeblocks.io" && object.kind.kind == "Cluster")
    {
        let name = &cluster.name;
        let namespace = cluster.namespace.as_deref().unwrap_or_default();
        if !seen.insert((namespace, name)) {
            continue;
        }
        let state = cluster.api.get(name).await.map_err(explain)?;
        let phase = state.data["status"]["phase"].as_str().unwrap_or_default();
        text += &format!("\nCluster {namespace}/{name} is {phase}.\n");
        if phase == "Stopped" {
            continue;
        }
        let services = Api::<Service>::namespaced(client.clone(), namespace).list(&ListParams::default()).await;
        let own = ListParams::default().labels(&format!("app.kubernetes.io/instance={name},{ACCOUNT}"));
        let accounts = Api::<PartialObjectMeta<Secret>>::namespaced(client.clone(), namespace).list(&own).await;
        let accounts: Vec<_> = accounts.map_err(explain)?.into_iter().map(|secret| secret.metadata).collect();
        let kubectl = format!("{} sandbox kubectl -n {namespace}", program());
        text += &describe_access(name, &services.map_err(explain)?.items, &accounts, &kubectl);
    }
    Ok(text)
}

pub fn describe_sandbox(nodes: u8) -> String {
    let nodes = count(nodes.into(), "node");
    let program = program();
    format!(
        "\nThe sandbox is running with {nodes}.\n  \
         Look around:   {program} sandbox kubectl get clusters,pods -A\n  \
         Other tools:   export KUBECONFIG=\"$({program} sandbox kubeconfig)\"\n  \
         Stop it:       {program} down\n"
    )
}

/// The Services and accounts of one Cluster. Of each sharding, only one shard is shown.
fn describe_access(cluster: &str, services: &[Service], accounts: &[ObjectMeta], kubectl: &str) -> String {
    let services: Vec<_> = services
        .iter()
        .filter(|service| {
            selects(service, "app.kubernetes.io/instance") == Some(cluster) && selects(service, POD).is_none()
        })
        .collect();
    let mut shardings = BTreeSet::new();
    let is_later_shard = |service: &&&Service| {
        is_headless(service)
            && selects(service, SHARDING).is_some_and(|sharding| !shardings.insert(sharding.to_owned()))
    };
    let hidden: BTreeSet<_> =
        services.iter().filter(is_later_shard).filter_map(|service| selects(service, COMPONENT)).collect();
    let has_better =
        |component| services.iter().any(|service| !is_headless(service) && selects(service, COMPONENT) == component);

    let mut text = String::new();
    for service in &services {
        let component = selects(service, COMPONENT);
        let is_redundant = is_headless(service) && has_better(component);
        if !is_redundant && !component.is_some_and(|name| hidden.contains(name)) {
            text += &describe_service(service, kubectl);
        }
    }
    for secret in accounts {
        let label = |key: &str| secret.labels.as_ref()?.get(key).map(String::as_str);
        if let (Some(account), Some(name)) = (label(ACCOUNT), &secret.name)
            && !label(COMPONENT).is_some_and(|component| hidden.contains(component))
        {
            let component = label(COMPONENT).map(|component| format!(" of {component}")).unwrap_or_default();
            text += &format!("  Account {account}{component}; this prints its password:\n");
            text += &format!("    {kubectl} get secret {name} -o jsonpath='{{.data.password}}' | base64 -d\n");
        }
    }
    text
}

fn describe_service(service: &Service, kubectl: &str) -> String {
    let ports = service.spec.iter().flat_map(|spec| spec.ports.iter().flatten());
    let ports: Vec<_> =
        ports.filter(|port| !port.name.as_ref().is_some_and(|name| name.starts_with(AGENT_PORT_PREFIX))).collect();
    let Some(first) = ports.first() else { return String::new() };
    let named = ports.iter().map(|port| match &port.name {
        Some(name) => format!("{} ({name})", port.port),
        None => port.port.to_string(),
    });
    let name = service.name_any();
    let namespace = service.namespace().unwrap_or_default();
    let named = named.collect::<Vec<_>>();
    format!(
        "  Service {name}.{namespace}.svc, port {}; this brings it to 127.0.0.1:{port}:\n    \
         {kubectl} port-forward service/{name} {port}\n",
        named.join(", "),
        port = first.port,
    )
}

fn selects<'a>(service: &'a Service, label: &str) -> Option<&'a str> {
    service.spec.as_ref()?.selector.as_ref()?.get(label).map(String::as_str)
}

fn is_headless(service: &Service) -> bool {
    service.spec.as_ref().is_some_and(|spec| spec.cluster_ip.as_deref() == Some("None"))
}

/// This program's path as the user typed it, quoted for a shell.
fn program() -> String {
    shell_word(&env::args_os().next().unwrap_or_else(|| "ashlar".into()).to_string_lossy())
}

fn shell_word(text: &str) -> String {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-+".contains(c));
    if is_plain { text.to_owned() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn service(name: &str, component: &str, cluster_ip: &str, sharding: Option<&str>) -> Service {
        let mut selector = json!({"app.kubernetes.io/instance": "c", COMPONENT: component});
        if let Some(sharding) = sharding {
            selector[SHARDING] = sharding.into();
        }
        let ports = json!([{"name": "ashlar-agent", "port": 3501}, {"name": "data", "port": 7000}]);
        let spec = json!({"selector": selector, "clusterIP": cluster_ip, "ports": ports});
        from_value(json!({"metadata": {"name": name, "namespace": "n"}, "spec": spec})).unwrap()
    }

    #[test]
    fn one_way_in_is_shown_for_each_component_and_sharding() {
        let services = [
            service("c-db", "db", "10.0.0.1", None),
            service("c-db-headless", "db", "None", None),
            service("c-s-aaa-headless", "s-aaa", "None", Some("s")),
            service("c-s-bbb-headless", "s-bbb", "None", Some("s")),
        ];
        let accounts = ["s-aaa", "s-bbb"].map(|shard| {
            from_value(json!({"name": format!("{shard}-key"), "labels": {ACCOUNT: "root", COMPONENT: shard}})).unwrap()
        });
        let text = describe_access("c", &services, &accounts, "k");
        let commands: Vec<_> = text.lines().filter_map(|line| line.strip_prefix("    k ")).collect();
        let password = "get secret s-aaa-key -o jsonpath='{.data.password}' | base64 -d";
        assert_eq!(
            commands,
            ["port-forward service/c-db 7000", "port-forward service/c-s-aaa-headless 7000", password]
        );
        assert_eq!(describe_access("other", &services, &[], "k"), "");
    }

    #[test]
    fn a_path_with_spaces_or_quotes_stays_one_word() {
        assert_eq!(shell_word("target/debug/ashlar"), "target/debug/ashlar");
        assert_eq!(shell_word("/my tools/it's"), r"'/my tools/it'\''s'");
    }
}
