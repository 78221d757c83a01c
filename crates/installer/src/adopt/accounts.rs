//! KubeBlocks seals a backup's passwords into an annotation, with a key of its own. Ashlar keeps them in a Secret.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use ashlar_api::{backup::Backup, keys::label, names};
use ashlar_client::api_error::explain;
use ashlar_planner::{AnyObject, Key, Kind};
use base64::prelude::{BASE64_STANDARD, Engine};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{Api, Client};
use ring::{aead, hkdf};

use super::{inventory::Inventory, kubeblocks::KubeBlocks};

const SEALED: &str = "kubeblocks.io/encrypted-system-accounts";

/// By member, then by account.
type Sealed = BTreeMap<String, BTreeMap<String, String>>;

/// AES-256-GCM, with the nonce first. The key is derived with HKDF, and is the associated data too.
fn unseal(text: &str, secret: &[u8]) -> Option<Vec<u8>> {
    let mut key = [0; 32];
    let material = hkdf::Salt::new(hkdf::HKDF_SHA256, b"encryption").extract(secret);
    material.expand(&[], &aead::AES_256_GCM).ok()?.fill(&mut key).ok()?;
    let mut bytes = BASE64_STANDARD.decode(text).ok()?;
    let (nonce, sealed) = bytes.split_at_mut_checked(aead::NONCE_LEN)?;
    let nonce = aead::Nonce::try_assume_unique_for_key(nonce).ok()?;
    let opener = aead::LessSafeKey::new(aead::UnboundKey::new(&aead::AES_256_GCM, &key).ok()?);
    Some(opener.open_in_place(nonce, aead::Aad::from(key), sealed).ok()?.to_vec())
}

fn secret(backup: &Backup, sealed: &str, key: &[u8]) -> Option<Secret> {
    let sealed = serde_json::from_str::<Sealed>(sealed).ok()?;
    let mut data = BTreeMap::new();
    for target in backup.status.iter().flat_map(|status| status.all_targets()).map(|it| &it.target.name) {
        let members = [target, backup.label(label::COMPONENT), backup.label(label::SHARDING)];
        for (account, text) in members.into_iter().find_map(|member| sealed.get(member))? {
            data.insert(format!("{target}.{account}"), ByteString(unseal(text, key)?));
        }
    }
    let labels = [(label::MANAGED_BY.into(), label::MANAGER.into())].into();
    Some(Secret {
        metadata: backup.child(&names::backup_accounts(backup.name()), labels),
        data: Some(data),
        ..Default::default()
    })
}

/// For each Backup that has sealed passwords and no Secret yet. None where they cannot be opened.
pub fn secrets<'a>(inventory: &'a Inventory, kubeblocks: &KubeBlocks) -> Vec<(&'a Key, Option<Secret>)> {
    let lacks_secret = |key: &Key| {
        !inventory.objects.contains_key(&Key::new(Kind::Secret, &key.namespace, &names::backup_accounts(&key.name)))
    };
    let opened = inventory.of(Kind::Backup).filter(|(key, _)| lacks_secret(key)).filter_map(|(key, object)| {
        let backup: Backup = object.clone().try_parse().ok()?;
        let sealed = backup.annotation(SEALED)?;
        Some((key, kubeblocks.key.as_ref().and_then(|key| secret(&backup, sealed, key))))
    });
    opened.collect()
}

pub async fn store(client: &Client, inventory: &Inventory, kubeblocks: &KubeBlocks) -> Result<()> {
    for (backup, secret) in secrets(inventory, kubeblocks) {
        let Some(secret) = secret else { continue };
        let created = Api::namespaced(client.clone(), &backup.namespace).create(&Default::default(), &secret).await;
        created.map_err(explain).with_context(|| format!("cannot store the passwords of {backup}"))?;
    }
    Ok(())
}
