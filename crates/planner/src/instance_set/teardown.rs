//! Stopping and deleting a set.

use ashlar_api::InstanceSet;
use k8s_openapi::api::core::v1::Pod;

use super::{Set, claims, health, scope, status};
use crate::{AnyObject, Event, Kind, deletion, pass::Pass, pods};

const ACCESSORIES: [Kind; 2] = [Kind::Service, Kind::Secret];

pub fn stop(pass: &mut Pass, set: &Set) {
    for pod in &set.pods {
        pass.delete(*pod, Some(Event::normal("Stopped", format!("deleted pod {}", pod.name()))));
    }
}

pub fn plan(pass: &mut Pass, set: &InstanceSet) {
    if deletion::leaves_orphans(pass, set) {
        deletion::orphan(
            pass,
            set,
            &scope(set),
            &[Kind::PersistentVolumeClaim, Kind::Pod, Kind::Service, Kind::Secret],
        );
        return status::report_waits(pass, set);
    }
    let mut pods: Vec<&Pod> = pods::of_set(pass, set.namespace(), set.name());
    pods.retain(|pod| pod.controller().is_none() || pod.is_owned_by(set));
    for pod in &pods {
        pass.delete(*pod, None);
        let wait = health::lingering(pass, pod);
        pass.wait(wait);
    }
    let mut is_done = pods.is_empty();
    for claim in claims::of_set(pass, set) {
        if claims::outlive_set(set) {
            is_done &= pass.set_owner(claim, None);
        } else {
            pass.delete(claim, None);
            pass.wait(deletion::terminating(claim));
            is_done = false;
        }
    }
    if is_done {
        deletion::owned(pass, set, &scope(set), &ACCESSORIES).into_iter().for_each(|object| pass.delete(object, None));
        if pass.is_settled() {
            pass.release(set);
        }
    }
    status::report_waits(pass, set);
}
