//! The certificate authority's Secret, which the first operator makes and all later ones read.

use anyhow::Context;
use ashlar_planner::{Authority, authority};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client};

use crate::{entropy, link::Dialer};

/// Reads the authority from its Secret, which is created if it does not exist.
pub async fn load(client: &Client, namespace: &str) -> anyhow::Result<(Authority, Dialer)> {
    let secrets = Api::<Secret>::namespaced(client.clone(), namespace);
    let key = authority::key(namespace);
    let secret = match secrets.get_opt(&key.name).await.with_context(|| format!("cannot read {key}"))? {
        Some(secret) => secret,
        None => {
            let secret = authority::to_secret(&Authority::generate(entropy(), Timestamp::now())?, namespace);
            secrets.create(&Default::default(), &secret).await.with_context(|| format!("cannot create {key}"))?
        }
    };
    let damaged = || format!("{key} holds no usable certificate authority; delete it to have a new one made");
    let authority = authority::from_secret(&secret).with_context(damaged)?;
    let dialer = Dialer::new(&authority).with_context(damaged)?;
    Ok((authority, dialer))
}

/// An authority that is stored nowhere, for an operator that has no agents.
pub fn ephemeral() -> anyhow::Result<(Authority, Dialer)> {
    let authority = Authority::generate(entropy(), Timestamp::now())?;
    Ok((authority.clone(), Dialer::new(&authority)?))
}
