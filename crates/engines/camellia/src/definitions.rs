//! The definitions.

pub fn manifests() -> Vec<&'static str> {
    vec![include_str!("definitions.yaml")]
}
