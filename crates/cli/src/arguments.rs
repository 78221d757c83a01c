//! Accepts the command line as users of kubectl type it.

use std::env;
use std::ffi::OsString;
use std::path::Path;

const LEADING: [&str; 4] = ["-n", "--namespace", "--context", "--kubeconfig"];

/// kubectl runs `kubectl-ashlar` for `kubectl ashlar`.
pub fn is_plugin() -> bool {
    let program = env::args_os().next().unwrap_or_default();
    Path::new(&program).file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"kubectl-"))
}

/// Moves the command in front of flags such as `--namespace`, which kubectl also accepts before a command.
pub fn with_command_first(mut words: Vec<OsString>) -> Vec<OsString> {
    let mut index = 1;
    while let Some(word) = words.get(index).and_then(|word| word.to_str()) {
        match LEADING.iter().find_map(|flag| word.strip_prefix(flag)) {
            Some("") => index += 2,
            Some(_) => index += 1,
            None => {
                words[1..=index].rotate_right(1);
                break;
            }
        }
    }
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_may_come_before_the_command() {
        for (typed, meant) in [
            ("a -n shop --context=b connect pg -- -n", "a connect -n shop --context=b pg -- -n"),
            ("a list -n shop", "a list -n shop"),
            ("a -n", "a -n"),
        ] {
            assert_eq!(with_command_first(typed.split(' ').map(Into::into).collect()).join(" ".as_ref()), meant);
        }
    }
}
