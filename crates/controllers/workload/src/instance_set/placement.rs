//! The node on which an OpsRequest wants a rebuilt pod.

use ashlar_api::{
    InstanceSet,
    keys::label,
    operations::{OpsPhase, OpsRequest, OpsType},
};
use ashlar_kinds::AnyObject;
use ashlar_runtime::Context;
use ashlar_shared::index;

/// Where a request wants a pod that is about to be made.
pub fn target_node<'a>(ctx: &Context<'a>, set: &InstanceSet, pod: &str) -> Option<&'a str> {
    let requests = ctx.list::<OpsRequest>(&index::cluster(set.namespace(), set.label(label::INSTANCE)));
    let rebuilds = requests.into_iter().filter(|it| it.spec.r#type == OpsType::RebuildInstance);
    let running = rebuilds.filter(|it| matches!(it.phase(), OpsPhase::Creating | OpsPhase::Running));
    let mut details =
        running.flat_map(|it| &it.status).flat_map(|it| it.components.values()).flat_map(|it| &it.progress_details);
    let detail = details.find(|it| it.object_key.strip_prefix("Pod/") == Some(pod) && !it.target_node.is_empty())?;
    Some(&detail.target_node)
}
