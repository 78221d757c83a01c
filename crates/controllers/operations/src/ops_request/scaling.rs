//! HorizontalScaling requests: a new replica count, or changes relative to the component as it was at the start.

use ashlar_api::{
    Cluster, ComponentSettings, InstanceVariation, Wait, names,
    operations::{HorizontalScaling, LastComponent, OpsRequest, TemplateChange},
};
use ashlar_kinds::AnyObject;
use ashlar_shared::{lookup, ordinals::MAX_REPLICAS};

/// The contents of `scaleIn` or `scaleOut`.
struct Direction<'a> {
    /// 1 for out, and -1 for in.
    sign: i64,
    total: Option<i32>,
    templates: &'a [TemplateChange],
    pods: &'a [String],
    /// The replicas of new templates.
    added: i64,
}

/// Resets the fields that a scaling changes.
pub fn restore(settings: &mut ComponentSettings, last: LastComponent) {
    settings.replicas = last.replicas.unwrap_or(settings.replicas);
    settings.instances = last.instances;
    settings.offline_instances = last.offline_instances;
}

pub fn template<'a>(
    request: &OpsRequest,
    settings: &'a mut ComponentSettings,
    name: &str,
) -> Result<&'a mut InstanceVariation, Wait> {
    let known: Vec<&str> = settings.instances.iter().map(|instance| instance.variation.name.as_str()).collect();
    let fault = request.key().invalid(format!("there is no instance template {name:?}; there are {known:?}"));
    settings
        .instances
        .iter_mut()
        .map(|instance| &mut instance.variation)
        .find(|variation| variation.name == name)
        .ok_or(fault)
}

pub fn apply(
    request: &OpsRequest,
    cluster: &mut Cluster,
    scaling: &HorizontalScaling,
    last: LastComponent,
) -> Result<(), Wait> {
    let name = &scaling.component_name;
    let invalid = |fault: String| Err(request.key().invalid(fault));
    let base = names::join(cluster.name(), name);
    let is_relative = scaling.scale_in.is_some() || scaling.scale_out.is_some();
    let has_replicas = is_relative || scaling.replicas.is_some();
    if is_relative && scaling.replicas.is_some() {
        return invalid(format!("it gives {name} both replicas and scaleIn or scaleOut"));
    }
    match (scaling.shards, cluster.spec.shardings.iter_mut().find(|sharding| sharding.name == *name)) {
        (Some(_), _) if has_replicas => {
            return invalid(format!("it changes both the shards and the replicas of {name}"));
        }
        (Some(_), None) => return invalid(format!("{name} is no sharding")),
        (Some(shards), Some(sharding)) => {
            sharding.shards = shards;
            return Ok(());
        }
        (None, _) if !has_replicas => {
            return invalid(format!("it gives {name} no replicas, scaleIn, scaleOut or shards"));
        }
        (None, _) => {}
    }
    let names_pods = scaling.scale_in.iter().any(|scale_in| !scale_in.online_instances_to_offline.is_empty())
        || scaling.scale_out.iter().any(|scale_out| !scale_out.offline_instances_to_online.is_empty());
    if names_pods && last.shards.is_some() {
        return invalid(format!(
            "all shards of {name} have the same number of replicas, so it cannot name single pods"
        ));
    }
    let settings = &mut lookup::spec_mut(cluster, name)?.settings;
    restore(settings, last);
    settings.replicas = scaling.replicas.unwrap_or(settings.replicas);
    if let Some(scale_in) = &scaling.scale_in {
        let pods = &scale_in.online_instances_to_offline;
        if let Some(pod) = pods
            .iter()
            .enumerate()
            .find(|(index, pod)| settings.offline_instances.contains(pod) || pods[..*index].contains(pod))
        {
            return invalid(format!("{} is offline already", pod.1));
        }
        settings.offline_instances.extend(pods.iter().cloned());
        change_replicas(
            request,
            settings,
            &base,
            Direction { sign: -1, total: scale_in.replica_changes, templates: &scale_in.instances, pods, added: 0 },
        )?;
    }
    if let Some(scale_out) = &scaling.scale_out {
        let pods = &scale_out.offline_instances_to_online;
        for pod in pods {
            let Some(index) = settings.offline_instances.iter().position(|offline| offline == pod) else {
                return invalid(format!(
                    "{pod} is not among the offline instances, which are {:?}",
                    settings.offline_instances
                ));
            };
            settings.offline_instances.remove(index);
        }
        let added =
            scale_out.new_instances.iter().map(|instance| i64::from(instance.variation.replicas.unwrap_or(1))).sum();
        change_replicas(
            request,
            settings,
            &base,
            Direction { sign: 1, total: scale_out.replica_changes, templates: &scale_out.instances, pods, added },
        )?;
        settings.instances.extend(scale_out.new_instances.iter().cloned());
    }
    Ok(())
}

/// A template changes by the number that the request gives for it, or else by how many of its pods the request names.
fn change_replicas(
    request: &OpsRequest,
    settings: &mut ComponentSettings,
    base: &str,
    direction: Direction,
) -> Result<(), Wait> {
    let changed = |replicas: i32, change: i64| {
        let new = i32::try_from(i64::from(replicas) + direction.sign * change)
            .ok()
            .filter(|new| (0..=MAX_REPLICAS).contains(new));
        let fault =
            || request.key().invalid(format!("{replicas} replicas cannot change by {:+}", direction.sign * change));
        new.filter(|_| change >= 0).ok_or_else(fault)
    };
    direction.templates.iter().try_for_each(|change| template(request, settings, &change.name).map(drop))?;
    let mut named = direction.added;
    let mut in_templates = 0;
    for template in settings.instances.iter_mut().map(|instance| &mut instance.variation) {
        let prefix = names::join(base, &template.name);
        let own =
            direction.pods.iter().filter(|pod| pod.rsplit_once('-').is_some_and(|(start, _)| start == prefix)).count()
                as i64;
        let change = direction
            .templates
            .iter()
            .find(|change| change.name == template.name)
            .map_or(own, |change| change.replica_changes.into());
        if change != 0 {
            template.replicas = Some(changed(template.replicas.unwrap_or(1), change)?);
        }
        named += change;
        in_templates += own;
    }
    named += direction.pods.len() as i64 - in_templates;
    let total = direction.total.map_or(named, i64::from);
    if (0..named).contains(&total) {
        return Err(request.key().invalid(format!("replicaChanges is {total}, and its lists name {named} pods")));
    }
    settings.replicas = changed(settings.replicas, total)?;
    Ok(())
}
