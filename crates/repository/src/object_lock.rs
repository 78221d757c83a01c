//! Checks that an S3 bucket really locks what is written to it.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use object_store::{
    client::{HttpConnector, HttpRequestBody, ReqwestConnector},
    signer::Signer,
};

use crate::{Location, Repository, connect, location::Service};

const MODE_HEADER: &str = "x-amz-object-lock-mode";

impl Repository {
    /// Fails if the location asks for Object Lock, and the file at `path` has no retention.
    pub async fn check_object_lock(&self, location: &Location, path: &str) -> Result<()> {
        let Location::Bucket(bucket) = location else { return Ok(()) };
        let Service::S3(s3) = &bucket.service else { return Ok(()) };
        if !s3.has_object_lock {
            return Ok(());
        }
        let store = connect::s3(bucket, s3)?;
        let url = store.signed_url(http::Method::HEAD, &self.object(path)?, Duration::from_secs(60)).await?;
        let request = http::Request::head(url.as_str()).body(HttpRequestBody::empty())?;
        let client = ReqwestConnector::default().connect(&connect::options(bucket)?)?;
        // The error could quote the signed URL.
        let response = client.execute(request).await.ok().context("it does not say whether a new file is locked")?;
        ensure!(
            response.headers().contains_key(MODE_HEADER),
            "objectLock is set, but a new file is not locked: give the bucket a default retention, and the key the \
             permission s3:GetObjectRetention"
        );
        Ok(())
    }
}
