//! The engine's metrics, under the names that its usual exporter gives them.

use std::collections::BTreeMap;

/// The samples of one scrape. They have no type, because the exporters' names do not follow the rules for counters.
#[derive(Default)]
pub struct Metrics(BTreeMap<String, BTreeMap<String, f64>>);

impl Metrics {
    /// Characters that a name cannot hold become underscores. A sample replaces one with the same labels.
    pub fn set(&mut self, name: &str, labels: &[(&str, &str)], value: f64) {
        let name = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_").to_lowercase();
        let quoted = |text: &str| text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        let labels = Vec::from_iter(labels.iter().map(|(name, text)| format!("{name}=\"{}\"", quoted(text))));
        self.0.entry(name).or_default().insert(labels.join(","), value);
    }

    /// The samples in Prometheus' text format.
    pub fn text(&self) -> String {
        let samples = self.0.iter().flat_map(|(name, samples)| samples.iter().map(move |sample| (name, sample)));
        let line = |(name, (labels, value)): (&String, (&String, &f64))| match labels.as_str() {
            "" => format!("{name} {value}\n"),
            _ => format!("{name}{{{labels}}} {value}\n"),
        };
        samples.map(line).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_labels_cannot_add_a_sample() {
        let mut metrics = Metrics::default();
        metrics.set("up", &[], 0.0);
        metrics.set("Size.of x", &[("name", "a\"} 1\nb\\")], 1.5);
        metrics.set("up", &[], 1.0);
        assert_eq!(metrics.text(), concat!(r#"size_of_x{name="a\"} 1\nb\\"} 1.5"#, "\nup 1\n"));
    }
}
