//! What Vault's answer to the read of a secret means.

use std::collections::BTreeMap;

use ashlar_api::keys::annotation;
use ashlar_planner::{
    external::{Failure, Observation},
    vault::{Vault, VaultSecret},
};
use reqwest::StatusCode;
use serde::Deserialize;
use serde_with::DefaultOnError;

use super::client::{Answer, Client};

#[derive(Deserialize)]
struct Response {
    data: Version,
}

#[derive(Deserialize)]
struct Version {
    /// None if the version was deleted.
    data: Option<Keys>,
    metadata: Metadata,
}

#[serde_with::apply(_ => #[serde(with = "serde_with::As::<DefaultOnError>")])]
#[derive(Default, Deserialize)]
#[serde(default)]
struct Keys {
    username: Option<String>,
    password: Option<String>,
}

#[derive(Deserialize)]
struct Metadata {
    custom_metadata: Option<BTreeMap<String, String>>,
}

/// Vault's answer for a path that never held a secret.
#[derive(Deserialize)]
struct NotFound {
    #[serde(rename = "errors")]
    _errors: [(); 0],
}

/// `default_namespaces` may use a secret whose custom metadata lists none.
pub fn observation(client: &Client, answer: &Answer, default_namespaces: &[String]) -> Observation<Vault> {
    let status = answer.status;
    match answer.parse() {
        Some(Response { data: Version { data: None, .. } }) => Ok(None),
        Some(Response { data: Version { data: Some(Keys { username, password }), metadata } }) => {
            let listed = metadata.custom_metadata.unwrap_or_default().remove(annotation::ALLOWED_NAMESPACES);
            let listed = listed.map(|list| list.split(',').map(|name| name.trim().into()).collect());
            let allowed_namespaces = listed.unwrap_or_else(|| default_namespaces.to_vec());
            Ok(Some(VaultSecret { username, password, allowed_namespaces }))
        }
        None if status.is_success() => Err(Failure::Refused("it is not in a KV version 2 engine".into())),
        // A proxy that has lost its backend gives a 404 too, which says nothing about the secret.
        None if status == StatusCode::NOT_FOUND && answer.parse::<NotFound>().is_some() => Ok(None),
        None if status.is_client_error() && status != StatusCode::TOO_MANY_REQUESTS && !answer.remarks().is_empty() => {
            Err(Failure::Refused(format!("Vault refuses: {}", answer.summary())))
        }
        None => Err(client.outage(format!("it answers {}", answer.summary()))),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::{super::tests::options, *};

    fn observe(status: u16, body: Value) -> Observation<Vault> {
        let client = Client::new(&options(&["--vault-address=http://vault.test"])).unwrap();
        let answer = Answer { status: status.try_into().unwrap(), body: body.to_string().into() };
        observation(&client, &answer, &["trusted".into()])
    }

    fn version(data: Value, custom_metadata: Value) -> Value {
        json!({"data": {"data": data, "metadata": {"custom_metadata": custom_metadata, "version": 1}}, "warnings": null})
    }

    #[test]
    fn the_metadata_of_a_secret_replaces_the_default_namespaces() {
        for (metadata, allowed) in [
            (Value::Null, &["trusted"][..]),
            (json!({"owner": "a"}), &["trusted"]),
            (json!({"ashlar.dev/allowed-namespaces": "a, b"}), &["a", "b"]),
        ] {
            let secret = observe(200, version(json!({"username": "u", "password": 1234}), metadata)).unwrap().unwrap();
            assert_eq!(secret.allowed_namespaces, allowed);
            assert_eq!((secret.username.as_deref(), secret.password), (Some("u"), None));
        }
    }

    #[test]
    fn only_vault_can_say_that_a_secret_is_absent() {
        assert!(observe(404, json!({"errors": []})) == Ok(None));
        assert!(observe(404, version(Value::Null, Value::Null)) == Ok(None));
        let outage = Failure::Unreachable("Vault at http://vault.test: it answers 404 Not Found".into());
        assert_eq!(observe(404, json!({"message": "no route"})).err(), Some(outage));
    }

    #[test]
    fn a_refusal_quotes_only_errors_and_warnings() {
        for (status, body, message) in [
            (200, json!({"data": {"username": "u", "password": "s3cret"}}), "it is not in a KV version 2 engine"),
            (404, json!({"data": null, "warnings": ["Invalid path"]}), "Vault refuses: Invalid path (404)"),
            (404, json!({"errors": ["no handler for route"]}), "Vault refuses: no handler for route (404)"),
            (
                403,
                json!({"errors": ["2 errors occurred:\n\t* permission denied\n\t* invalid token\n\n"]}),
                "Vault refuses: permission denied; invalid token (403)",
            ),
        ] {
            assert_eq!(observe(status, body).err(), Some(Failure::Refused(message.into())));
        }
    }
}
