//! Moves the passwords of backups. KubeBlocks encrypts them into an annotation with a key of its own, and Ashlar keeps
//! them in a Secret.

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

const ENCRYPTED_ACCOUNTS: &str = "kubeblocks.io/encrypted-system-accounts";

/// Encrypted passwords by component, and then by account.
type EncryptedAccounts = BTreeMap<String, BTreeMap<String, String>>;

/// The cipher is AES-256-GCM, and the nonce comes first. The key is derived with HKDF, and is also the associated data.
fn decrypt(text: &str, secret: &[u8]) -> Option<Vec<u8>> {
    let mut key = [0; 32];
    let material = hkdf::Salt::new(hkdf::HKDF_SHA256, b"encryption").extract(secret);
    material.expand(&[], &aead::AES_256_GCM).ok()?.fill(&mut key).ok()?;
    let mut bytes = BASE64_STANDARD.decode(text).ok()?;
    let (nonce, encrypted) = bytes.split_at_mut_checked(aead::NONCE_LEN)?;
    let nonce = aead::Nonce::try_assume_unique_for_key(nonce).ok()?;
    let cipher = aead::LessSafeKey::new(aead::UnboundKey::new(&aead::AES_256_GCM, &key).ok()?);
    Some(cipher.open_in_place(nonce, aead::Aad::from(key), encrypted).ok()?.to_vec())
}

fn secret(backup: &Backup, encrypted: &str, key: &[u8]) -> Option<Secret> {
    let encrypted = serde_json::from_str::<EncryptedAccounts>(encrypted).ok()?;
    let mut data = BTreeMap::new();
    for target in backup.status.iter().flat_map(|status| status.all_targets()).map(|entry| &entry.target.name) {
        let names = [target, backup.label(label::COMPONENT), backup.label(label::SHARDING)];
        for (account, text) in names.into_iter().find_map(|component| encrypted.get(component))? {
            data.insert(format!("{target}.{account}"), ByteString(decrypt(text, key)?));
        }
    }
    let labels = [(label::MANAGED_BY.into(), label::MANAGER.into())].into();
    Some(Secret {
        metadata: backup.child(&names::backup_accounts(backup.name()), labels),
        data: Some(data),
        ..Default::default()
    })
}

/// A Secret for each Backup that has encrypted passwords and no Secret yet. It is `None` if they cannot be decrypted.
pub fn secrets<'a>(inventory: &'a Inventory, kubeblocks: &KubeBlocks) -> Vec<(&'a Key, Option<Secret>)> {
    let lacks_secret = |key: &Key| {
        !inventory.objects.contains_key(&Key::new(Kind::Secret, &key.namespace, &names::backup_accounts(&key.name)))
    };
    let decrypted = inventory.of(Kind::Backup).filter(|(key, _)| lacks_secret(key)).filter_map(|(key, object)| {
        let backup: Backup = object.clone().try_parse().ok()?;
        let encrypted = backup.annotation(ENCRYPTED_ACCOUNTS)?;
        Some((key, kubeblocks.key.as_ref().and_then(|key| secret(&backup, encrypted, key))))
    });
    decrypted.collect()
}

/// Creates the [`secrets`] that could be decrypted.
pub async fn store(client: &Client, inventory: &Inventory, kubeblocks: &KubeBlocks) -> Result<()> {
    for (backup, secret) in secrets(inventory, kubeblocks) {
        let Some(secret) = secret else { continue };
        let created = Api::namespaced(client.clone(), &backup.namespace).create(&Default::default(), &secret).await;
        created.map_err(explain).with_context(|| format!("cannot store the passwords of {backup}"))?;
    }
    Ok(())
}
