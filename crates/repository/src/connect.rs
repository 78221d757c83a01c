//! The client for each kind of store.

use std::{fs, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use object_store::{
    Certificate, ClientOptions, ObjectStore, RetryConfig, aws::AmazonS3Builder, azure::MicrosoftAzureBuilder,
    gcp::GoogleCloudStorageBuilder, list::PaginatedListStore, local::LocalFileSystem, multipart::MultipartStore,
};
use url::Url;

use crate::location::{Bucket, GoogleKey, Location, Service};

/// It includes sending a part. A whole request has no limit, since one download may take hours.
const SILENCE: Duration = Duration::from_secs(240);

type Client = (Arc<dyn ObjectStore>, Option<Arc<dyn MultipartStore>>);

/// The store, and the folder in it that the location names.
pub fn connect(location: &Location) -> Result<(Client, &str)> {
    match location {
        // It is not created: a volume that was not mounted would fill the container's own disk.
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

pub fn open(bucket: &Bucket) -> Result<Arc<dyn Remote>> {
    let options = options(bucket)?;
    let retry = RetryConfig { max_retries: bucket.retries, ..Default::default() };
    let bare = |url: &Url| url.as_str().trim_end_matches('/').to_owned();
    Ok(match &bucket.service {
        Service::S3 { key, region, is_hosted } => {
            let mut builder = key.as_ref().map_or_else(AmazonS3Builder::from_env, |key| {
                let builder = AmazonS3Builder::new().with_access_key_id(&key.id).with_secret_access_key(&key.secret);
                key.token.iter().fold(builder, AmazonS3Builder::with_token)
            });
            let (endpoint, is_hosted) = address(bucket.endpoint.as_ref(), &bucket.name, *is_hosted)?;
            builder = endpoint.iter().map(bare).fold(builder, AmazonS3Builder::with_endpoint);
            builder = region.iter().fold(builder, AmazonS3Builder::with_region);
            // Several compatible stores have no bulk deletion, Google's among them.
            builder = builder.with_virtual_hosted_style_request(is_hosted).with_disable_bulk_delete(true);
            Arc::new(builder.with_bucket_name(&bucket.name).with_client_options(options).with_retry(retry).build()?)
        }
        Service::Google { key } => {
            let builder = match key {
                Some(GoogleKey::Json(json)) => GoogleCloudStorageBuilder::new().with_service_account_key(json),
                Some(GoogleKey::File(path)) => GoogleCloudStorageBuilder::new().with_service_account_path(path),
                None => GoogleCloudStorageBuilder::from_env(),
            };
            let builder = bucket.endpoint.iter().fold(builder, |builder, url| builder.with_base_url(&bare(url)));
            Arc::new(builder.with_bucket_name(&bucket.name).with_client_options(options).with_retry(retry).build()?)
        }
        Service::Azure { account, key } => {
            let with_key = |key| MicrosoftAzureBuilder::new().with_access_key(key);
            let builder = key.as_ref().map_or_else(MicrosoftAzureBuilder::from_env, with_key).with_account(account);
            let builder = bucket.endpoint.iter().map(bare).fold(builder, MicrosoftAzureBuilder::with_endpoint);
            Arc::new(builder.with_container_name(&bucket.name).with_client_options(options).with_retry(retry).build()?)
        }
    })
}

/// The endpoint to use, and whether the bucket is in its host name. An IP address has no room for it, and a name
/// with a dot would not match the certificate.
fn address(endpoint: Option<&Url>, bucket: &str, is_hosted: bool) -> Result<(Option<Url>, bool)> {
    let is_label = bucket.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-');
    let is_hosted = is_hosted && is_label && endpoint.is_none_or(|url| url.domain().is_some());
    let mut endpoint = endpoint.cloned();
    if let Some(url) = endpoint.as_mut().filter(|_| is_hosted) {
        url.set_host(Some(&format!("{bucket}.{}", url.host_str().unwrap_or_default())))?;
    }
    Ok((endpoint, is_hosted))
}

fn options(bucket: &Bucket) -> Result<ClientOptions> {
    #[allow(deprecated, reason = "ring lacks only post-quantum key exchange")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    // This runs in other people's images, which may have no authorities of their own.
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
        .with_read_timeout(SILENCE))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_goes_into_the_host_name_only_where_it_fits() {
        let host = |endpoint: &str, bucket, is_hosted| {
            let (url, is_hosted) = address(Some(&endpoint.parse().unwrap()), bucket, is_hosted).unwrap();
            (url.unwrap().authority().to_owned(), is_hosted)
        };
        assert_eq!(host("https://oss.example:9", "b", true), ("b.oss.example:9".into(), true));
        assert_eq!(host("https://oss.example", "b", false), ("oss.example".into(), false));
        assert_eq!(host("https://oss.example", "a.b", true), ("oss.example".into(), false));
        assert_eq!(host("http://127.0.0.1", "b", true), ("127.0.0.1".into(), false));
    }
}
