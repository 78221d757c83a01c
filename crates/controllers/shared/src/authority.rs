//! The Secrets that hold the agents' certificate authority and the certificates that it signs.

use ashlar_api::keys::label;
use ashlar_kinds::{Key, Kind, labels};
use ashlar_runtime::{Authority, Certificate, Context};
use k8s_openapi::{ByteString, api::core::v1::Secret, apimachinery::pkg::apis::meta::v1::ObjectMeta};

use crate::accounts::text;

const SECRET: &str = "ashlar-agent-ca";

/// Where the operator of this namespace keeps its authority.
pub fn key(namespace: &str) -> Key {
    Key::new(Kind::Secret, namespace, SECRET)
}

/// None if the Secret lacks the certificate or the key.
pub fn from_secret(secret: &Secret) -> Option<Authority> {
    Some(Certificate { certificate: text(secret, "tls.crt")?.into(), key: text(secret, "tls.key")?.into() }.into())
}

pub fn to_secret(authority: &Authority, namespace: &str) -> Secret {
    let metadata = ObjectMeta {
        name: Some(SECRET.into()),
        namespace: Some(namespace.into()),
        labels: Some(labels([(label::MANAGED_BY, label::MANAGER)])),
        ..Default::default()
    };
    certificate_secret(authority, metadata, authority.key_pair())
}

/// The files that one end of a mutual TLS connection needs.
pub fn certificate_secret(authority: &Authority, metadata: ObjectMeta, holder: &Certificate) -> Secret {
    let files = [("ca.crt", authority.certificate()), ("tls.crt", &holder.certificate), ("tls.key", &holder.key)];
    let data = files.map(|(name, text)| (name.to_owned(), ByteString(text.into())));
    Secret { metadata, data: Some(data.into()), ..Default::default() }
}

/// Puts the authority's Secret back if it is deleted, so that the next operator finds the same one.
pub(crate) fn restore_secret(ctx: &mut Context) {
    let settings = ctx.settings();
    if !ctx.exists(&key(&settings.namespace)) {
        ctx.create(&to_secret(&settings.authority, &settings.namespace), None);
    }
}
