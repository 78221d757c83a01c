//! What each type of request writes into the Cluster's spec. Every edit is idempotent.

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
    /// The current settings of the components that the request names, from which its edit and its undo are computed.
    pub fn last_configuration(&self) -> Result<LastConfiguration, Wait> {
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
            distinct("components", &names).map_err(|fault| request.key().invalid(fault).at(&field))?;
        }
        let last = |name: String| {
            let ClusterComponent { component_def, settings, .. } =
                lookup::spec(cluster, &name).map_err(|wait| wait.at(&field))?.clone();
            let component = LastComponent {
                component_definition_name: component_def,
                instances: settings.instances,
                offline_instances: settings.offline_instances,
                replicas: Some(settings.replicas),
                resources: amounts(settings.resources),
                service_version: settings.service_version,
                shards: cluster
                    .spec
                    .shardings
                    .iter()
                    .find(|sharding| sharding.name == name)
                    .map(|sharding| sharding.shards),
            };
            Ok((name, component))
        };
        Ok(LastConfiguration { components: names.into_iter().map(last).collect::<Result<_, Wait>>()? })
    }
}

/// The value of the pod annotation that triggers a restart.
pub fn restart_annotation(status: &OpsStatus) -> String {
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
        OpsType::Restart => each(&|component| {
            _ = component.settings.annotations.insert(annotation::RESTART.into(), restart_annotation(status))
        }),
        OpsType::Stop => each(&|component| component.settings.stop = Some(true)),
        OpsType::Start => each(&|component| _ = component.settings.stop.take_if(|is_stopped| *is_stopped)),
        OpsType::VerticalScaling => {
            spec.vertical_scaling.iter().try_for_each(|item| resize(request, &mut edited, item))
        }
        OpsType::HorizontalScaling => (spec.horizontal_scaling.iter())
            .try_for_each(|item| scaling::apply(request, &mut edited, item, last(status, &item.component_name))),
        OpsType::VolumeExpansion => {
            spec.volume_expansion.iter().try_for_each(|item| volumes::apply(request, &mut edited, item))
        }
        OpsType::Upgrade => spec
            .upgrade
            .iter()
            .flat_map(|upgrade| &upgrade.components)
            .try_for_each(|item| upgrade(ctx, request, &mut edited, item)),
        OpsType::Expose => spec.expose.iter().try_for_each(|item| expose::apply(ctx, request, &mut edited, item)),
        OpsType::RebuildInstance => {
            spec.rebuild_from.iter().try_for_each(|item| rebuild::apply(request, &mut edited, item))
        }
        _ => Ok(()),
    };
    result
        .and_then(|()| apply_to_shard_templates(request, &mut edited, status))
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
        // Equal resources are left alone, so that an empty block stays as it was written.
        let written = amounts(settings.resources.clone());
        if written != last.resources {
            settings.resources = requirements(&last.resources);
        }
        for template in settings.instances.iter_mut().map(|instance| &mut instance.variation) {
            if let Some(old) = last.instances.iter().find(|old| old.variation.name == template.name) {
                template.resources.clone_from(&old.variation.resources);
            }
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

/// A shard template's field replaces the sharding's as a whole, so a change to the sharding would miss those shards.
/// A restart is copied into the templates, and other such changes are refused.
fn apply_to_shard_templates(request: &OpsRequest, cluster: &mut Cluster, status: &OpsStatus) -> Result<(), Wait> {
    let spec = &request.spec;
    let named = status.last_configuration.clone().unwrap_or_default().components;
    for sharding in cluster.spec.shardings.iter_mut().filter(|sharding| named.contains_key(&sharding.name)) {
        let scales_replicas =
            spec.horizontal_scaling.iter().any(|item| item.component_name == sharding.name && item.shards.is_none());
        for own in &mut sharding.shard_templates {
            let field = match spec.r#type {
                OpsType::Restart if !own.annotations.is_empty() => {
                    own.annotations.insert(annotation::RESTART.into(), restart_annotation(status));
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
    let [limits, requests] = [limits, requests].map(|amounts| Some(amounts).filter(|amounts| !amounts.is_empty()));
    Some(ResourceRequirements { claims: Some(claims).filter(|claims| !claims.is_empty()), limits, requests })
        .filter(|resources| *resources != Default::default())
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
    let component = lookup::spec_mut(cluster, name)?;
    if upgrade.component_definition_name.is_none() && upgrade.service_version.is_none() {
        return Err(request.key().invalid(format!("it gives {name} no serviceVersion and no componentDefinitionName")));
    }
    if !component.settings.image.is_empty() {
        let wait = request.key().invalid(format!("{name} has an image of its own, which decides its version"));
        return Err(wait.with_remedy("Change image and serviceVersion in the Cluster."));
    }
    if let Some(definition) = &upgrade.component_definition_name {
        component.component_def.clone_from(definition);
    }
    match upgrade.service_version.as_deref() {
        // An empty version in the Cluster would keep the running one, so the latest is written out.
        Some("") => {
            let pattern = if component.component_def.is_empty() { &running } else { &component.component_def };
            component.settings.service_version = versions::choose(ctx, pattern, "", None)?.version;
        }
        Some(version) => component.settings.service_version = version.into(),
        None => {}
    }
    Ok(())
}
