//! Uploads in parts. A store keeps, and charges for, the parts of one that was neither completed nor aborted, and shows
//! them in no listing. So each has a note beside it with its id, by which whoever comes next can abort it.

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use futures::{FutureExt, future::BoxFuture};
use object_store::{
    Error::NotFound,
    MultipartUpload, ObjectStoreExt,
    multipart::{MultipartStore, PartId},
    path::Path,
};

use crate::{Repository, names};

pub const NOTE: &str = ".ashlar-upload";

pub enum Upload {
    Folder(Box<dyn MultipartUpload>),
    Bucket { store: Arc<dyn MultipartStore>, object: Path, id: String, parts: Arc<Mutex<Vec<Option<PartId>>>> },
}

impl Repository {
    pub(crate) async fn begin_upload(&self, object: Path) -> Result<Upload> {
        let Some(store) = self.parts.clone() else {
            return Ok(Upload::Folder(self.store.put_multipart(&object).await?));
        };
        self.abandon(&object).await?;
        let id = store.create_multipart(&object).await?;
        self.store.put(&names::with_suffix(&object, NOTE)?, id.clone().into()).await?;
        Ok(Upload::Bucket { store, object, id, parts: Arc::default() })
    }

    /// Aborts the upload that has a note, if any.
    pub(crate) async fn abandon(&self, object: &Path) -> Result<()> {
        let note = names::with_suffix(object, NOTE)?;
        let id = match self.store.get(&note).await {
            Err(NotFound { .. }) => return Ok(()),
            found => String::from_utf8(found?.bytes().await?.into())?,
        };
        if let Some(store) = &self.parts {
            match store.abort_multipart(object, &id).await {
                Err(NotFound { .. }) => {}
                aborted => aborted?,
            }
        }
        Ok(self.delete(&note).await?)
    }
}

impl Upload {
    pub fn add(&mut self, part: Vec<u8>) -> BoxFuture<'static, object_store::Result<()>> {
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
                    let receipt = store.put_part(&object, &id, index, part.into()).await?;
                    parts.lock().unwrap_or_else(PoisonError::into_inner)[index] = Some(receipt);
                    Ok(())
                }
                .boxed()
            }
        }
    }

    /// Every part must have arrived.
    pub async fn complete(&mut self, repository: &Repository) -> Result<()> {
        match self {
            Self::Folder(upload) => drop(upload.complete().await?),
            Self::Bucket { store, object, id, parts } => {
                let parts =
                    parts.lock().unwrap_or_else(PoisonError::into_inner).iter().flatten().cloned().collect::<Vec<_>>();
                if parts.is_empty() {
                    // S3 completes no upload without a part.
                    repository.store.put(object, Vec::new().into()).await?;
                    return repository.abandon(object).await;
                }
                store.complete_multipart(object, id, parts).await?;
                repository.delete(&names::with_suffix(object, NOTE)?).await?;
            }
        }
        Ok(())
    }

    pub async fn abort(&mut self, repository: &Repository) -> Result<()> {
        match self {
            Self::Folder(upload) => Ok(upload.abort().await?),
            Self::Bucket { object, .. } => repository.abandon(object).await,
        }
    }
}
