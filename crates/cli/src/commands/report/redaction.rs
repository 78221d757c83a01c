//! Masks secrets in objects and logs: the values of Secrets, and any value whose name suggests a secret.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use regex::Regex;
use serde_json::Value;

const MASK: &str = "********";
const SENSITIVE_WORDS: &str =
    "pass(?:word|wd|phrase)?|pwd|secret|token|cookie|credentials?|seed|masterauth|(?:access|api|private)[_.-]?key";
/// These fields hold whole objects as text, and are removed.
const EMBEDDED_OBJECTS: [&str; 3] =
    ["kubectl.kubernetes.io/last-applied-configuration", "kubeblocks.io/cluster-snapshot", "managedFields"];
/// Keys of a Secret whose values are ordinary words.
const HARMLESS: [&str; 6] = ["username", "host", "port", "type", "provider", "ca.crt"];

static SENSITIVE_NAME: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(&format!("(?i)(?:{SENSITIVE_WORDS})$")).expect("a constant"));
/// Patterns of secrets in text. The first group of a match is kept, and the rest is masked.
static PATTERNS: LazyLock<[Regex; 4]> = LazyLock::new(|| {
    [
        format!(r#"(?i)((?:{SENSITIVE_WORDS})["']?[ \t]*[=:][ \t]*)[^\r\n]+"#),
        r"(?im)(^[ \t]*(?:requirepass|masterauth|sentinel auth-pass|user \S+ on)[ \t]+)[^\r\n]+".into(),
        r"(?i)((?:password|identified (?:with \S+ )?by) +E?)'[^\r\n]*".into(),
        r"(://[^/\s:@]*:)[^/\s@]+".into(),
    ]
    .map(|pattern| Regex::new(&pattern).expect("a constant"))
});

#[derive(Default)]
pub struct Redaction {
    /// The longest first, so that a secret which contains another is masked whole.
    known: BTreeSet<(std::cmp::Reverse<usize>, String)>,
}

fn has_sensitive_name(object: &Value) -> bool {
    ["name", "key"].iter().any(|field| object[field].as_str().is_some_and(|name| SENSITIVE_NAME.is_match(name)))
}

impl Redaction {
    /// Remembers a secret in each form in which a program may print it.
    pub fn learn(&mut self, key: &str, value: &[u8]) {
        let text = String::from_utf8_lossy(value).trim().to_owned();
        if !text.is_empty() && !HARMLESS.contains(&key) {
            let quoted = Value::from(text.as_str()).to_string();
            let forms = [
                BASE64_STANDARD.encode(value),
                utf8_percent_encode(&text, NON_ALPHANUMERIC).to_string(),
                quoted[1..quoted.len() - 1].into(),
                text,
            ];
            self.known.extend(forms.map(|form| (std::cmp::Reverse(form.len()), form)));
        }
    }

    /// A password that was written into a spec may turn up in a log too.
    pub fn learn_from(&mut self, object: &Value) {
        if let Some(value) =
            object["value"].as_str().filter(|value| has_sensitive_name(object) && !value.starts_with(['$', '/']))
        {
            self.learn("", value.as_bytes());
        }
        let fields = object.as_object().into_iter().flat_map(|fields| fields.values());
        fields.chain(object.as_array().into_iter().flatten()).for_each(|inner| self.learn_from(inner));
    }

    pub fn text(&self, text: &str) -> String {
        let text = self.known.iter().fold(text.to_owned(), |text, (_, secret)| text.replace(secret, MASK));
        PATTERNS.iter().fold(text, |text, pattern| pattern.replace_all(&text, format!("${{1}}{MASK}")).into_owned())
    }

    pub fn object(&self, value: &mut Value) {
        match value {
            Value::String(text) => *text = self.text(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.object(item)),
            Value::Object(fields) => {
                fields.retain(|name, _| !EMBEDDED_OBJECTS.contains(&name.as_str()));
                for (name, inner) in fields {
                    // `password: Required` in a definition asks for a password, and is not one.
                    let is_secret =
                        |text: &str| SENSITIVE_NAME.is_match(name) && !["Required", "Optional"].contains(&text);
                    let place = if SENSITIVE_NAME.is_match(name) && inner["value"].is_string() {
                        &mut inner["value"]
                    } else {
                        inner
                    };
                    if place.as_str().is_some_and(is_secret) { *place = MASK.into() } else { self.object(place) }
                }
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn secrets_are_masked_in_every_place_and_form_and_the_rest_is_kept() {
        let mut object = json!({
            "env": [{"name": "DB_PASSWORD", "value": "hunter1"}, {"name": "MODE", "value": "fast"}],
            "passwordConfig": {"seed": "hunter2", "length": 24},
            "credential": {"password": {"value": "hunter3"}},
            "data": {"a.conf": "port 1\nrequirepass hunter4\nadmin.token = hunter5\n", "url": "amqp://me:hunter6@host/"},
            "log": "hunter1 hunter%227 aHVudGVyIjc= hunter\\\"7 postgres\nALTER ROLE a PASSWORD 'hunter8'",
            "annotations": {"kubeblocks.io/cluster-snapshot": "hunter9"},
        });
        let mut redaction = Redaction::default();
        redaction.learn("password", b"hunter\"7");
        redaction.learn("username", b"postgres");
        redaction.learn_from(&object);
        redaction.object(&mut object);
        let text = object.to_string();
        assert!(!text.contains("hunter") && !text.contains("aHVu"), "{text}");
        assert!(
            ["fast", "24", "port 1", "@host/", "postgres", "ALTER ROLE a"].iter().all(|kept| text.contains(kept)),
            "{text}"
        );
    }
}
