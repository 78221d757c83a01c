//! Turns the API server's errors into messages for users.

use anyhow::anyhow;

/// The server's own words, without the Go internals that it puts around them.
pub fn explain(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => anyhow!(plain_words(&status.message)),
        other => anyhow::Error::new(other).context("cannot reach the API server"),
    }
}

fn plain_words(message: &str) -> String {
    let Some((_, faults)) =
        message.strip_prefix("failed to create typed patch object").and_then(|rest| rest.split_once("): "))
    else {
        return message.to_owned();
    };
    let faults = faults.lines().map(str::trim).filter(|line| *line != "errors:").map(|line| {
        let line = line.trim_start_matches('.').replace("field not declared in schema", "unknown field");
        // What follows "got" is the value, which may be a password.
        match line.split_once(", got ") {
            Some((start, _)) if start.ends_with("expected string") => format!("{start}; put the value in quotes"),
            Some((start, _)) => start.to_owned(),
            None => line,
        }
    });
    faults.collect::<Vec<_>>().join("; ")
}

#[cfg(test)]
mod tests {
    use super::plain_words;

    #[test]
    fn schema_faults_lose_their_wrapping_and_their_values() {
        let message = "failed to create typed patch object (default/a; /v1, Kind=Secret): errors:\n  \
            .stringData.password: expected string, got &value.valueUnstructured{Value:123456}\n  \
            .tipe: field not declared in schema";
        assert_eq!(
            plain_words(message),
            "stringData.password: expected string; put the value in quotes; tipe: unknown field"
        );
        assert_eq!(plain_words("name: Invalid value"), "name: Invalid value");
    }
}
