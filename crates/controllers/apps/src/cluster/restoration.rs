//! A new Cluster that asks to be restored. No member is created until the backup is known to fit, and each that has
//! data in it is created with the order to restore that. The condition `Restore` records the end.

use ashlar_api::{Cluster, Component, ComponentDefinition, Reason, Wait, keys::annotation};
use ashlar_backup::backup::{Stop, restore::Source};
use ashlar_kinds::{AnyObject, Kind};
use ashlar_runtime::Context;
use ashlar_shared::{
    conditions::Conditions,
    index, lookup,
    restore_request::{RESTORED, RestoreRequest},
};
use k8s_openapi::api::core::v1::PersistentVolumeClaim;

use super::{
    Member, Members, components, full_name,
    layout::{Layout, Wish},
};
use crate::restore::{
    Progress, progress, recorded,
    requests::{Request, requests},
};

impl Member<'_> {
    pub(super) fn is_new(&self) -> bool {
        self.live.is_empty() && self.record().phase.is_none()
    }

    /// Gives a Component the order that it has, or one that no other has. A shard that is left over stays empty.
    pub fn pass_order(&mut self, component: &mut Component) {
        let Some(first) = self.orders.first().cloned() else { return };
        let target_of = |it: &Component| RestoreRequest::on(it).map(|order| order.target);
        let own = self.live.iter().find(|live| live.name() == component.name()).and_then(|live| target_of(live));
        let is_free = |order: &RestoreRequest| {
            !self.given.contains(&order.target)
                && self.live.iter().all(|it| target_of(it).as_ref() != Some(&order.target))
        };
        let found = self
            .orders
            .iter()
            .find(|it| own.as_ref() == Some(&it.target))
            .or(self.orders.iter().find(|it| is_free(it)));
        let order = found.cloned().unwrap_or(RestoreRequest {
            target: "-".into(),
            volumes: Vec::new(),
            has_later_steps: false,
            inherits_passwords: false,
            ..first
        });
        self.given.push(order.target.clone());
        component.metadata.annotations.get_or_insert_default().insert(annotation::RESTORE_REQUEST.into(), order.text());
    }
}

/// Whether the Cluster is new, or has been restoring since it was. A member that is deleted by accident shows neither.
pub fn is_under_way(cluster: &Cluster, members: &Members) -> bool {
    let has_orders = members.values().flat_map(|member| &member.live).any(|it| RestoreRequest::on(*it).is_some());
    members.values().all(Member::is_new) || has_orders || recorded(cluster) == Some("Unknown")
}

/// Gives the members their orders. If it fails, none may be created.
pub fn assign(ctx: &mut Context, cluster: &Cluster, layout: &Layout, members: &mut Members) -> Result<Progress, Wait> {
    let progress = progress(cluster);
    if progress == Progress::NotAsked {
        return Ok(progress);
    }
    if progress == Progress::Done || !is_under_way(cluster, members) {
        let mut named = requests(cluster).unwrap_or_default().into_iter().filter_map(|request| request.member);
        let is_added = |name: &String| {
            layout.wishes.iter().any(|it| it.name == *name) && members.get(name).is_none_or(Member::is_new)
        };
        if let Some(name) = named.find(is_added) {
            let wait = cluster
                .key()
                .wait(Reason::Unsupported, format!("only a new Cluster is restored, so {name} would start empty"));
            return Err(wait.with_remedy("Remove the request to restore."));
        }
        return Ok(if progress == Progress::Done { progress } else { Progress::TooLate });
    }
    for Request { member, wish } in requests(cluster)? {
        let source = Source::find(ctx, cluster.namespace(), &wish.namespace, &wish.name, &wish.time);
        // Once the claims are filled, the Backup may go and its window move on.
        if source.is_err() && keep_orders(layout, members, member.as_deref(), &wish) {
            continue;
        }
        let source = source.map_err(|stop| stop.into_wait().at("spec.restore"))?;
        if source.is_latest && !source.is_open_ended() {
            let message = format!("an add-on's log is restored only to a time, such as {}", source.time_text());
            return Err(cluster.key().invalid(message).at("spec.restore"));
        }
        let chosen = choose_member(ctx, cluster, layout, members, &source, member.as_deref(), &wish.target)?;
        let orders = orders(cluster, chosen, &source, &wish)?;
        let member = members.entry(chosen.name.clone()).or_default();
        let own = index::component(cluster.namespace(), &full_name(cluster, &chosen.name));
        if let Some(claim) = ctx.names(Kind::PersistentVolumeClaim, &own).next().filter(|_| member.is_new()) {
            let wait = claim.wait(Reason::NameTaken, "it is left from an earlier Cluster, and is not restored over");
            return Err(wait.with_remedy("Delete it, give the Cluster another name, or remove the request to restore."));
        }
        orders.first().map_or(Ok(()), |order| check_unmixed(ctx, cluster, member, order))?;
        member.orders = orders;
        // From here on they are the user's to edit.
        for template in source.moment().templates(cluster) {
            if !ctx.exists(&template.key()) {
                ctx.create(&template, None);
            }
        }
    }
    // A member without data may be created first, and would make the Cluster look like an old one.
    if recorded(cluster).is_none() && members.values().all(Member::is_new) {
        return Err(cluster.key().wait(Reason::Reconciling, "its restore is about to begin"));
    }
    Ok(Progress::Going)
}

/// Returns whether there is a member all of whose Components have been given what is wished.
fn keep_orders(layout: &Layout, members: &mut Members, named: Option<&str>, wish: &RestoreRequest) -> bool {
    layout.wishes.iter().filter(|it| named.is_none_or(|name| it.name == name)).any(|it| {
        let Some(member) = members.get_mut(&it.name) else { return false };
        let count = it.sharding.as_ref().map_or(1, |sharding| usize::try_from(sharding.shards).unwrap_or(0));
        let orders =
            Vec::from_iter(member.live.iter().filter_map(|it| RestoreRequest::on(*it)).filter(|it| it.answers(wish)));
        let is_whole = orders.len() >= count.max(member.live.len()).max(1);
        if is_whole {
            member.orders = orders;
        }
        is_whole
    })
}

fn check_unmixed(ctx: &Context, cluster: &Cluster, member: &Member, order: &RestoreRequest) -> Result<(), Wait> {
    let scopes = member.live.iter().map(|it| index::component(cluster.namespace(), it.name()));
    let mut claims = scopes.flat_map(|scope| ctx.list::<PersistentVolumeClaim>(&scope));
    let wanted = order.receipt(cluster.uid());
    let uid = cluster.uid();
    let other = claims.find_map(|claim| {
        Some((claim, claim.annotation(annotation::RESTORED_FROM).filter(|it| *it != wanted)?.strip_prefix(uid)?))
    });
    other.map_or(Ok(()), |(claim, origin)| {
        let wait = claim.key().invalid(format!("it has already been filled from{origin}")).at("spec.restore");
        Err(wait.with_remedy("Ask for that again, or delete the Cluster and make it anew."))
    })
}

fn choose_member<'l>(
    ctx: &Context,
    cluster: &Cluster,
    layout: &'l Layout,
    members: &Members,
    source: &Source,
    named: Option<&str>,
    target: &str,
) -> Result<&'l Wish, Wait> {
    let backup = source.top.backup;
    let wanted = backup.annotation(annotation::SERVICE_KIND).unwrap_or_default();
    let mut fitting = Vec::new();
    for wish in layout.wishes.iter().filter(|wish| named.is_none_or(|name| wish.name == name)) {
        let choice = components::foresee(ctx, cluster, wish, members.get(&wish.name))?;
        let kind = &ctx.require::<ComponentDefinition>("", &choice.definition)?.spec.service_kind;
        fitting.extend((wanted.is_empty() || kind.eq_ignore_ascii_case(wanted)).then_some(wish));
    }
    let by_name =
        [lookup::name_of(backup), target].into_iter().find_map(|name| fitting.iter().find(|it| it.name == name));
    by_name.or(fitting.first().filter(|_| fitting.len() == 1)).copied().ok_or_else(|| {
        let which = named.map_or("not exactly one member".into(), |name| format!("no member {name}"));
        let message = format!(
            "{} is of {wanted} member {}, and the Cluster has {which} of that engine",
            backup.key(),
            lookup::name_of(backup)
        );
        cluster.key().invalid(message).at("spec.restore")
    })
}

fn orders(
    cluster: &Cluster,
    member: &Wish,
    source: &Source,
    wish: &RestoreRequest,
) -> Result<Vec<RestoreRequest>, Wait> {
    let invalid = |fault: String| Err(cluster.key().invalid(fault).at("spec.restore"));
    let targets = match &member.sharding {
        Some(_) => Vec::from_iter(source.top.status.all_targets()),
        None => vec![source.top.target(&wish.target).map_err(Stop::into_wait)?],
    };
    if let Some(sharding) =
        member.sharding.as_ref().filter(|it| usize::try_from(it.shards).unwrap_or(0) < targets.len())
    {
        return invalid(format!(
            "the backup has {} shards, and {} only {}",
            targets.len(),
            sharding.name,
            sharding.shards
        ));
    }
    let mut orders = Vec::from_iter(targets.into_iter().map(|target| source.order(target, wish)));
    for order in &mut orders {
        let claims = &member.component.settings.volume_claim_templates;
        if let Some(volume) =
            order.volumes.first().filter(|_| !claims.iter().any(|it| order.volumes.contains(&it.name)))
        {
            return invalid(format!(
                "{} needs a volume claim template named {volume} to be restored onto",
                member.name
            ));
        }
        if order.volumes.is_empty() && !order.has_later_steps {
            return invalid(format!("the method of {} names no targetVolumes", source.top.backup.key()));
        }
        if let Some(pod) = wish.pods.first().filter(|_| !order.pods.is_empty()) {
            order.pods = vec![pod.clone(); member.component.settings.replicas.clamp(1, 1024) as usize];
        }
    }
    Ok(orders)
}

pub fn set_condition(conditions: &mut Conditions, progress: &Progress, wait: Option<&Wait>) {
    match progress {
        Progress::NotAsked => {}
        Progress::Going => conditions.set_unknown(RESTORED, wait.map_or(Reason::Reconciling, |wait| wait.reason)),
        Progress::Done => conditions.set(RESTORED, true, "Restored", ""),
        Progress::TooLate => {
            conditions.set(RESTORED, false, "NotNew", "only a new Cluster is restored, and this one keeps its data")
        }
    }
}
