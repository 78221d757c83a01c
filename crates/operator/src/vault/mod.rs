//! HashiCorp Vault. It reads the secrets that plans ask for, all with one token.

mod client;
mod login;
mod options;
mod secret;

use std::time::Duration;

use ashlar_planner::{
    external::{Failure, Observation},
    vault::{Vault, VaultPath},
};
use reqwest::StatusCode;

pub use self::options::Options;
use self::{client::Client, login::Login};

/// A token keeps the policies that its role had at the login. So a refused token of this age is replaced.
const POLICY_REFRESH: Duration = Duration::from_secs(30);

pub struct VaultReader {
    client: Result<Client, Failure>,
    login: Login,
    options: Options,
}

impl VaultReader {
    pub fn new(options: Options) -> Self {
        Self { client: Client::new(&options), login: Login::default(), options }
    }

    pub async fn read(&self, path: &VaultPath) -> Observation<Vault> {
        let client = self.client.as_ref().map_err(Failure::clone)?;
        let token = self.login.token(client, &self.options).await?;
        let mut answer = client.get(path, &token.text).await?;
        if answer.status == StatusCode::FORBIDDEN
            && (token.age() >= POLICY_REFRESH || answer.remarks().contains("invalid token"))
        {
            self.login.discard(client, &token).await;
            let token = self.login.token(client, &self.options).await?;
            answer = client.get(path, &token.text).await?;
        }
        secret::observation(client, &answer, &self.options.allowed_namespaces)
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    pub fn options(flags: &[&str]) -> Options {
        crate::Options::parse_from([&["ashlar-operator"], flags].concat()).vault
    }

    #[test]
    fn an_empty_value_is_the_default() {
        let options = options(&["--vault-role=", "--vault-auth-path=", "--vault-namespace=", "--vault-ca-file="]);
        assert_eq!([options.role(), options.auth_path()], ["messaging-topology-operator", "auth/kubernetes"]);
        assert_eq!([options.namespace(), options.ca_file()], [None; 2]);
    }

    #[tokio::test]
    async fn a_mistake_in_the_flags_is_named_by_each_read() {
        let address = "--vault-address=https://127.0.0.1:1";
        let jwt = tempfile::NamedTempFile::new().unwrap();
        let jwt = &format!("--vault-jwt-file={}", jwt.path().display());
        for (flags, words) in [
            (&["--vault-address="][..], "no vault.address"),
            (&["--vault-address=vault:8200"], "not a URL"),
            (&[address, "--vault-auth-path=auth/.."], "the auth path has . or .."),
            (&[address, "--vault-jwt-file=/absent"], "token /absent cannot be read"),
            (&[address, jwt, "--vault-ca-file=/absent"], "CA file /absent cannot be read"),
        ] {
            let failure = VaultReader::new(options(flags)).read(&"a".parse().unwrap()).await.err();
            assert!(matches!(&failure, Some(Failure::Unreachable(cause)) if cause.contains(words)), "{failure:?}");
        }
    }
}
