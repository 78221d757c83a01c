//! What each type of request writes into the Cluster's spec. An edit that is made again changes nothing.

use ashlar_api::{
    Cluster, ClusterComponent, Wait,
    keys::annotation,
    operations::{
        Amounts, ComponentUpgrade, LastComponent, LastConfiguration, OpsRequest, OpsStatus, OpsType, VerticalScaling,
    },
};
use ashlar_kinds::AnyObject;
use ashlar_runtime::Context;
use ashlar_shared::{lookup, validate::distinct, versions};
use k8s_openapi::api::core::v1::ResourceRequirements;

use super::{Operation, expose, rebuild, scaling, targets, time, volumes};

impl Operation<'_, '_> {
    pub fn snapshot(&self) -> Result<LastConfiguration, Wait> {
        let request = self.request;
        let cluster = self.cluster;
        let field = targets::field(self.request);
        let names: Vec<String> = targets::named(request, cluster).into_iter().map(Into::into).collect();
        let is_empty = match request.spec.r#type {
            OpsType::Expose => request.spec.expose.iter().all(|expose| expose.services.is_empty()),
            OpsType::Switchover => request.spec.switchover.is_empty(),
            _ => names.is_empty(),
        };
        if is_empty {
            return Err(request
                .key()
                .invalid(format!("its type is {}, and {field} names nothing", request.spec.r#type))
                .at(field));
        }
        if request.spec.r#type != OpsType::Expose {
            distinct("members", &names).map_err(|fault| request.key().invalid(fault).at(&field))?;
        }
        let last = |name: String| {
            let ClusterComponent { component_def, settings, .. } =
                lookup::spec(cluster, &name).map_err(|it| it.at(&field))?.clone();
            let member = LastComponent {
                component_definition_name: component_def,
                instances: settings.instances,
                offline_instances: settings.offline_instances,
                replicas: Some(settings.replicas),
                resources: amounts(settings.resources),
                service_version: settings.service_version,
                shards: cluster.spec.shardings.iter().find(|it| it.name == name).map(|it| it.shards),
            };
            Ok((name, member))
        };
        Ok(LastConfiguration { components: names.into_iter().map(last).collect::<Result<_, Wait>>()? })
    }
}

/// What pods are annotated with for a restart.
pub fn restart_mark(status: &OpsStatus) -> String {
    format!("{:.0}", time(&status.start_timestamp))
}

fn last(status: &OpsStatus, name: &str) -> LastComponent {
    status.last_configuration.as_ref().and_then(|last| last.components.get(name)).cloned().unwrap_or_default()
}

/// The Cluster with the request's change.
pub fn apply(ctx: &Context, request: &OpsRequest, cluster: &Cluster, status: &OpsStatus) -> Result<Cluster, Wait> {
    let spec = &request.spec;
    let mut edited = cluster.clone();
    let mut each = |edit: &dyn Fn(&mut ClusterComponent)| {
        let mut names = status.last_configuration.iter().flat_map(|last| last.components.keys());
        names.try_for_each(|name| lookup::spec_mut(&mut edited, name).map(edit))
    };
    let result = match spec.r#type {
        OpsType::Restart => {
            each(&|it| _ = it.settings.annotations.insert(annotation::RESTART.into(), restart_mark(status)))
        }
        OpsType::Stop => each(&|it| it.settings.stop = Some(true)),
        OpsType::Start => each(&|it| _ = it.settings.stop.take_if(|is_stopped| *is_stopped)),
        OpsType::VerticalScaling => spec.vertical_scaling.iter().try_for_each(|it| resize(request, &mut edited, it)),
        OpsType::HorizontalScaling => (spec.horizontal_scaling.iter())
            .try_for_each(|it| scaling::apply(request, &mut edited, it, last(status, &it.component_name))),
        OpsType::VolumeExpansion => {
            spec.volume_expansion.iter().try_for_each(|it| volumes::apply(request, &mut edited, it))
        }
        OpsType::Upgrade => {
            spec.upgrade.iter().flat_map(|it| &it.components).try_for_each(|it| upgrade(ctx, request, &mut edited, it))
        }
        OpsType::Expose => spec.expose.iter().try_for_each(|it| expose::apply(ctx, request, &mut edited, it)),
        OpsType::RebuildInstance => {
            spec.rebuild_from.iter().try_for_each(|it| rebuild::apply(request, &mut edited, it))
        }
        _ => Ok(()),
    };
    result
        .and_then(|()| reach_shards(request, &mut edited, status))
        .map(|()| edited)
        .map_err(|fault| fault.at(targets::field(request)))
}

/// The Cluster as it was before a scaling.
pub fn undo(request: &OpsRequest, cluster: &Cluster, status: &OpsStatus) -> Result<Cluster, Wait> {
    let mut edited = cluster.clone();
    for name in targets::named(request, cluster) {
        let settings = &mut lookup::spec_mut(&mut edited, name)?.settings;
        let last = last(status, name);
        if request.spec.r#type == OpsType::HorizontalScaling {
            scaling::restore(settings, last);
            continue;
        }
        // An empty one stays as it was written.
        let written = amounts(settings.resources.clone());
        if written != last.resources {
            settings.resources = requirements(&last.resources);
        }
        for template in settings.instances.iter_mut().map(|it| &mut it.variation) {
            let old = last.instances.iter().find(|old| old.variation.name == template.name);
            old.into_iter().for_each(|old| template.resources.clone_from(&old.variation.resources));
        }
    }
    Ok(edited)
}

fn amounts(resources: Option<ResourceRequirements>) -> Amounts {
    let ResourceRequirements { claims, limits, requests } = resources.unwrap_or_default();
    Amounts {
        claims: claims.unwrap_or_default(),
        limits: limits.unwrap_or_default(),
        requests: requests.unwrap_or_default(),
    }
}

/// A shard template's field replaces the member's as a whole, so the member's change would not reach those shards.
fn reach_shards(request: &OpsRequest, cluster: &mut Cluster, status: &OpsStatus) -> Result<(), Wait> {
    let spec = &request.spec;
    let named = status.last_configuration.clone().unwrap_or_default().components;
    for sharding in cluster.spec.shardings.iter_mut().filter(|it| named.contains_key(&it.name)) {
        let scales_replicas =
            spec.horizontal_scaling.iter().any(|it| it.component_name == sharding.name && it.shards.is_none());
        for own in &mut sharding.shard_templates {
            let field = match spec.r#type {
                OpsType::Restart if !own.annotations.is_empty() => {
                    own.annotations.insert(annotation::RESTART.into(), restart_mark(status));
                    continue;
                }
                OpsType::VerticalScaling if own.resources.is_some() || !own.instances.is_empty() => "resources",
                OpsType::HorizontalScaling
                    if scales_replicas && (own.replicas.is_some() || !own.instances.is_empty()) =>
                {
                    "replicas"
                }
                OpsType::Upgrade if !own.service_version.is_empty() || !own.comp_def.is_empty() => "version",
                OpsType::VolumeExpansion if !own.volume_claim_templates.is_empty() => "volumes",
                _ => continue,
            };
            let fault = request.key().invalid(format!("the shard template {} has its own {field}", own.name));
            return Err(fault.with_remedy("Make this change in the Cluster itself."));
        }
    }
    Ok(())
}

fn requirements(amounts: &Amounts) -> Option<ResourceRequirements> {
    let Amounts { claims, limits, requests } = amounts.clone();
    let [limits, requests] = [limits, requests].map(|amounts| Some(amounts).filter(|it| !it.is_empty()));
    Some(ResourceRequirements { claims: Some(claims).filter(|it| !it.is_empty()), limits, requests })
        .filter(|it| *it != Default::default())
}

fn resize(request: &OpsRequest, cluster: &mut Cluster, scaling: &VerticalScaling) -> Result<(), Wait> {
    let name = &scaling.component_name;
    let own = requirements(&scaling.resources);
    let settings = &mut lookup::spec_mut(cluster, name)?.settings;
    if own.is_none() && scaling.instances.is_empty() {
        return Err(request.key().invalid(format!("it gives {name} no limits, requests or instances")));
    }
    settings.resources = own.or(settings.resources.take());
    for given in &scaling.instances {
        scaling::template(request, settings, &given.name)?.resources = requirements(&given.resources);
    }
    Ok(())
}

fn upgrade(ctx: &Context, request: &OpsRequest, cluster: &mut Cluster, upgrade: &ComponentUpgrade) -> Result<(), Wait> {
    let name = &upgrade.component_name;
    let running = lookup::status(cluster, name).map(|status| status.comp_def.clone()).unwrap_or_default();
    let member = lookup::spec_mut(cluster, name)?;
    if upgrade.component_definition_name.is_none() && upgrade.service_version.is_none() {
        return Err(request.key().invalid(format!("it gives {name} no serviceVersion and no componentDefinitionName")));
    }
    upgrade.component_definition_name.iter().for_each(|definition| member.component_def.clone_from(definition));
    match upgrade.service_version.as_deref() {
        // Left empty in the Cluster, it would keep the version that runs.
        Some("") => {
            let pattern = if member.component_def.is_empty() { &running } else { &member.component_def };
            member.settings.service_version = versions::choose(ctx, pattern, "", None)?.version;
        }
        Some(version) => member.settings.service_version = version.into(),
        None => {}
    }
    Ok(())
}
