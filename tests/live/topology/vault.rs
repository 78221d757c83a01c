//! Logins that are in a real Vault, which the operator enters with its service account token.

use std::{
    panic::{AssertUnwindSafe, resume_unwind},
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use ashlar_e2e::{Live, SYSTEM_NAMESPACE, Test, eventually, is_pod_ready};
use futures::FutureExt;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    broker::{Broker, put_secret},
    foreign,
};

const OPERATOR: [&str; 3] = ["--namespace", SYSTEM_NAMESPACE, "deployment/ashlar-operator"];
const CA_SECRET: &str = "vault-ca";
const ROLE: &str = "auth/kubernetes/role/messaging-topology-operator";
/// Every password in Vault begins with this.
const MARK: &str = "hush-";

#[derive(Default, Deserialize)]
struct Keys {
    root_token: String,
    unseal_keys_hex: [String; 1],
}

struct Vault<'a> {
    t: &'a Test,
    keys: Keys,
}

impl<'a> Vault<'a> {
    /// Returns the CA's certificate.
    async fn create(t: &Test) -> Result<String> {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.distinguished_name.push(DnType::CommonName, "The CA of Vault");
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
        let key = KeyPair::generate()?;
        let certificate = CertificateParams::new([t.host("vault"), "127.0.0.1".into()])?.signed_by(&key, &authority)?;
        let files = json!({"ca.crt": authority.pem(), "tls.crt": certificate.pem(), "tls.key": key.serialize_pem()});
        put_secret(t, "vault-tls", files).await?;
        t.apply(include_str!("vault.yaml")).await?;
        Ok(authority.pem())
    }

    /// Leaves Vault sealed.
    async fn initialize(t: &'a Test) -> Result<Self> {
        t.wait_for("Pod", "vault", 420, is_pod_ready).await?;
        let vault = Self { t, keys: Keys::default() };
        let keys = vault.run("operator init -key-shares=1 -key-threshold=1 -format=json").await?;
        Ok(Self { t, keys: serde_json::from_str(&keys)? })
    }

    async fn run(&self, command: &str) -> Result<String> {
        let command = format!("VAULT_TOKEN={} vault {command}", self.keys.root_token);
        self.t.exec("vault", "vault", &["sh", "-c", &command]).await
    }

    async fn unseal(&self) -> Result<()> {
        self.run(&format!("operator unseal {}", self.keys.unseal_keys_hex[0])).await.map(drop)
    }

    async fn put(&self, name: &str, password: &str) -> Result<()> {
        self.run(&format!("kv put -mount=secret {name} username=keeper password={MARK}{password}")).await.map(drop)
    }

    async fn allow_namespace(&self, name: &str) -> Result<()> {
        let metadata = format!("ashlar.dev/allowed-namespaces={}", self.t.namespace);
        self.run(&format!("kv metadata patch -mount=secret -custom-metadata={metadata} {name}")).await.map(drop)
    }

    async fn let_operator_read(&self) -> Result<()> {
        let policy = r#"path "secret/data/*" { capabilities = ["read"] }"#;
        self.run(&format!("write sys/policy/ashlar policy='{policy}'")).await.map(drop)
    }

    /// The accessors of the tokens that have not expired, without the root token's.
    async fn operator_tokens(&self) -> Result<Vec<String>> {
        let root = self.run("read -field=accessor auth/token/lookup-self").await?;
        let all: Vec<String> = serde_json::from_str(&self.run("list -format=json auth/token/accessors").await?)?;
        Ok(all.into_iter().filter(|accessor| accessor != root.trim()).collect())
    }
}

/// The operator's pod as the chart renders it with these values for Vault.
async fn pod_for(t: &Test, image: &Value, vault: Value) -> Result<Value> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, json!({"image": image, "vault": vault}).to_string())?;
    let rendered = t.ashlar(&["install", "--dry-run", "-f", &file.path().to_string_lossy()]).await?.success()?;
    let deployment = rendered.split("\n---").find(|object| object.contains("\nkind: Deployment\n"));
    let mut deployment: Value = serde_saphyr::from_str(deployment.context("the chart has no Deployment")?)?;
    let mut pod = deployment["spec"]["template"]["spec"].take();
    pod["containers"][0]["args"].as_array_mut().context("the operator has no flags")?.push("--broker-period=1".into());
    Ok(pod)
}

async fn restart_operator(t: &Test, pod: &Value) -> Result<()> {
    t.scale_operator(0).await?;
    let patch = json!([{"op": "replace", "path": "/spec/template/spec", "value": pod}]).to_string();
    t.kubectl(&[&["patch", "--field-manager=ashlar-up", "--type=json", "-p", &patch], &OPERATOR[..]].concat()).await?;
    t.scale_operator(1).await
}

async fn set_password(b: &Broker<'_>, password: &str) -> Result<()> {
    b.put("users/keeper", json!({"password": format!("{MARK}{password}"), "tags": "administrator"})).await?;
    b.put("permissions/%2F/keeper", json!({"configure": ".*", "write": ".*", "read": ".*"})).await
}

/// The operator has started before anything was set up.
async fn each_missing_step_is_named(b: &Broker<'_>, vault: &Vault<'_>) -> Result<()> {
    let labels = json!({"rabbitmq.com/pauseReconciliation": "true"});
    let backend = json!({"vault": {"role": "rabbitmq", "defaultUserPath": "secret/data/mq"}});
    let cluster = json!({"metadata": {"labels": labels}, "spec": {"secretBackend": backend}, "status": null});
    foreign::describe(b.t, "foreign", cluster).await?;
    set_password(b, "first").await?;
    b.create("Queue", "q", json!({"name": "q"})).await?;
    b.waiting("Queue", "q", "VaultUnreachable", "Vault is sealed").await?;

    vault.unseal().await?;
    vault.run("secrets enable -path=secret kv-v2").await?;
    vault.run("auth enable kubernetes").await?;
    vault.run("write auth/kubernetes/config kubernetes_host=https://$KUBERNETES_SERVICE_HOST").await?;
    b.waiting("Queue", "q", "VaultUnreachable", "invalid role name").await?;

    let account =
        format!("bound_service_account_names=ashlar-operator bound_service_account_namespaces={SYSTEM_NAMESPACE}");
    vault.run(&format!("write {ROLE} {account} audience=vault policies=ashlar ttl=1h")).await?;
    b.waiting("Queue", "q", "VaultRefused", "permission denied").await?;
    vault.let_operator_read().await?;
    b.waiting("Queue", "q", "MissingObject", "secret/data/mq").await?;
    vault.put("mq", "first").await?;
    b.waiting("Queue", "q", "NotAllowed", "ashlar.dev/allowed-namespaces").await?;
    vault.allow_namespace("mq").await?;
    b.ready("Queue", "q").await?;
    b.held("queues/%2F/q").await.map(drop)
}

async fn changed_passwords_are_picked_up(b: &Broker<'_>, vault: &Vault<'_>) -> Result<()> {
    set_password(b, "second").await?;
    b.waiting("Queue", "q", "BrokerUnreachable", "refuses the login").await?;
    vault.put("mq", "second").await?;
    b.ready("Queue", "q").await?;

    let at = |path: &str| json!({"endpoints": "a:5672", "secretBackend": {"vault": {"secretPath": path}}});
    vault.put("upstream", "third").await?;
    vault.allow_namespace("upstream").await?;
    b.create("SchemaReplication", "copy", at("secret/upstream")).await?;
    b.waiting("SchemaReplication", "copy", "InvalidSpec", "MOUNT/data/NAME").await?;
    b.t.patch("SchemaReplication", "copy", json!({"spec": at("secret/data/upstream?version=1")})).await?;
    b.waiting("SchemaReplication", "copy", "MissingObject", "?version=1").await?;
    b.edit("SchemaReplication", "copy", at("secret/data/upstream")).await?;
    vault.put("upstream", "fourth").await?;
    let wanted = json!({"username": "keeper", "password": format!("{MARK}fourth"), "endpoints": ["a:5672"]});
    b.wait_held("global-parameters/schema_definition_sync_upstream", |held| held["value"] == wanted).await
}

async fn the_token_is_kept_and_replaced(b: &Broker<'_>, vault: &Vault<'_>) -> Result<()> {
    let kept = vault.operator_tokens().await?;
    ensure!(kept.len() == 1, "after many reads, the operator has {} tokens", kept.len());
    let before = b.ready("Queue", "q").await?;
    vault.run(&format!("write {ROLE} ttl=6s max_ttl=6s")).await?;
    vault.run(&format!("token revoke -accessor {}", kept[0])).await?;
    let mut seen = std::collections::BTreeSet::new();
    eventually("three short tokens", 90, async || {
        seen.extend(vault.operator_tokens().await?);
        ensure!(seen.len() >= 3, "there were {}", seen.len());
        Ok(())
    })
    .await?;
    vault.run(&format!("write {ROLE} ttl=1h max_ttl=1h")).await?;
    ensure!(b.t.get("Queue", "q").await? == before, "the Queue has noticed");
    Ok(())
}

async fn an_outage_holds_up_only_what_needs_vault(b: &Broker<'_>, vault: &Vault<'_>) -> Result<()> {
    let t = b.t;
    put_secret(t, "way", json!({"uri": b.url, "username": b.login[0], "password": b.login[1]})).await?;
    t.signal_container("vault", "vault", "SIGSTOP").await?;
    let frozen = async {
        b.waiting("Queue", "q", "VaultUnreachable", "no answer in time").await?;
        let started = Instant::now();
        let reference = json!({"connectionSecret": {"name": "way"}});
        b.declare("Queue", "lively", json!({"name": "lively", "rabbitmqClusterReference": reference})).await?;
        println!("beside a frozen Vault, a Queue was Ready after {:.1?}", started.elapsed());
        anyhow::Ok(())
    };
    let frozen = frozen.await;
    t.signal_container("vault", "vault", "SIGCONT").await.and(frozen)?;
    b.ready("Queue", "q").await?;

    vault.run("operator seal").await?;
    b.waiting("Queue", "q", "VaultUnreachable", "Vault is sealed").await?;
    t.delete("Queue", "q").await?;
    b.held("queues/%2F/q").await?;
    vault.unseal().await?;
    t.wait_gone("Queue", "q").await?;
    ensure!(b.get("queues/%2F/q").await?.is_none(), "the queue was left behind");
    Ok(())
}

async fn no_credential_is_shown(t: &Test) -> Result<()> {
    let objects = t.kubectl(&["get", "queues,schemareplications,events", "--output=json"]).await?;
    let log = t.operator_log().await?;
    ensure!(log.contains("invalid role name") && objects.contains("Vault secret"), "the waits were not recorded");
    // A password, a token of Vault, and a service account token.
    for start in [MARK, "hvs.", "eyJhbGci"] {
        ensure!(!log.contains(start) && !objects.contains(start), "{start} is shown");
    }
    Ok(())
}

mod exclusive {
    use super::*;

    #[test]
    fn logins_come_from_vault_through_its_faults() {
        Live::exclusive().run(async |t| {
            let mut deployment = t.list_in(SYSTEM_NAMESPACE, "Deployment", "").await?.remove(0);
            let original = deployment["spec"]["template"]["spec"].take();
            let with_vault = async {
                let authority = format!("--from-literal=ca.crt={}", Vault::create(t).await?);
                t.kubectl(&["--namespace", SYSTEM_NAMESPACE, "create", "secret", "generic", CA_SECRET, &authority])
                    .await?;
                let address = format!("https://{}:8200", t.host("vault"));
                let values = json!({"address": address, "audience": "vault", "caSecretName": CA_SECRET});
                let pod = pod_for(t, &original["containers"][0]["image"], values).await?;
                let (b, vault) = &tokio::try_join!(foreign::start(t), Vault::initialize(t))?;
                restart_operator(t, &pod).await?;
                each_missing_step_is_named(b, vault).await?;
                changed_passwords_are_picked_up(b, vault).await?;
                the_token_is_kept_and_replaced(b, vault).await?;
                an_outage_holds_up_only_what_needs_vault(b, vault).await?;
                no_credential_is_shown(t).await
            };
            let outcome = AssertUnwindSafe(with_vault).catch_unwind().await;
            let made = [&format!("secret/{CA_SECRET}"), &format!("clusterrolebinding/{}", t.namespace)];
            t.kubectl(&["--namespace", SYSTEM_NAMESPACE, "delete", "--ignore-not-found", made[0], made[1]]).await?;
            restart_operator(t, &original).await?;
            outcome.unwrap_or_else(|panic| resume_unwind(panic))
        });
    }
}
