//! Detects that a GitOps tool applies an object, and so may undo an edit that the operator makes to it.

use ashlar_kinds::AnyObject;

/// The labels and annotations by which each tool tracks its objects.
const TRACKING_KEYS: [(&str, &str); 4] = [
    ("argocd.argoproj.io/instance", "Argo CD"),
    ("argocd.argoproj.io/tracking-id", "Argo CD"),
    ("helm.toolkit.fluxcd.io/name", "Flux"),
    ("kustomize.toolkit.fluxcd.io/name", "Flux"),
];

/// The name of the GitOps tool that applies the object, if any.
pub fn tool(object: &dyn AnyObject) -> Option<&'static str> {
    TRACKING_KEYS
        .iter()
        .find(|(key, _)| !object.label(key).is_empty() || object.annotation(key).is_some())
        .map(|(_, tool)| *tool)
}

/// The warning for a user whose change the tool may undo.
pub fn notice(tool: &str) -> String {
    format!("{tool} applies this Cluster, and may undo the change; make it in the repository too")
}
