//! Applies registry mirrors and pull secrets. That happens as each pod is created, so a change restarts no pod.

use ashlar_api::keys::annotation;
use ashlar_kinds::AnyObject;
use ashlar_runtime::{Context, Event, Settings};
use k8s_openapi::api::core::v1::{LocalObjectReference, Pod};

use crate::pods;

/// The one way in which controllers create a pod.
pub fn create_pod(ctx: &mut Context, pod: Pod, event: Option<Event>) {
    ctx.create(&adapt(ctx.settings(), pod), event);
}

/// Whether `pod` was made under other mirrors or pull secrets. Its images cannot tell: webhooks rewrite them too.
pub fn have_changed_for(settings: &Settings, pod: &Pod) -> bool {
    pod.annotation(annotation::REGISTRIES) != settings.registries.stamp().as_deref()
}

/// The name under which an image is pulled. The agent's image is given by its final name, and is not mirrored.
pub fn locate(settings: &Settings, image: &str) -> String {
    if image == settings.agent_image { image.to_owned() } else { settings.registries.locate(image) }
}

fn adapt(settings: &Settings, mut pod: Pod) -> Pod {
    let Some(stamp) = settings.registries.stamp() else { return pod };
    pod.metadata.annotations.get_or_insert_default().insert(annotation::REGISTRIES.into(), stamp);
    let spec = pod.spec.get_or_insert_default();
    for image in pods::containers_mut(spec).filter_map(|container| container.image.as_mut()) {
        *image = locate(settings, image);
    }
    for name in &settings.registries.pull_secrets {
        let secrets = spec.image_pull_secrets.get_or_insert_default();
        if secrets.iter().all(|secret| secret.name != *name) {
            secrets.push(LocalObjectReference { name: name.clone() });
        }
    }
    pod
}
