//! The images of a Component's containers.

use std::collections::BTreeMap;

use ashlar_api::{
    ComponentDefinition, InstanceSetSpec, Reason, Wait,
    keys::{annotation, label},
};
use ashlar_kinds::{AnyObject, Labels, labels};
use ashlar_runtime::{Context, digest::digest};
use ashlar_shared::{pods, versions, versions::image_rules::ImageRules};
use k8s_openapi::api::core::v1::{
    DownwardAPIVolumeFile, DownwardAPIVolumeSource, ObjectFieldSelector, PodSpec, Volume, VolumeMount,
};

use super::{ResolvedComponent, workload};

const PASSWD: &str = "ashlar-passwd";

pub fn version_labels(definition: &ComponentDefinition, version: &str) -> Labels {
    // Applications may select the pods of a built-in engine by a value that another operator gave them.
    let own = definition.spec.labels.get(label::APP_COMPONENT).filter(|_| pods::has_driver(&definition.spec.runtime));
    let definition = own.map_or(definition.name(), String::as_str);
    // A label cannot hold the `+` before a version's build number.
    labels([(label::APP_COMPONENT, definition), (label::SERVICE_VERSION, &version.replace('+', "_"))])
}

/// A digest of the settings that ask for another image than the version's usual one. None if there are none.
pub fn image_for(resolved: &ResolvedComponent) -> Option<String> {
    let settings = resolved.settings;
    if settings.image.is_empty() {
        (!settings.extensions.is_empty()).then(|| digest(&settings.extensions))
    } else {
        Some(digest(&settings.image))
    }
}

/// What [`image_for`] was when the InstanceSet got this spec.
pub fn recorded_image_for(spec: &InstanceSetSpec) -> Option<&String> {
    spec.template.metadata.as_ref()?.annotations.get(annotation::IMAGE_FOR)
}

/// The image of each container. Images change only for the user's reasons, or if they cannot be pulled.
pub fn current(ctx: &Context, resolved: &ResolvedComponent) -> Result<BTreeMap<String, String>, Wait> {
    let version = workload::version(resolved);
    let wanted = version_labels(resolved.definition, version);
    let kept = resolved.set.filter(|set| {
        let labels = set.spec.template.metadata.as_ref().map(|metadata| &metadata.labels);
        labels.is_some_and(|labels| wanted.iter().all(|(name, value)| labels.get(name) == Some(value)))
            && recorded_image_for(&set.spec) == image_for(resolved).as_ref()
            && set.status.iter().flat_map(|status| &status.waits).all(|wait| wait.reason != Reason::ImagePullFailed)
    });
    let running = kept.iter().flat_map(|set| &set.spec.template.spec).flat_map(pods::containers);
    let running: BTreeMap<_, _> =
        running.filter_map(|container| Some((container.name.clone(), container.image.clone()?))).collect();
    // KubeBlocks' template does not say which image our agent is to run in.
    if pods::containers(&resolved.defined.runtime).all(|container| running.contains_key(&container.name))
        && !running.contains_key(pods::KBAGENT_CONTAINER)
    {
        return Ok(running);
    }
    Ok(of_version(ctx, resolved, resolved.definition, version)?.into_iter().chain(running).collect())
}

/// The images of a version, with the Component's own image or extensions.
pub fn of_version(
    ctx: &Context,
    resolved: &ResolvedComponent,
    definition: &ComponentDefinition,
    version: &str,
) -> Result<BTreeMap<String, String>, Wait> {
    let mut images = versions::images(ctx, definition, version)?;
    let other = other_image(ctx, resolved, definition, version)?;
    images.extend(definition.spec.runtime.containers.first().map(|engine| engine.name.clone()).zip(other));
    Ok(images)
}

fn other_image(
    ctx: &Context,
    resolved: &ResolvedComponent,
    definition: &ComponentDefinition,
    version: &str,
) -> Result<Option<String>, Wait> {
    let settings = resolved.settings;
    if !settings.image.is_empty() || settings.extensions.is_empty() {
        return Ok(Some(settings.image.clone()).filter(|image| !image.is_empty()));
    }
    let rules = ImageRules::of(ctx, definition);
    let known = rules.extensions();
    if let Some(name) = settings.extensions.iter().find(|name| !known.contains(name.as_str())) {
        let list = if known.is_empty() { "none".into() } else { Vec::from_iter(known).join(", ") };
        let wait = resolved.invalid(format!("no image is known for the extension {name:?}; there are some for {list}"));
        let remedy = "Correct the name, or set image. An extension that comes with the engine needs no entry.";
        return Err(wait.with_remedy(remedy).at("extensions"));
    }
    let missing = || {
        let message = format!("no image of version {version} is known to have {}", settings.extensions.join(" and "));
        resolved.invalid(message).with_remedy("Choose a newer serviceVersion, or set image.").at("serviceVersion")
    };
    rules.image(version, &settings.extensions).map(Some).ok_or_else(missing)
}

pub fn check(ctx: &Context, resolved: &ResolvedComponent) -> Result<(), Wait> {
    let settings = resolved.settings;
    other_image(ctx, resolved, resolved.definition, workload::version(resolved))?;
    if settings.image.contains(|c: char| c.is_whitespace() || c.is_control()) {
        return Err(resolved.invalid(format!("its image {:?} holds white space", settings.image)).at("image"));
    }
    let mut templates = settings.instances.iter();
    if !settings.image.is_empty()
        && templates.any(|template| !template.service_version.is_empty() || !template.comp_def.is_empty())
    {
        let wait = resolved.invalid("its image is that of all pods, so an instance template can have no version");
        return Err(wait.at("instances"));
    }
    Ok(())
}

/// Marks a pod template whose image is not the usual one, and gives that image the pod's user if the engine needs it.
pub fn adapt_pod(resolved: &ResolvedComponent, annotations: &mut Labels, spec: &mut PodSpec) {
    let Some(digest) = image_for(resolved) else { return };
    annotations.insert(annotation::IMAGE_FOR.into(), digest);
    let name = &resolved.defined.image_user;
    let id = spec.security_context.as_ref().and_then(|context| context.run_as_user).filter(|_| !name.is_empty());
    let Some((id, engine)) = id.zip(spec.containers.first_mut()) else { return };
    annotations.insert(annotation::PASSWD.into(), format!("{name}:x:{id}:{id}::/tmp:/bin/sh\n"));
    engine.volume_mounts.get_or_insert_default().push(VolumeMount {
        name: PASSWD.into(),
        mount_path: "/etc/passwd".into(),
        sub_path: Some("passwd".into()),
        ..Default::default()
    });
    let field_path = format!("metadata.annotations['{}']", annotation::PASSWD);
    let field_ref = Some(ObjectFieldSelector { field_path, api_version: None });
    let file = DownwardAPIVolumeFile { path: "passwd".into(), field_ref, ..Default::default() };
    let downward_api = Some(DownwardAPIVolumeSource { items: Some(vec![file]), default_mode: None });
    spec.volumes.get_or_insert_default().push(Volume { name: PASSWD.into(), downward_api, ..Default::default() });
}

/// The mount and the volume that [`adapt_pod`] has added.
pub fn passwd_volume(spec: &PodSpec) -> Option<(&VolumeMount, &Volume)> {
    let mount = spec.containers.first()?.volume_mounts.iter().flatten().find(|mount| mount.name == PASSWD)?;
    Some((mount, spec.volumes.iter().flatten().find(|volume| volume.name == PASSWD)?))
}
