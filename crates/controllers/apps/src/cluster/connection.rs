//! The Secret `CLUSTER-conn-credential` and the Services `CLUSTER-COMPONENT`, which applications that were written for
//! KubeBlocks 0.8 and 0.9 rely on.

use ashlar_api::{Cluster, ClusterService, ComponentDefinition, ComponentService, Reason, Wait, keys::label, names};
use ashlar_kinds::{AnyObject, labels};
use ashlar_runtime::Context;
use ashlar_shared::accounts::{self, HOST, PASSWORD, USERNAME};
use k8s_openapi::{ByteString, api::core::v1::Secret};

use super::{ComponentGroup, ComponentGroups, full_name};

const FIELD: &str = "spec.connectionCredential";

fn definition<'a>(ctx: &Context<'a>, group: &ComponentGroup) -> Option<&'a ComponentDefinition> {
    ctx.get("", &group.record().comp_def)
}

/// The Service that has the component's own name, or else the first that clients use.
fn main_service(definition: &ComponentDefinition) -> Option<&ComponentService> {
    let shared = definition.spec.services.iter();
    let shared = shared.filter(|service| !service.disable_auto_provision && service.pod_service != Some(true));
    shared.min_by_key(|service| !service.service_name.is_empty())
}

/// A Service with the name of each component that has none.
pub fn services(ctx: &Context, cluster: &Cluster, groups: &ComponentGroups) -> Vec<ClusterService> {
    let has_secret = accounts::connection_component(ctx, cluster).is_some();
    let service = |(name, group): (&String, &ComponentGroup)| {
        let is_wanted = has_secret && group.is_wanted && !group.is_sharding;
        if !is_wanted || cluster.spec.services.iter().any(|own| own.service_name == *name) {
            return None;
        }
        let main = main_service(definition(ctx, group)?).filter(|main| !main.service_name.is_empty())?;
        Some(ClusterService {
            name: name.clone(),
            service_name: name.clone(),
            component_selector: name.clone(),
            role_selector: main.role_selector.clone(),
            spec: main.spec.clone(),
            ..Default::default()
        })
    };
    groups.iter().filter_map(service).collect()
}

pub fn ensure_secret(ctx: &mut Context, cluster: &Cluster, groups: &ComponentGroups) {
    let is_wanted = |name: &String| {
        cluster.spec.connection_credential.is_some() || groups.get(name).is_some_and(|group| group.is_wanted)
    };
    if let Some(name) = accounts::connection_component(ctx, cluster).filter(is_wanted) {
        let result = write_secret(ctx, cluster, &name, groups);
        ctx.attempt(result.map_err(|wait| wait.at(FIELD)));
    }
}

/// Does nothing until the component has its account. The component says why it has not.
fn write_secret(ctx: &mut Context, cluster: &Cluster, name: &str, groups: &ComponentGroups) -> Result<(), Wait> {
    let invalid = |fault: &str| cluster.key().invalid(format!("connectionCredential names {name}, which {fault}"));
    let group = groups.get(name).filter(|group| group.is_wanted && !group.is_sharding);
    let Some(definition) = definition(ctx, group.ok_or_else(|| invalid("is not one of its components"))?) else {
        return Ok(());
    };
    let account = definition.spec.system_accounts.first().ok_or_else(|| invalid("has no account"))?;
    let port = main_service(definition).and_then(|service| service.spec.as_ref()?.ports.as_ref()?.first());
    let port = port.ok_or_else(|| invalid("has no Service"))?.port;
    let host = full_name(cluster, name);
    let login = ctx.get::<Secret>(cluster.namespace(), &names::account_secret(&host, &account.name));
    let Some(password) = login.and_then(|login| accounts::text(login, PASSWORD)) else { return Ok(()) };

    let secret = names::connection_secret(cluster.name());
    // KubeBlocks let users choose the password by making this Secret themselves, so theirs is never written.
    if let Some(theirs) = ctx.get::<Secret>(cluster.namespace(), &secret).filter(|live| live.controller().is_none()) {
        let wait = theirs.key().wait(Reason::NameTaken, format!("it does not have the password of {}", account.name));
        let remedy = "Delete it, or name it in the account's secretRef under systemAccounts.";
        return if accounts::text(theirs, PASSWORD) == Some(password) { Ok(()) } else { Err(wait.with_remedy(remedy)) };
    }
    let data = [
        (USERNAME, account.name.clone()),
        (PASSWORD, password.into()),
        ("endpoint", format!("{host}:{port}")),
        (HOST, host),
        ("port", port.to_string()),
    ];
    let data = Some(data.map(|(key, text)| (key.to_owned(), ByteString(text.into()))).into());
    let own = labels([(label::MANAGED_BY, label::MANAGER), (label::INSTANCE, cluster.name())]);
    ctx.ensure(Secret { metadata: cluster.child(&secret, own), data, ..Default::default() }).map(drop)
}
