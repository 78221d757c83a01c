//! Figures, and their medians over the runs.

use std::fmt;

/// The figures of all runs of one workload. It is displayed as a Markdown table.
#[derive(Default)]
pub struct Report(Vec<Row>);

struct Row {
    subject: String,
    figure: String,
    runs: Vec<f64>,
}

impl Report {
    pub fn add(&mut self, subject: impl fmt::Display, figure: &str, value: f64) {
        let subject = subject.to_string();
        eprintln!("  {subject}: {figure}: {value:.3}");
        match self.0.iter_mut().find(|row| row.subject == subject && row.figure == figure) {
            Some(row) => row.runs.push(value),
            None => self.0.push(Row { subject, figure: figure.into(), runs: vec![value] }),
        }
    }
}

/// Returns zero if there are no values.
pub fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let at = |index: usize| sorted.get(index).copied().unwrap_or_default();
    (at(sorted.len().saturating_sub(1) / 2) + at(sorted.len() / 2)) / 2.0
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "| Of | Figure | Median | Runs |\n|---|---|---|---|")?;
        for Row { subject, figure, runs } in &self.0 {
            let each: Vec<String> = runs.iter().map(|value| format!("{value:.3}")).collect();
            writeln!(f, "| {subject} | {figure} | {:.3} | {} |", median(runs), each.join(", "))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_median_is_the_middle_value_or_lies_between_two() {
        assert_eq!([&[9.0, 1.0, 2.0][..], &[4.0, 1.0], &[]].map(super::median), [2.0, 2.5, 0.0]);
    }
}
