//! Turns the API server's errors into messages for users.

use anyhow::anyhow;

/// The API server's message, without the Go internals that the server wraps it in.
pub fn explain(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => anyhow!(simplify(&status.message)),
        other => anyhow::Error::new(other).context("cannot reach the API server"),
    }
}

fn simplify(message: &str) -> String {
    let Some((_, errors)) =
        message.strip_prefix("failed to create typed patch object").and_then(|rest| rest.split_once("): "))
    else {
        return message.to_owned();
    };
    let errors = errors.lines().map(str::trim).filter(|line| *line != "errors:").map(|line| {
        let line = line.trim_start_matches('.').replace("field not declared in schema", "unknown field");
        // What follows "got" is the value, which may be a password.
        match line.split_once(", got ") {
            Some((start, _)) if start.ends_with("expected string") => format!("{start}; put the value in quotes"),
            Some((start, _)) => start.to_owned(),
            None => line,
        }
    });
    errors.collect::<Vec<_>>().join("; ")
}

#[cfg(test)]
mod tests {
    use super::simplify;

    #[test]
    fn schema_errors_lose_their_wrapping_and_their_values() {
        let message = "failed to create typed patch object (default/a; /v1, Kind=Secret): errors:\n  \
            .stringData.password: expected string, got &value.valueUnstructured{Value:123456}\n  \
            .tipe: field not declared in schema";
        assert_eq!(
            simplify(message),
            "stringData.password: expected string; put the value in quotes; tipe: unknown field"
        );
        assert_eq!(simplify("name: Invalid value"), "name: Invalid value");
    }
}
