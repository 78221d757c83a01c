//! Reads the cause of a refusal from the API server's `Status`.

use ashlar_planner::{ESCALATION_REFUSED, Refusal, RefusalCause};
use kube::core::Status;

pub fn from_status(status: &Status) -> Refusal {
    Refusal::new(cause(status), &status.message)
}

fn cause(status: &Status) -> RefusalCause {
    let message = &status.message;
    let details = status.details.as_ref();
    let mut causes = details.into_iter().flat_map(|details| &details.causes);
    match status.code {
        404 if details.is_some_and(|details| details.kind == "namespaces") => RefusalCause::NamespaceMissing,
        404 | 409 => RefusalCause::Stale,
        // A patch with the UID of a deleted object is an attempt to change that field of its successor.
        422 if message.contains("metadata.uid") => RefusalCause::Stale,
        403 if causes.any(|cause| cause.reason == "NamespaceTerminating") => RefusalCause::NamespaceTerminating,
        // Only the text tells these two from the refusal of a quota or an admission policy.
        403 if message.contains(ESCALATION_REFUSED) => RefusalCause::Escalation,
        403 if message.contains("is forbidden: User ") && message.contains(" cannot ") => RefusalCause::NotAuthorized,
        _ => RefusalCause::Other,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_answer_of_the_api_server_has_its_cause() {
        let terminating = json!({"causes": [{"reason": "NamespaceTerminating", "field": "metadata.namespace"}]});
        let denied = r#"pods is forbidden: User "ashlar" cannot create resource "pods""#;
        let escalated = format!(r#"rolebindings "a" is forbidden: user "ashlar" {ESCALATION_REFUSED}"#);
        for (code, message, details, expected) in [
            (404, "", json!({"kind": "namespaces", "name": "a"}), RefusalCause::NamespaceMissing),
            (404, "", json!({"kind": "pods", "name": "namespaces"}), RefusalCause::Stale),
            (409, "", json!(null), RefusalCause::Stale),
            (422, "metadata.uid: field is immutable", json!(null), RefusalCause::Stale),
            (422, "spec.replicas: must be positive", json!(null), RefusalCause::Other),
            (403, "", terminating, RefusalCause::NamespaceTerminating),
            (403, denied, json!(null), RefusalCause::NotAuthorized),
            (403, escalated.as_str(), json!(null), RefusalCause::Escalation),
            (403, "exceeded quota", json!({"kind": "pods"}), RefusalCause::Other),
            (500, denied, json!(null), RefusalCause::Other),
        ] {
            let status = json!({"code": code, "message": message, "details": details});
            assert_eq!(cause(&serde_json::from_value(status).unwrap()), expected, "{code} {message}");
        }
    }
}
