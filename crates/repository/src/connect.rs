//! The client for each kind of store.

use std::{fs, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use object_store::{
    Certificate, ClientOptions, ObjectStore, RetryConfig,
    aws::{AmazonS3, AmazonS3Builder, Checksum},
    azure::MicrosoftAzureBuilder,
    gcp::GoogleCloudStorageBuilder,
    list::PaginatedListStore,
    local::LocalFileSystem,
    multipart::MultipartStore,
};
use url::Url;

use crate::location::{Bucket, GoogleKey, Location, S3, ServerSideEncryption, Service};

/// The time limit for a response, which includes sending a part. A whole download has none, since it may take hours.
const READ_TIMEOUT: Duration = Duration::from_secs(240);

type Client = (Arc<dyn ObjectStore>, Option<Arc<dyn MultipartStore>>);

/// Returns a client for the location's store, and the location's folder in that store.
pub fn connect(location: &Location) -> Result<(Client, &str)> {
    match location {
        // The folder is never created: if its volume were not mounted, backups would fill the container's own disk.
        Location::Folder(path) => {
            ensure!(path.is_dir(), "the repository's folder {} does not exist", path.display());
            let folder = LocalFileSystem::new_with_prefix(path)?.with_fsync(true).with_automatic_cleanup(true);
            Ok(((Arc::new(folder), None), ""))
        }
        Location::Bucket(bucket) => {
            let store = open(bucket)?;
            Ok(((store.clone(), Some(store)), &bucket.prefix))
        }
    }
}

/// A store that is reached over the network.
pub trait Remote: ObjectStore + MultipartStore + PaginatedListStore {}

impl<T: ObjectStore + MultipartStore + PaginatedListStore> Remote for T {}

fn retry(bucket: &Bucket) -> RetryConfig {
    RetryConfig { max_retries: bucket.retries, ..Default::default() }
}

fn without_slash(url: &Url) -> String {
    url.as_str().trim_end_matches('/').to_owned()
}

pub fn s3(bucket: &Bucket, settings: &S3) -> Result<AmazonS3> {
    let S3 { key, region, is_virtual_hosted, encryption, has_object_lock } = settings;
    let mut builder = key.as_ref().map_or_else(AmazonS3Builder::from_env, |key| {
        let builder = AmazonS3Builder::new().with_access_key_id(&key.id).with_secret_access_key(&key.secret);
        match &key.token {
            Some(token) => builder.with_token(token),
            None => builder,
        }
    });
    let (endpoint, is_virtual_hosted) = address(bucket.endpoint.as_ref(), &bucket.name, *is_virtual_hosted)?;
    if let Some(endpoint) = &endpoint {
        builder = builder.with_endpoint(without_slash(endpoint));
    }
    if let Some(region) = region {
        builder = builder.with_region(region);
    }
    let encryption_kind = "server_side_encryption".parse()?;
    builder = match encryption {
        None => builder,
        Some(ServerSideEncryption::Managed) => builder.with_config(encryption_kind, "AES256"),
        Some(ServerSideEncryption::Kms(None)) => builder.with_config(encryption_kind, "aws:kms"),
        Some(ServerSideEncryption::Kms(Some(key))) => builder.with_sse_kms_encryption(key),
    };
    // Several compatible stores refuse this checksum, so it is sent only where it is needed.
    if *has_object_lock {
        builder = builder.with_checksum_algorithm(Checksum::SHA256);
    }
    // Several have no bulk deletion either, Google's among them.
    builder = builder.with_virtual_hosted_style_request(is_virtual_hosted).with_disable_bulk_delete(true);
    Ok(builder
        .with_bucket_name(&bucket.name)
        .with_client_options(options(bucket)?)
        .with_retry(retry(bucket))
        .build()?)
}

pub fn open(bucket: &Bucket) -> Result<Arc<dyn Remote>> {
    let options = options(bucket)?;
    let retry = retry(bucket);
    Ok(match &bucket.service {
        Service::S3(settings) => Arc::new(s3(bucket, settings)?),
        Service::Google { key } => {
            let mut builder = match key {
                Some(GoogleKey::Json(json)) => GoogleCloudStorageBuilder::new().with_service_account_key(json),
                Some(GoogleKey::File(path)) => GoogleCloudStorageBuilder::new().with_service_account_path(path),
                None => GoogleCloudStorageBuilder::from_env(),
            };
            if let Some(endpoint) = &bucket.endpoint {
                builder = builder.with_base_url(&without_slash(endpoint));
            }
            Arc::new(builder.with_bucket_name(&bucket.name).with_client_options(options).with_retry(retry).build()?)
        }
        Service::Azure { account, key } => {
            let with_key = |key| MicrosoftAzureBuilder::new().with_access_key(key);
            let mut builder = key.as_ref().map_or_else(MicrosoftAzureBuilder::from_env, with_key).with_account(account);
            if let Some(endpoint) = &bucket.endpoint {
                builder = builder.with_endpoint(without_slash(endpoint));
            }
            Arc::new(builder.with_container_name(&bucket.name).with_client_options(options).with_retry(retry).build()?)
        }
    })
}

/// Returns the endpoint to use, and whether the bucket's name is part of its host name. That is impossible with an
/// IP address, and a bucket name with a dot would not match the certificate.
fn address(endpoint: Option<&Url>, bucket: &str, is_virtual_hosted: bool) -> Result<(Option<Url>, bool)> {
    let is_label = bucket.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-');
    let is_virtual_hosted = is_virtual_hosted && is_label && endpoint.is_none_or(|url| url.domain().is_some());
    let mut endpoint = endpoint.cloned();
    if let Some(url) = endpoint.as_mut().filter(|_| is_virtual_hosted) {
        url.set_host(Some(&format!("{bucket}.{}", url.host_str().unwrap_or_default())))?;
    }
    Ok((endpoint, is_virtual_hosted))
}

pub fn options(bucket: &Bucket) -> Result<ClientOptions> {
    #[allow(deprecated, reason = "ring lacks only post-quantum key exchange")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    // This code runs in add-ons' images, which may have no CA certificates, so the public roots are built in.
    let public = webpki_root_certs::TLS_SERVER_ROOT_CERTS.iter().map(|root| Certificate::from_der(root));
    let mut authorities = public.collect::<Result<Vec<_>, _>>()?;
    if let Some(path) = &bucket.authorities {
        let pem = fs::read(path).with_context(|| format!("cannot read ca_cert, {}", path.display()))?;
        let private = Certificate::from_pem_bundle(&pem).unwrap_or_default();
        ensure!(!private.is_empty(), "ca_cert, {}, is not a PEM file of certificates", path.display());
        authorities.extend(private);
    }
    Ok(authorities
        .into_iter()
        .fold(ClientOptions::new(), ClientOptions::with_root_certificate)
        .with_allow_http(bucket.endpoint.as_ref().is_some_and(|url| url.scheme() == "http"))
        .with_allow_invalid_certificates(!bucket.checks_certificate)
        .with_timeout_disabled()
        .with_read_timeout(READ_TIMEOUT))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_goes_into_the_host_name_only_where_it_fits() {
        let host = |endpoint: &str, bucket, is_virtual_hosted| {
            let (url, is_virtual_hosted) =
                address(Some(&endpoint.parse().unwrap()), bucket, is_virtual_hosted).unwrap();
            (url.unwrap().authority().to_owned(), is_virtual_hosted)
        };
        assert_eq!(host("https://oss.example:9", "b", true), ("b.oss.example:9".into(), true));
        assert_eq!(host("https://oss.example", "b", false), ("oss.example".into(), false));
        assert_eq!(host("https://oss.example", "a.b", true), ("oss.example".into(), false));
        assert_eq!(host("http://127.0.0.1", "b", true), ("127.0.0.1".into(), false));
    }
}
