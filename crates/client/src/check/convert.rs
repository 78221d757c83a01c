//! `ashlar convert`: rewrites the Clusters and OpsRequests of KubeBlocks 0.8 and 0.9 in today's API.

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::Result;
use ashlar_api::{
    Cluster, ClusterSpec,
    legacy::{self, LegacyOpsSpec, Remark},
};
use ashlar_manifests::{self as manifest, Manifest, Source};
use ashlar_planner::Kind;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Finding, Severity, schema, steps};

/// The old fields whose values keep their place in the text under the new name.
const RENAMED: [(&str, &str); 10] = [
    ("backupSpec", "backup"),
    ("clusterDefinitionRef", "clusterDef"),
    ("clusterRef", "clusterName"),
    ("componentDefRef", "componentDef"),
    ("instanceName", "candidateName"),
    ("monitor", "disableExporter"),
    ("reconfigure", "reconfigures"),
    ("restoreSpec", "restore"),
    SHARDINGS,
    ("shardingSelector", "componentSelector"),
];
const SHARDINGS: (&str, &str) = ("shardingSpecs", "shardings");

/// What [`run`] has made of the files.
pub struct Conversion {
    /// Each file, with its new text.
    pub files: Vec<(Source, String)>,
    /// How many objects were rewritten.
    pub converted: usize,
    /// A fault is about an object that was left as it is.
    pub findings: Vec<Finding>,
}

/// By namespace and name.
type Clusters = HashMap<(String, String), ClusterSpec>;

/// Writes nothing. Fails as a whole if a file cannot be read.
pub fn run(paths: &[PathBuf]) -> Result<Conversion> {
    convert(manifest::sources(paths)?)
}

pub(super) fn convert(sources: Vec<Source>) -> Result<Conversion> {
    let mut clusters = Clusters::new();
    for source in &sources {
        for manifest in
            manifest::parse(&source.name, &source.text)?.iter().filter(|all| kind_of(all) == Some(Kind::Cluster))
        {
            if let Ok(mut cluster) = Cluster::deserialize(&manifest.body) {
                cluster.read_legacy_fields();
                clusters.insert((manifest.namespace_or_default().into(), manifest.name.clone()), cluster.spec);
            }
        }
    }
    let mut conversion = Conversion { files: Vec::new(), converted: 0, findings: Vec::new() };
    for source in sources {
        let text = manifest::rewrite(&source, &RENAMED, |manifest, written| {
            let mut changed = written.clone();
            match convert_object(manifest, &mut changed, &clusters) {
                Ok(remarks) => {
                    conversion.findings.extend(remarks.iter().map(|remark| finding(manifest, Severity::Note, remark)));
                    conversion.converted += usize::from(changed != *written);
                    *written = changed;
                }
                Err(faults) => conversion.findings.extend(faults),
            }
        })?;
        conversion.files.push((source, text));
    }
    conversion.findings.sort();
    Ok(conversion)
}

fn kind_of(manifest: &Manifest) -> Option<Kind> {
    Kind::of_manifest(&manifest.kind.api_version(), &manifest.kind.kind)
}

fn finding(manifest: &Manifest, severity: Severity, remark: &Remark) -> Finding {
    Finding::new(manifest, severity, &steps(&remark.field), &remark.message)
}

fn json(value: &impl Serialize) -> Value {
    serde_json::to_value(value).unwrap_or_default()
}

fn convert_object(manifest: &Manifest, written: &mut Value, clusters: &Clusters) -> Result<Vec<Remark>, Vec<Finding>> {
    let kind = kind_of(manifest);
    let is_old = manifest.kind.api_version() == legacy::API_VERSION && kind != Some(Kind::Rollout);
    // A Cluster that was exported from Ashlar is a `v1` with the old fields.
    let has_old_fields = || Cluster::deserialize(&manifest.body).is_ok_and(|cluster| cluster.has_legacy_fields());
    if !(is_old || (kind == Some(Kind::Cluster) && has_old_fields())) {
        return Ok(Vec::new());
    }
    // The types would drop a field that they do not know.
    let faults = schema::validate(manifest);
    if !faults.is_empty() {
        return Err(faults
            .iter()
            .map(|fault| Finding::new(manifest, Severity::Fault, &fault.path, &fault.message))
            .collect());
    }
    let unreadable = |error| vec![Finding::new(manifest, Severity::Fault, &[], &format!("it cannot be read: {error}"))];
    let (kind, mut old, new, remarks) = if kind == Some(Kind::Cluster) {
        let mut cluster = Cluster::deserialize(&manifest.body).map_err(unreadable)?;
        let old = json(&cluster.spec);
        cluster.read_legacy_fields();
        (Kind::Cluster, old, json(&cluster.spec), cluster.legacy_remarks().to_vec())
    } else {
        let old = LegacyOpsSpec::deserialize(&manifest.body["spec"]).map_err(unreadable)?;
        let cluster = clusters.get(&(manifest.namespace_or_default().into(), old.cluster().into()));
        let (new, remarks) =
            old.translate(cluster).map_err(|fault| vec![finding(manifest, Severity::Fault, &fault)])?;
        (Kind::OpsRequest, json(&old), json(&new), remarks)
    };
    let Some(object) = written.as_object_mut() else { return Ok(Vec::new()) };
    object.insert("apiVersion".into(), kind.resource().api_version.into());
    // An exported status has fields that today's API refuses.
    object.remove("status");
    let spec = object.entry("spec").or_insert(Value::Null);
    if old.get(SHARDINGS.1).is_none() {
        for fields in [&mut *spec, &mut old].into_iter().filter_map(Value::as_object_mut) {
            let shardings = fields.remove(SHARDINGS.0);
            fields.extend(shardings.map(|shardings| (SHARDINGS.1.into(), shardings)));
        }
    }
    carry_over(spec, &old, &new);
    // The older names of a request's fields are unknown today, even with no value.
    if let Some(fields) = spec.as_object_mut().filter(|_| kind == Kind::OpsRequest) {
        fields.retain(|_, value| !value.is_null());
    }
    Ok(remarks)
}

/// Makes the change from `old` to `new` in `written`. Those two have the types' defaults, which must not be written out.
fn carry_over(written: &mut Value, old: &Value, new: &Value) {
    match (written, old, new) {
        _ if old == new => {}
        (Value::Object(written), Value::Object(old), Value::Object(new)) => {
            written.retain(|key, _| new.contains_key(key) || !old.contains_key(key));
            for (key, value) in new.iter().filter(|(key, value)| old.get(*key) != Some(value)) {
                carry_over(written.entry(key).or_insert(Value::Null), old.get(key).unwrap_or(&Value::Null), value);
            }
        }
        (Value::Array(written), Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            written.iter_mut().zip(old).zip(new).for_each(|((written, old), new)| carry_over(written, old, new));
        }
        (written, ..) => *written = new.clone(),
    }
}
