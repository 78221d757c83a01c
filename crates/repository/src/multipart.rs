//! Multipart uploads. A store keeps, and charges for, the parts of an upload that was neither completed nor aborted,
//! and shows them in no listing. So each upload has a marker object with its ID, by which a later run can abort it.

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use futures::{FutureExt, future::BoxFuture};
use object_store::{
    Error::NotFound,
    MultipartUpload, ObjectStoreExt, PutPayload,
    multipart::{MultipartStore, PartId},
    path::Path,
};

use crate::{
    Repository,
    names::{self, UPLOAD_MARKER},
    outage::Outage,
};

pub enum Upload {
    Folder(Box<dyn MultipartUpload>),
    Bucket { store: Arc<dyn MultipartStore>, object: Path, id: String, parts: Arc<Mutex<Vec<Option<PartId>>>> },
}

impl Repository {
    pub(crate) async fn begin_upload(&self, object: Path) -> Result<Upload> {
        let Some(store) = self.parts.clone() else {
            return Ok(Upload::Folder(self.store.put_multipart(&object).await?));
        };
        self.abort_unfinished_upload(&object).await?;
        let id = self.outage.outlast(|| store.create_multipart(&object)).await?;
        let marker = names::with_suffix(&object, UPLOAD_MARKER)?;
        self.outage.outlast(|| self.store.put(&marker, id.clone().into())).await?;
        Ok(Upload::Bucket { store, object, id, parts: Arc::default() })
    }

    /// Aborts the unfinished upload of `object`, if it has a marker.
    pub(crate) async fn abort_unfinished_upload(&self, object: &Path) -> Result<()> {
        let marker = names::with_suffix(object, UPLOAD_MARKER)?;
        let id = match self.outage.outlast(|| self.store.get(&marker)).await {
            Err(NotFound { .. }) => return Ok(()),
            found => String::from_utf8(found?.bytes().await?.into())?,
        };
        if let Some(store) = &self.parts {
            match store.abort_multipart(object, &id).await {
                Err(NotFound { .. }) => {}
                aborted => aborted?,
            }
        }
        Ok(self.delete(&marker).await?)
    }
}

impl Upload {
    pub fn add(&mut self, part: Vec<u8>, outage: Outage) -> BoxFuture<'static, object_store::Result<()>> {
        match self {
            Self::Folder(upload) => upload.put_part(part.into()),
            Self::Bucket { store, object, id, parts } => {
                let store = store.clone();
                let object = object.clone();
                let id = id.clone();
                let parts = parts.clone();
                let index = {
                    let mut parts = parts.lock().unwrap_or_else(PoisonError::into_inner);
                    parts.push(None);
                    parts.len() - 1
                };
                async move {
                    let part = PutPayload::from(part);
                    let part_id = outage.outlast(|| store.put_part(&object, &id, index, part.clone())).await?;
                    parts.lock().unwrap_or_else(PoisonError::into_inner)[index] = Some(part_id);
                    Ok(())
                }
                .boxed()
            }
        }
    }

    /// Completes the upload. Every future from [`Self::add`] must have finished.
    pub async fn complete(&mut self, repository: &Repository) -> Result<()> {
        match self {
            Self::Folder(upload) => drop(upload.complete().await?),
            Self::Bucket { store, object, id, parts } => {
                let parts =
                    parts.lock().unwrap_or_else(PoisonError::into_inner).iter().flatten().cloned().collect::<Vec<_>>();
                if parts.is_empty() {
                    // S3 cannot complete an upload that has no part.
                    repository.store.put(object, Vec::new().into()).await?;
                    return repository.abort_unfinished_upload(object).await;
                }
                repository.outage.outlast(|| store.complete_multipart(object, id, parts.clone())).await?;
                repository.delete(&names::with_suffix(object, UPLOAD_MARKER)?).await?;
            }
        }
        Ok(())
    }

    pub async fn abort(&mut self, repository: &Repository) -> Result<()> {
        match self {
            Self::Folder(upload) => Ok(upload.abort().await?),
            Self::Bucket { object, .. } => repository.abort_unfinished_upload(object).await,
        }
    }
}
