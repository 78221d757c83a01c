//! A repository's location, read from a StorageProvider's `datasafed.conf`. The keys are rclone's.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Context, Result, bail, ensure};
use ashlar_config::Format;
use url::Url;

/// Providers that are addressed by the bucket's own host name, whatever `force_path_style` says.
const VIRTUAL_HOSTED_PROVIDERS: [&str; 5] = ["AWS", "Alibaba", "GCS", "HuaweiOBS", "TencentCOS"];
/// Keys that tune features which Ashlar lacks. Ignoring them changes nothing that is stored, so they get no warning.
const IGNORED_KEYS: [&str; 5] =
    ["chunk_size", "no_check_bucket", "no_check_container", "upload_concurrency", "use_already_exists"];
const DEFAULT_RETRIES: usize = 15;

/// The `storage` section. It holds secrets, so no message quotes a value.
#[derive(Clone)]
pub struct Settings(BTreeMap<String, String>);

/// Where a repository's files are stored.
pub enum Location {
    Folder(PathBuf),
    Bucket(Box<Bucket>),
}

pub struct Bucket {
    pub service: Service,
    pub name: String,
    pub prefix: String,
    pub endpoint: Option<Url>,
    /// A PEM file of additional CA certificates.
    pub authorities: Option<PathBuf>,
    pub checks_certificate: bool,
    pub retries: usize,
}

/// The kind of object store, with its credentials. Without a key, the pod's own identity is used.
pub enum Service {
    S3(S3),
    Google { key: Option<GoogleKey> },
    Azure { account: String, key: Option<String> },
}

pub struct S3 {
    pub key: Option<AccessKey>,
    pub region: Option<String>,
    pub is_virtual_hosted: bool,
    pub encryption: Option<ServerSideEncryption>,
    /// The bucket locks every new object, and so takes none without a checksum.
    pub has_object_lock: bool,
}

pub enum ServerSideEncryption {
    /// With a key that the store manages.
    Managed,
    /// With this KMS key, or else with the account's default one.
    Kms(Option<String>),
}

pub struct AccessKey {
    pub id: String,
    pub secret: String,
    pub token: Option<String>,
}

pub enum GoogleKey {
    Json(String),
    File(String),
}

impl Settings {
    pub fn parse(text: &str) -> Result<Self> {
        let values = Format::Ini { section: "storage".into() }.read(text)?;
        ensure!(!values.is_empty(), "it has no settings under [storage]");
        let unquote = |value: &str| {
            let inside = ['"', '\''].into_iter().find_map(|mark| value.strip_prefix(mark)?.strip_suffix(mark));
            inside.unwrap_or(value).to_owned()
        };
        Ok(Self(values.into_iter().map(|(key, value)| (key, unquote(&value))).collect()))
    }

    pub fn of_folder(path: &str) -> Self {
        Self([("type".into(), "local".into()), ("root".into(), path.into())].into())
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    /// Returns the location, and the keys that have no effect.
    pub fn location(mut self) -> Result<(Location, Vec<String>)> {
        let kind = self.require("type")?;
        let root = self.require("root");
        let location = match kind.to_ascii_lowercase().as_str() {
            "local" => Location::Folder(root?.into()),
            "s3" => self.s3().and_then(|service| self.bucket(service, &root?))?,
            "gcs" | "google cloud storage" => self.google().and_then(|service| self.bucket(service, &root?))?,
            "azureblob" => self.azure().and_then(|service| self.bucket(service, &root?))?,
            _ => bail!("the type {kind:?} is not supported; the types are s3, gcs, azureblob and local"),
        };
        // A line without `=` has no value and may be the rest of a secret, so it is not reported.
        self.0.retain(|key, value| !value.is_empty() && !IGNORED_KEYS.contains(&key.as_str()));
        Ok((location, self.0.into_keys().collect()))
    }

    /// Removes a value. An empty value counts as unset, since a template leaves it empty when its parameter is absent.
    fn take(&mut self, key: &str) -> Option<String> {
        self.0.remove(key).filter(|value| !value.is_empty())
    }

    fn require(&mut self, key: &str) -> Result<String> {
        self.take(key).with_context(|| format!("{key} is not set"))
    }

    fn flag(&mut self, key: &str) -> Result<Option<bool>> {
        Ok(match self.take(key).map(|value| value.to_ascii_lowercase()).as_deref() {
            None => None,
            Some("true" | "t" | "1" | "yes") => Some(true),
            Some("false" | "f" | "0" | "no") => Some(false),
            Some(_) => bail!("{key} must be true or false"),
        })
    }

    /// Requires `env_auth` where there is no key, so that a forgotten key never sends us to a metadata server.
    fn require_key_or_env_auth<T>(&mut self, key: Option<T>, name: &str) -> Result<Option<T>> {
        let has_env_auth = self.flag("env_auth")? == Some(true);
        ensure!(key.is_some() || has_env_auth, "{name} is not set. To use the pod's identity, set env_auth = true");
        Ok(key)
    }

    fn s3(&mut self) -> Result<Service> {
        let key = match (self.take("access_key_id"), self.take("secret_access_key")) {
            (Some(id), Some(secret)) => Some(AccessKey { id, secret, token: self.take("session_token") }),
            (None, None) => None,
            _ => bail!("access_key_id and secret_access_key must be set together"),
        };
        let provider = self.take("provider").unwrap_or_default();
        let is_virtual_hosted = self.flag("force_path_style")? == Some(false)
            || VIRTUAL_HOSTED_PROVIDERS.iter().any(|known| known.eq_ignore_ascii_case(&provider));
        // Without an endpoint, another provider's keys and data would go to Amazon.
        let is_amazon = provider.is_empty() || provider.eq_ignore_ascii_case("AWS");
        ensure!(is_amazon || self.get("endpoint").is_some_and(|url| !url.is_empty()), "endpoint is not set");
        let encryption = self.server_side_encryption()?;
        Ok(Service::S3(S3 {
            key: self.require_key_or_env_auth(key, "access_key_id")?,
            region: self.take("region"),
            is_virtual_hosted,
            encryption,
            has_object_lock: self.flag("object_lock")? == Some(true),
        }))
    }

    fn server_side_encryption(&mut self) -> Result<Option<ServerSideEncryption>> {
        let kind = self.take("server_side_encryption").map(|kind| kind.to_ascii_lowercase());
        Ok(match (kind.as_deref(), self.take("sse_kms_key_id")) {
            (None, None) => None,
            (Some("aes256"), None) => Some(ServerSideEncryption::Managed),
            (None | Some("aws:kms"), key) => Some(ServerSideEncryption::Kms(key)),
            _ => bail!("server_side_encryption must be aws:kms, or AES256 without a sse_kms_key_id"),
        })
    }

    fn google(&mut self) -> Result<Service> {
        let json = self.take("service_account_credentials").map(GoogleKey::Json);
        let key = json.or_else(|| self.take("service_account_file").map(GoogleKey::File));
        Ok(Service::Google { key: self.require_key_or_env_auth(key, "service_account_credentials")? })
    }

    fn azure(&mut self) -> Result<Service> {
        let key = self.take("key");
        Ok(Service::Azure { account: self.require("account")?, key: self.require_key_or_env_auth(key, "key")? })
    }

    fn bucket(&mut self, service: Service, root: &str) -> Result<Location> {
        let root = root.trim_start_matches('/');
        let (name, prefix) = root.split_once('/').unwrap_or((root, ""));
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
        ensure!(!name.is_empty() && name.chars().all(is_plain), "root must be a bucket's name, or NAME/FOLDER");
        let retries = self.take("low_level_retries").map_or(Ok(DEFAULT_RETRIES), |count| count.parse());
        Ok(Location::Bucket(Box::new(Bucket {
            service,
            name: name.into(),
            prefix: prefix.into(),
            endpoint: self.take("endpoint").as_deref().map(endpoint).transpose()?,
            authorities: self.take("ca_cert").map(PathBuf::from),
            checks_certificate: self.flag("no_check_certificate")? != Some(true),
            retries: retries.context("low_level_retries must be a whole number")?,
        })))
    }
}

fn endpoint(text: &str) -> Result<Url> {
    let url = Url::parse(&if text.contains("://") { text.into() } else { format!("https://{text}") });
    let url = url.context("endpoint is not a URL")?;
    ensure!(["http", "https"].contains(&url.scheme()), "endpoint must begin with https:// or http://");
    // Errors quote the URL, so it must hold no secret.
    let is_bare = url.username().is_empty() && url.password().is_none() && url.query().is_none();
    ensure!(is_bare, "endpoint cannot hold a login or a query");
    Ok(url)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINIO: &str = "[storage]\ntype = s3\nprovider = Minio\nenv_auth = false\naccess_key_id = id\n\
                         secret_access_key = s3cr#t/+=\nregion =\nendpoint = minio:9000\nroot = backups/site\n\
                         no_check_certificate =\nchunk_size = 50Mi\n";

    fn read(text: &str) -> Result<(Location, Vec<String>)> {
        Settings::parse(text)?.location()
    }

    #[test]
    fn a_file_means_the_same_however_it_is_saved() {
        let quoted = MINIO.replace("s3cr#t/+=", "\"s3cr#t/+=\"");
        let typed = MINIO.replace(" = ", "=").replace("s3\n", "S3  # the kind\n").replace("false", "False");
        let saved = format!("\u{feff}{}", MINIO.replace('\n', " \r\n"));
        for text in [MINIO, &quoted, &typed, &saved, &format!("[other]\nroot = x\n{MINIO}")] {
            let Ok((Location::Bucket(bucket), unused)) = read(text) else { panic!("{text}") };
            let Service::S3(S3 { key: Some(key), region: None, is_virtual_hosted: false, .. }) = bucket.service else {
                panic!()
            };
            assert_eq!([&*key.secret, &bucket.name, &bucket.prefix], ["s3cr#t/+=", "backups", "site"]);
            assert_eq!(bucket.endpoint.unwrap().as_str(), "https://minio:9000/");
            assert!(bucket.checks_certificate && unused.is_empty());
        }
    }

    #[test]
    fn an_error_names_the_setting_and_quotes_no_secret() {
        for (old, new, expected) in [
            ("[storage]", "[store]", "no settings under [storage]"),
            ("type = s3", "type = ftp", "\"ftp\" is not supported"),
            ("access_key_id = id", "access_key_id =", "must be set together"),
            ("access_key_id = id\nsecret_access_key = s3cr#t/+=", "", "set env_auth = true"),
            ("env_auth = false", "env_auth = s3cr#t", "env_auth must be true or false"),
            ("region =", "server_side_encryption = s3cr", "server_side_encryption must be"),
            ("minio:9000", "", "endpoint is not set"),
            ("minio:9000", "http://id:s3cr@minio", "cannot hold a login"),
            ("backups/site", "s3://backups", "root must be a bucket's name"),
            ("backups/site", "", "root is not set"),
        ] {
            let message = format!("{:#}", read(&MINIO.replace(old, new)).err().unwrap());
            assert!(message.contains(expected) && !message.contains("s3cr"), "{message}");
        }
    }

    #[test]
    fn a_key_that_has_no_effect_is_returned() {
        assert_eq!(read(&format!("{MINIO}storage_class = GLACIER\nacl =\n")).ok().unwrap().1, ["storage_class"]);
    }
}
