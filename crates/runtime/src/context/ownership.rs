//! Whether an object that exists is ours to write.

use ashlar_api::{
    Reason, Wait,
    keys::{finalizer, label},
};
use ashlar_kinds::AnyObject;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;

use super::Context;

impl Context<'_> {
    /// Succeeds if `owner` may write to `live`. An object that has our label and no owner is adopted.
    pub fn check_ownership(&self, live: &dyn AnyObject, owner: Option<&OwnerReference>) -> Result<(), Wait> {
        if live.is_terminating() {
            return Err(terminating(live));
        }
        let taken = |message: String| {
            let remedy = format!("Delete it, or give the {} another name.", self.named_after);
            Err(live.key().wait(Reason::NameTaken, message).with_remedy(remedy))
        };
        match (live.controller(), owner) {
            (Some(holder), Some(owner)) if holder.uid == owner.uid => Ok(()),
            (Some(holder), Some(owner)) if holder.kind == owner.kind && holder.name == owner.name => {
                let message = format!("it belongs to an earlier {} of the same name, and goes with it", holder.kind);
                Err(live.key().wait(Reason::Terminating, message))
            }
            (Some(holder), _) => taken(format!("it belongs to {} {}", holder.kind, holder.name)),
            (None, _) if live.label(label::MANAGED_BY) == label::MANAGER => Ok(()),
            (None, _) => taken("it exists already, and the operator did not make it".into()),
        }
    }
}

/// The wait for an object's deletion to end. It names the finalizers of other controllers that delay it.
pub fn terminating(object: &dyn AnyObject) -> Wait {
    let finalizers = object.metadata().finalizers.iter().flatten().map(String::as_str);
    let others =
        finalizers.filter(|name| !finalizer::ALL.contains(name) && !["orphan", "foregroundDeletion"].contains(name));
    let (built_in, foreign): (Vec<&str>, Vec<&str>) = others.partition(|name| name.contains("kubernetes.io/"));
    let held_by = |names: &[&str]| format!("it is being deleted, and held by {}", names.join(", "));
    if !foreign.is_empty() && object.is_terminating() {
        object
            .key()
            .wait(Reason::ForeignFinalizer, held_by(&foreign))
            .with_remedy("Check the controller that set it. If that is gone, remove the finalizer.")
    } else if !built_in.is_empty() {
        object.key().wait(Reason::Terminating, held_by(&built_in))
    } else {
        object.key().wait(Reason::Terminating, "it is being deleted")
    }
}
