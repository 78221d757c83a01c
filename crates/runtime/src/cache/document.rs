//! Objects as the API server sends them.

use std::ops::Range;

use ashlar_kinds::{Key, Kind};
use serde::{Deserialize, Deserializer, de::IgnoredAny};
use serde_json::{Value, value::RawValue};

const MANAGED_FIELDS: &str = "\"managedFields\"";
const LAST_APPLIED: &str = "\"kubectl.kubernetes.io/last-applied-configuration\"";

/// One object as JSON text, with the metadata that the store needs.
///
/// The rest is not parsed, because the store already has most of the versions that arrive.
#[derive(Clone, Default)]
pub struct Document {
    /// Empty for a cluster-wide object.
    pub namespace: String,
    pub name: String,
    /// The `resourceVersion`, or zero if that is not a number.
    pub version: u64,
    pub(crate) uid: String,
    pub(crate) has_our_label: bool,
    pub(crate) is_terminating: bool,
    /// Neither a finalizer nor a grace period would delay the object's deletion.
    pub(crate) is_deletable_at_once: bool,
    /// The JSON without `managedFields` and kubectl's last applied configuration, which are large and never read.
    pub(crate) text: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Head<'a> {
    #[serde(borrow)]
    metadata: Metadata<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata<'a> {
    namespace: Option<String>,
    name: Option<String>,
    uid: Option<String>,
    resource_version: Option<String>,
    deletion_timestamp: Option<IgnoredAny>,
    deletion_grace_period_seconds: Option<i64>,
    finalizers: Option<Vec<IgnoredAny>>,
    #[serde(borrow)]
    labels: Option<KnownKeys<'a>>,
    annotations: Option<KnownKeys<'a>>,
    managed_fields: Option<&'a RawValue>,
}

/// The one label and the one annotation that matter here.
#[derive(Deserialize)]
struct KnownKeys<'a> {
    #[serde(borrow, rename = "app.kubernetes.io/managed-by")]
    manager: Option<&'a RawValue>,
    #[serde(rename = "kubectl.kubernetes.io/last-applied-configuration")]
    last_applied: Option<&'a RawValue>,
}

impl Document {
    /// Fails if the text is not JSON, or if its metadata has the wrong types.
    pub fn parse(text: &str) -> serde_json::Result<Self> {
        let Head { metadata } = serde_json::from_str(text)?;
        let last_applied = metadata.annotations.and_then(|annotations| annotations.last_applied);
        let mut cuts = [(MANAGED_FIELDS, metadata.managed_fields), (LAST_APPLIED, last_applied)]
            .map(|(name, value)| value.and_then(|value| field(text, name, value.get())));
        cuts.sort_by_key(|cut| cut.as_ref().map(|cut| cut.start));
        let mut kept = text.to_owned();
        for cut in cuts.into_iter().flatten().rev() {
            kept.replace_range(cut, "");
        }
        let manager = metadata.labels.and_then(|labels| labels.manager).map(|value| value.get().trim_matches('"'));
        Ok(Self {
            namespace: metadata.namespace.unwrap_or_default(),
            name: metadata.name.unwrap_or_default(),
            version: metadata.resource_version.and_then(|version| version.parse().ok()).unwrap_or_default(),
            uid: metadata.uid.unwrap_or_default(),
            has_our_label: manager == Some(ashlar_api::keys::label::MANAGER),
            is_terminating: metadata.deletion_timestamp.is_some(),
            is_deletable_at_once: metadata.finalizers.is_none_or(|finalizers| finalizers.is_empty())
                && metadata.deletion_grace_period_seconds.unwrap_or(0) == 0,
            text: kept,
        })
    }

    /// Never fails. If the metadata is invalid only the name and version are kept, and the store holds a malformed
    /// object.
    pub(crate) fn of(json: &Value) -> Self {
        let text = json.to_string();
        Self::parse(&text).unwrap_or_else(|_| {
            let string = |field: &str| json["metadata"][field].as_str().unwrap_or_default().to_owned();
            let version = string("resourceVersion").parse().unwrap_or_default();
            Self { namespace: string("namespace"), name: string("name"), version, text, ..Default::default() }
        })
    }

    pub fn key(&self, kind: Kind) -> Key {
        Key::new(kind, &self.namespace, &self.name)
    }
}

impl<'de> Deserialize<'de> for Document {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::parse(<&RawValue>::deserialize(deserializer)?.get()).map_err(serde::de::Error::custom)
    }
}

/// The range of the field `name` in `text`, with one comma next to it. `value` must be a slice of `text`.
fn field(text: &str, name: &str, value: &str) -> Option<Range<usize>> {
    let offset = value.as_ptr().addr().checked_sub(text.as_ptr().addr())?;
    let before = text.get(..offset)?.trim_end().strip_suffix(':')?.trim_end().strip_suffix(name)?;
    let after = text.get(offset + value.len()..)?.trim_start();
    Some(match after.strip_prefix(',') {
        Some(rest) => before.len()..text.len() - rest.len(),
        None => before.trim_end().trim_end_matches(',').len()..offset + value.len(),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_two_large_fields_are_cut_wherever_they_stand_and_nothing_else_is() {
        let fields = format!(r#"{MANAGED_FIELDS}: [{{"é": ","}}]"#);
        let applied = format!(r#"{LAST_APPLIED}: "{{\"a\"}}""#);
        for (annotations, kept) in [
            (applied.clone(), json!({})),
            (format!(r#""a": "b", {applied}"#), json!({"a": "b"})),
            (format!(r#"{applied} , "a": "b""#), json!({"a": "b"})),
        ] {
            let annotations = format!(r#""annotations": {{{annotations}}}"#);
            for metadata in [format!("{fields}, {annotations}"), format!("{annotations}, {fields}")] {
                let text = format!(r#"{{"data": {{{fields}}}, "metadata": {{{metadata}}}}}"#);
                let expected = json!({"data": {"managedFields": [{"é": ","}]}, "metadata": {"annotations": kept}});
                assert_eq!(Document::parse(&text).unwrap().text.parse::<Value>().unwrap(), expected);
            }
        }
    }
}
