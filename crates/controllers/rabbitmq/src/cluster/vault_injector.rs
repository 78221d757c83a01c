//! The annotations with which Vault's agent injector gives the pods their default user and their certificate.

use ashlar_api::{
    Wait,
    topology::{RabbitmqVaultTls, server},
};
use ashlar_kinds::Labels;
use serde_json::Value;

use super::Broker;
use crate::spec::{vault_tls, vault_user_path};

const PREFIX: &str = "vault.hashicorp.com/";

pub fn annotations(broker: &Broker) -> Result<Labels, Wait> {
    let Some(vault) = broker.spec.vault() else { return Ok(Labels::new()) };
    let mut all = Vec::from([
        ("agent-inject".to_owned(), "true".to_owned()),
        ("agent-init-first".into(), "true".into()),
        ("role".into(), vault.role.clone()),
    ]);
    if vault.role.is_empty() && !vault.annotations.contains_key(&format!("{PREFIX}role")) {
        return Err(broker.invalid("secretBackend.vault.role", "it names no Vault role", "Set the role."));
    }
    if let Some(path) = vault_user_path(broker.spec) {
        let lines = "default_user = {{ .Data.data.username }}\ndefault_pass = {{ .Data.data.password }}\n";
        all.extend(file(server::SETTINGS_FOLDER, server::VAULT_LOGIN_FILE, &[path], lines));
        all.push((format!("agent-inject-perms-{}", server::VAULT_LOGIN_FILE), "0640".into()));
    }
    if let Some(tls) = vault_tls(broker.spec) {
        all.extend(certificate_files(broker, tls));
    }
    let own = all.into_iter().map(|(key, value)| (format!("{PREFIX}{key}"), value));
    Ok(own.chain(vault.annotations.clone()).collect())
}

/// Vault's agent asks once for equal requests, so the three files belong together.
fn certificate_files(broker: &Broker, tls: &RabbitmqVaultTls) -> Vec<(String, String)> {
    let namespace = broker.namespace();
    let [pods, service] = [server::COMPONENT, server::NODES_SERVICE].map(|suffix| broker.name_of(suffix));
    let count = broker.spec.node_count().min(ashlar_shared::ordinals::MAX_REPLICAS);
    let hosts = (0..count).map(|ordinal| format!("{pods}-{ordinal}.{service}.{namespace}"));
    let names = Vec::from_iter(hosts.chain(Some(tls.alt_names.clone()).filter(|names| !names.is_empty())));
    let common = match tls.common_name.as_str() {
        "" => format!("common_name={}.{namespace}.svc", broker.name()),
        given => format!("common_name={given}"),
    };
    let [names, addresses] = [format!("alt_names={}", names.join(",")), format!("ip_sans={}", tls.ip_sans)];
    let request: [&str; 4] = [&tls.pki_issuer_path, &common, &names, &addresses];
    let chain = "{{ .Data.certificate }}\n{{ range .Data.ca_chain }}{{ . }}\n{{ end }}";
    let authority = match tls.pki_root_path.as_str() {
        "" => file(server::TLS_FOLDER, "ca.crt", &request, "{{ .Data.issuing_ca }}\n"),
        root => file(server::TLS_FOLDER, "ca.crt", &[root], "{{ .Data.certificate }}\n"),
    };
    let key = file(server::TLS_FOLDER, "tls.key", &request, "{{ .Data.private_key }}\n");
    [file(server::TLS_FOLDER, "tls.crt", &request, chain), key, authority].concat()
}

/// The annotations of one file. `request` is a path in Vault, and then its parameters.
fn file(folder: &str, name: &str, request: &[&str], body: &str) -> [(String, String); 3] {
    let arguments = Vec::from_iter(request.iter().map(|text| Value::from(*text).to_string())).join(" ");
    [
        (format!("secret-volume-path-{name}"), folder.into()),
        (format!("agent-inject-secret-{name}"), request.first().copied().unwrap_or_default().into()),
        (format!("agent-inject-template-{name}"), format!("{{{{ with secret {arguments} }}}}{body}{{{{ end }}}}")),
    ]
}
