//! Which manifests the API server would accept, and what is wrong with the others.

use std::any::Any;
use std::collections::HashMap;

use ashlar_api::{Cluster, database, topology};
use ashlar_manifests::Manifest;
use ashlar_model::Server;
use ashlar_planner::{Key, Kind, pod_count};
use serde_json::Value;

use super::{Finding, Severity, schema};

/// An object that the API server would accept.
pub struct Object<'a> {
    pub key: Key,
    /// The manifests for this object that a later one replaces.
    pub replaced: Vec<&'a Manifest>,
    pub manifest: &'a Manifest,
    /// How many pods a Cluster asks for.
    pub pods: u64,
}

impl<'a> Object<'a> {
    /// In the order in which they are applied.
    pub fn manifests(&self) -> impl Iterator<Item = &'a Manifest> {
        self.replaced.iter().copied().chain([self.manifest])
    }
}

/// Returns the accepted objects in the order of the input. `server` holds the objects that exist already.
pub fn validate<'a>(manifests: &'a [Manifest], server: &Server) -> (Vec<Object<'a>>, Vec<Finding>) {
    let mut objects: Vec<Object> = Vec::new();
    let mut positions = HashMap::<Key, usize>::new();
    let mut findings = Vec::new();
    for manifest in manifests {
        let Some(object) = read(manifest, &mut findings) else { continue };
        let earlier = positions.get(&object.key).and_then(|position| objects.get_mut(*position));
        let old = earlier.as_ref().map(|earlier| &earlier.manifest.body).or(server.get(&object.key));
        if let Some(field) = old.and_then(|old| immutable_change(object.key.kind, &old["spec"], &manifest.body["spec"]))
        {
            let path: Vec<String> = ["spec"].into_iter().chain(field.split('.')).map(Into::into).collect();
            findings.push(Finding::new(manifest, Severity::Fault, &path, "it cannot be changed"));
        } else if let Some(earlier) = earlier {
            if earlier.manifest.body != manifest.body {
                let message = format!("{} replaces it", manifest.origin);
                findings.push(Finding::new(earlier.manifest, Severity::Note, &[], &message));
            }
            earlier.replaced.push(earlier.manifest);
            earlier.manifest = manifest;
            earlier.pods = object.pods;
        } else {
            positions.insert(object.key.clone(), objects.len());
            objects.push(object);
        }
    }
    (objects, findings)
}

/// The first field of the spec that differs, and that the API server lets nobody change.
fn immutable_change(kind: Kind, old: &Value, new: &Value) -> Option<String> {
    let name = kind.to_string();
    if kind.is_topology() {
        return topology::immutable_change(&name, old, new).map(Into::into);
    }
    database::immutable_fields(&name).iter().find(|field| old[**field] != new[**field]).map(|field| field.to_string())
}

/// None for a manifest that is faulty, or that the model has no use for.
fn read<'a>(manifest: &'a Manifest, findings: &mut Vec<Finding>) -> Option<Object<'a>> {
    let mut faults = schema::validate(manifest);
    faults.extend(schema::key_faults(manifest));
    findings.extend(faults.iter().map(|fault| Finding::new(manifest, Severity::Fault, &fault.path, &fault.message)));
    if !faults.is_empty() {
        return None;
    }
    let key = ashlar_model::key_of(&manifest.body)?;
    let mut body = manifest.body.clone();
    if key.kind == Kind::RabbitmqCluster {
        topology::RabbitmqCluster::fill_defaults(&mut body);
    }
    match key.kind.parse(body) {
        Ok(_) if key.kind == Kind::Pod => None,
        Ok(typed) => {
            let pods = (&*typed as &dyn Any).downcast_ref::<Cluster>().cloned().map_or(0, |mut cluster| {
                cluster.read_legacy_fields();
                pod_count(&cluster.spec)
            });
            Some(Object { key, replaced: Vec::new(), manifest, pods })
        }
        Err(error) => {
            // Ashlar's types do not decide whether an object of another project's kind is valid.
            let severity = if ashlar_planner::is_served(key.kind) { Severity::Fault } else { Severity::Note };
            findings.push(Finding::new(manifest, severity, &[], &format!("it cannot be read: {error}")));
            None
        }
    }
}
