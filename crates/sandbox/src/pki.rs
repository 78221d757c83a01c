//! The sandbox's certificate authority, and kubeconfigs signed by it.

use std::net::Ipv4Addr;
use std::path::Path;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use kube::config::{KubeConfigOptions, Kubeconfig};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::home::{read_json, write_json};

pub const CONTEXT: &str = "ashlar-sandbox";
pub const ADMINISTRATORS: &str = "system:masters";

/// The keys that outlive a boot, in PEM. Pods' tokens and copies of the kubeconfig depend on them.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Authority {
    pub certificate: String,
    key: String,
    pub token_key: String,
    pub token_public_key: String,
}

/// A certificate and its private key, in PEM.
pub struct Credential {
    pub certificate: String,
    pub key: String,
}

impl Authority {
    pub fn load_or_create(path: &Path) -> Result<Self> {
        if let Some(authority) = read_json(path)? {
            return Ok(authority);
        }
        let key = KeyPair::generate()?;
        let token_key = KeyPair::generate()?;
        let mut params = subject(CONTEXT, "ashlar");
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
        let authority = Self {
            certificate: params.self_signed(&key)?.pem(),
            key: key.serialize_pem(),
            token_key: token_key.serialize_pem(),
            token_public_key: token_key.public_key_pem(),
        };
        write_json(path, &authority)?;
        Ok(authority)
    }

    pub fn server(&self, name: &str, hosts: &[String]) -> Result<Credential> {
        let mut params = subject(name, "ashlar");
        params.subject_alt_names = CertificateParams::new(hosts)?.subject_alt_names;
        self.sign(params, ExtendedKeyUsagePurpose::ServerAuth)
    }

    pub fn client(&self, user: &str, group: &str) -> Result<Credential> {
        self.sign(subject(user, group), ExtendedKeyUsagePurpose::ClientAuth)
    }

    fn sign(&self, mut params: CertificateParams, purpose: ExtendedKeyUsagePurpose) -> Result<Credential> {
        params.extended_key_usages = vec![purpose];
        params.use_authority_key_identifier_extension = true;
        let issuer = Issuer::from_ca_cert_pem(&self.certificate, KeyPair::from_pem(&self.key)?)?;
        let key = KeyPair::generate()?;
        Ok(Credential { certificate: params.signed_by(&key, &issuer)?.pem(), key: key.serialize_pem() })
    }

    /// Returns a self-contained kubeconfig with a new client certificate.
    pub fn kubeconfig(&self, (address, port): (Ipv4Addr, u16), user: &str, group: &str) -> Result<String> {
        let credential = self.client(user, group)?;
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": CONTEXT,
            "contexts": [{"name": CONTEXT, "context": {"cluster": CONTEXT, "user": CONTEXT}}],
            "clusters": [{"name": CONTEXT, "cluster": {
                "server": format!("https://{address}:{port}"),
                "certificate-authority-data": BASE64_STANDARD.encode(&self.certificate),
            }}],
            "users": [{"name": CONTEXT, "user": {
                "client-certificate-data": BASE64_STANDARD.encode(credential.certificate),
                "client-key-data": BASE64_STANDARD.encode(credential.key),
            }}],
        });
        Ok(format!("{config:#}\n"))
    }
}

fn subject(name: &str, organization: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::OrganizationName, organization);
    params.distinguished_name.push(DnType::CommonName, name);
    params
}

/// A client for exactly this kubeconfig, whatever the environment says.
pub async fn client(kubeconfig: &Path) -> Result<kube::Client> {
    install_tls_provider();
    let file = Kubeconfig::read_from(kubeconfig).with_context(|| format!("cannot read {}", kubeconfig.display()))?;
    let mut config = kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?;
    config.proxy_url = None;
    Ok(config.try_into()?)
}

/// Makes ring the process's TLS provider, unless it has one already.
pub fn install_tls_provider() {
    // Fails only when the program has already chosen one.
    #[allow(deprecated, reason = "ring is the provider that kube is built with")]
    let _ = rustls::crypto::ring::default_provider().install_default();
}
