//! Writes that can be repeated. Objects stay untyped, so that a field which Ashlar does not know survives.

use std::time::Duration;

use anyhow::{Context, Result};
use ashlar_client::api_error::explain;
use ashlar_client::stored;
use ashlar_planner::Key;
use kube::api::{Api, ApiResource, DeleteParams, DynamicObject, ObjectMeta, PostParams};
use kube::{Client, Resource, ResourceExt};
use tokio::time::{sleep, timeout};

use crate::adopt::fields::HANDOVER_MANAGER;

const ATTEMPTS: u32 = 10;

pub fn untyped<T: Resource<DynamicType = ()>>(client: &Client, namespace: &str) -> Api<DynamicObject> {
    let resource = ApiResource::erase::<T>(&());
    match namespace {
        "" => Api::all_with(client.clone(), &resource),
        namespace => Api::namespaced_with(client.clone(), namespace, &resource),
    }
}

fn parameters() -> PostParams {
    PostParams { field_manager: Some(HANDOVER_MANAGER.into()), dry_run: false }
}

/// Changes the object if it exists.
pub async fn edit(client: &Client, key: &Key, change: impl Fn(&mut DynamicObject)) -> Result<()> {
    let api = stored::api(client, key.kind, &key.namespace);
    edit_in(&api, &key.name, change).await.with_context(|| format!("cannot change {key}"))
}

pub async fn edit_in(api: &Api<DynamicObject>, name: &str, change: impl Fn(&mut DynamicObject)) -> Result<()> {
    for attempt in 1.. {
        let Some(object) = api.get_opt(name).await.map_err(explain)? else { break };
        let mut edited = object.clone();
        change(&mut edited);
        if edited == object {
            break;
        }
        match api.replace(name, &parameters(), &edited).await {
            Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) && attempt < ATTEMPTS => {}
            result => return result.map(drop).map_err(explain),
        }
    }
    Ok(())
}

/// Creates a saved object again, unless one of its name exists.
pub async fn recreate(api: &Api<DynamicObject>, saved: &DynamicObject) -> Result<()> {
    let name = saved.name_any();
    let ObjectMeta { labels, annotations, owner_references, .. } = saved.metadata.clone();
    let metadata = ObjectMeta { name: Some(name.clone()), labels, annotations, owner_references, ..Default::default() };
    match api.create(&parameters(), &DynamicObject { metadata, ..saved.clone() }).await {
        Err(kube::Error::Api(status)) if status.code == 409 => Ok(()),
        result => {
            result.map_err(explain).with_context(|| format!("cannot create {name} again"))?;
            restore_managers(api, saved).await
        }
    }
}

/// Gives the fields back to those who had them, whose next server-side apply would otherwise conflict.
pub async fn restore_managers(api: &Api<DynamicObject>, saved: &DynamicObject) -> Result<()> {
    edit_in(api, &saved.name_any(), |object| object.metadata.managed_fields = saved.metadata.managed_fields.clone())
        .await
}

pub async fn delete(api: &Api<DynamicObject>, name: &str, parameters: &DeleteParams) -> Result<()> {
    match api.delete(name, parameters).await {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(()),
        result => result.map(drop).map_err(explain).with_context(|| format!("cannot delete {name}")),
    }
}

/// Deletes the object but nothing that it owns, and waits until the garbage collector has disowned all of that.
pub async fn delete_alone(api: &Api<DynamicObject>, name: &str, limit: Duration) -> Result<()> {
    delete(api, name, &DeleteParams::orphan()).await?;
    await_deletion(api, name, limit).await
}

/// Returns at once if the object is not being deleted.
pub async fn await_deletion(api: &Api<DynamicObject>, name: &str, limit: Duration) -> Result<()> {
    until(limit, &format!("the deletion of {name} does not end"), async || {
        let object = api.get_metadata_opt(name).await.map_err(explain)?;
        Ok(object.is_none_or(|object| object.metadata.deletion_timestamp.is_none()))
    })
    .await
}

/// Fails with `failure` if `holds` is not true in time.
pub async fn until(limit: Duration, failure: &str, holds: impl AsyncFn() -> Result<bool>) -> Result<()> {
    let polling = async {
        while !holds().await? {
            sleep(Duration::from_millis(250)).await;
        }
        Ok(())
    };
    timeout(limit, polling).await.ok().with_context(|| failure.to_owned())?
}

pub fn set_finalizer(object: &mut DynamicObject, name: &str, is_wanted: bool) {
    match (object.finalizers().iter().any(|own| own == name), is_wanted) {
        (false, true) => object.finalizers_mut().push(name.into()),
        (true, false) => object.finalizers_mut().retain(|own| own != name),
        _ => {}
    }
}
