//! The node on which an OpsRequest wants a rebuilt pod.

use ashlar_api::{
    InstanceSet,
    keys::label,
    operations::{OpsPhase, OpsRequest, OpsType},
};
use ashlar_kinds::AnyObject;
use ashlar_runtime::Context;
use ashlar_shared::index;

/// The node that a running RebuildInstance request has chosen for this pod, if any.
pub fn target_node<'a>(ctx: &Context<'a>, set: &InstanceSet, pod: &str) -> Option<&'a str> {
    let requests = ctx.list::<OpsRequest>(&index::cluster(set.namespace(), set.label(label::INSTANCE)));
    let rebuilds = requests.into_iter().filter(|request| request.spec.r#type == OpsType::RebuildInstance);
    let running = rebuilds.filter(|request| matches!(request.phase(), OpsPhase::Creating | OpsPhase::Running));
    let mut details = running
        .flat_map(|request| &request.status)
        .flat_map(|status| status.components.values())
        .flat_map(|component| &component.progress_details);
    let detail =
        details.find(|detail| detail.object_key.strip_prefix("Pod/") == Some(pod) && !detail.target_node.is_empty())?;
    Some(&detail.target_node)
}
