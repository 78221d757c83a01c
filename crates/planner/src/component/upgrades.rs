//! Which definitions and versions an engine's data can go to.

use std::collections::BTreeMap;

use ashlar_api::{
    Wait,
    keys::{annotation, label},
};
use k8s_openapi::api::core::v1::Pod;

use super::{Subject, workload};
use crate::{AnyObject, pass::Pass, pods};

type Paths = BTreeMap<String, Vec<String>>;

pub fn paths(definition: &dyn AnyObject) -> Result<Option<Paths>, String> {
    let paths = definition.annotation(annotation::UPGRADE_PATHS).map(serde_json::from_str).transpose();
    paths.map_err(|error| format!("the annotation {} cannot be read: {error}", annotation::UPGRADE_PATHS))
}

/// The last version that all pods ran. None while no pod has ever served, or if there are no paths.
pub fn proven<'a>(pass: &Pass, subject: &Subject<'a>) -> Option<&'a str> {
    let set = subject.set.filter(|_| subject.definition.annotation(annotation::UPGRADE_PATHS).is_some())?;
    let (current, recorded) = (set.annotation(label::SERVICE_VERSION), set.annotation(annotation::PROVEN_VERSION));
    let is_everywhere = |version: &&str| {
        let pods = pods::of_set(pass, subject.namespace(), subject.name());
        let runs_it =
            |pod: &&Pod| pods::is_ready(pod) && pod.label(label::SERVICE_VERSION) == version.replace('+', "_");
        pods.len() >= subject.instances.len() && pods.iter().all(runs_it)
    };
    match recorded {
        None => current.filter(|_| subject.has_members()),
        _ if recorded == current => recorded,
        _ => current.filter(is_everywhere).or(recorded),
    }
}

/// A built-in engine and an add-on may share their names, but neither knows what the other keeps on a volume.
pub fn check_side(subject: &Subject) -> Result<(), Wait> {
    let side = |spec| if pods::has_driver(spec) { "a built-in engine" } else { "an add-on" };
    let has_data = subject.has_members() || subject.object.annotation(annotation::ADOPTED).is_some();
    let running = subject.set.filter(|_| has_data).and_then(|set| set.spec.template.spec.as_ref());
    let (wanted, name) = (side(&subject.defined.runtime), subject.definition.name());
    running.map(side).filter(|running| *running != wanted).map_or(Ok(()), |running| {
        let wait = subject.invalid(format!("it runs on {running}, and the definition {name} is that of {wanted}"));
        Err(wait
            .with_remedy("Put back the definition that it ran on. To change sides, copy the data to a new Cluster."))
    })
}

/// What runs already is never refused. The way back to the proven version is open, so a failed upgrade can be taken back.
pub fn check(pass: &Pass, subject: &Subject) -> Result<(), Wait> {
    let (Some(proven), Ok(Some(paths))) = (proven(pass, subject), paths(subject.definition)) else { return Ok(()) };
    let series = |version: &str| {
        let is_its =
            |name: &&String| version.strip_prefix(*name).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
        paths.keys().find(is_its)
    };
    let pinned = subject
        .set
        .iter()
        .flat_map(|set| &set.spec.instances)
        .filter_map(|it| it.variation.labels.get(label::SERVICE_VERSION));
    let mut running = vec![proven];
    running
        .extend(pinned.map(String::as_str).chain(subject.set.and_then(|set| set.annotation(label::SERVICE_VERSION))));
    let varied = subject.settings.instances.iter().map(|it| it.service_version.as_str()).filter(|it| !it.is_empty());
    for target in varied.chain([workload::version(subject)]) {
        let Some(wanted) = series(target).filter(|_| running.iter().all(|from| series(from) != series(target))) else {
            continue;
        };
        let mut steps = running.iter().filter_map(|from| Some((from, paths.get(series(from)?)?)));
        if let Some((from, next)) = steps.find(|(_, next)| !next.contains(wanted)) {
            let choices = if next.is_empty() {
                "Stay in its series.".into()
            } else {
                format!("From there it can go to {}.", next.join(", "))
            };
            let wait = subject.invalid(format!("it cannot go from version {from} to {target}"));
            return Err(wait.with_remedy(choices).at("serviceVersion"));
        }
    }
    Ok(())
}
