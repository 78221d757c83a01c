//! An object as the API server sends it. It stays text, since most that arrive are known already.

use std::ops::Range;

use ashlar_kinds::{Key, Kind};
use serde::{Deserialize, Deserializer, de::IgnoredAny};
use serde_json::{Value, value::RawValue};

const MANAGED_FIELDS: &str = "\"managedFields\"";
const LAST_APPLIED: &str = "\"kubectl.kubernetes.io/last-applied-configuration\"";

#[derive(Clone, Default)]
pub struct Document {
    pub namespace: String,
    pub name: String,
    pub version: u64,
    pub(crate) uid: String,
    pub(crate) has_our_label: bool,
    pub(crate) is_terminating: bool,
    /// Neither a finalizer nor a grace period keeps it.
    pub(crate) is_free: bool,
    /// Without the two large fields that no planner reads.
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
    labels: Option<Marks<'a>>,
    annotations: Option<Marks<'a>>,
    managed_fields: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Marks<'a> {
    #[serde(borrow, rename = "app.kubernetes.io/managed-by")]
    manager: Option<&'a RawValue>,
    #[serde(rename = "kubectl.kubernetes.io/last-applied-configuration")]
    last_applied: Option<&'a RawValue>,
}

impl Document {
    pub fn parse(text: &str) -> serde_json::Result<Self> {
        let Head { metadata } = serde_json::from_str(text)?;
        let last_applied = metadata.annotations.and_then(|it| it.last_applied);
        let mut cuts = [(MANAGED_FIELDS, metadata.managed_fields), (LAST_APPLIED, last_applied)]
            .map(|(name, value)| value.and_then(|value| field(text, name, value.get())));
        cuts.sort_by_key(|cut| cut.as_ref().map(|cut| cut.start));
        let mut kept = text.to_owned();
        cuts.into_iter().flatten().rev().for_each(|cut| kept.replace_range(cut, ""));
        let manager = metadata.labels.and_then(|it| it.manager).map(|it| it.get().trim_matches('"'));
        Ok(Self {
            namespace: metadata.namespace.unwrap_or_default(),
            name: metadata.name.unwrap_or_default(),
            version: metadata.resource_version.and_then(|it| it.parse().ok()).unwrap_or_default(),
            uid: metadata.uid.unwrap_or_default(),
            has_our_label: manager == Some(ashlar_api::keys::label::MANAGER),
            is_terminating: metadata.deletion_timestamp.is_some(),
            is_free: metadata.finalizers.is_none_or(|it| it.is_empty())
                && metadata.deletion_grace_period_seconds.unwrap_or(0) == 0,
            text: kept,
        })
    }

    /// Metadata that no API server would accept leaves only what names the object, which then reads as malformed.
    pub(crate) fn of(json: &Value) -> Self {
        let text = json.to_string();
        Self::parse(&text).unwrap_or_else(|_| {
            let word = |field: &str| json["metadata"][field].as_str().unwrap_or_default().to_owned();
            let version = word("resourceVersion").parse().unwrap_or_default();
            Self { namespace: word("namespace"), name: word("name"), version, text, ..Default::default() }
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

/// Where the field with this `value`, a part of `text`, stands. One comma beside it belongs to it.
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
