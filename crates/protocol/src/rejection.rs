//! The answer to a line that its receiver does not understand.

use std::fmt;

use serde::{Deserialize, Serialize};

const MAX_TYPE_LENGTH: usize = 32;

/// Names a rejected message by its type alone. The rest of the line may hold a secret, and so may the parser's error,
/// which quotes the line.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Rejection {
    message_type: String,
}

impl Rejection {
    pub fn of(line: &[u8]) -> Self {
        #[derive(Deserialize)]
        struct Envelope {
            r#type: String,
        }
        match serde_json::from_slice(line) {
            Ok(Envelope { r#type }) if is_type_name(&r#type) => Self { message_type: r#type },
            _ => Self::default(),
        }
    }
}

fn is_type_name(text: &str) -> bool {
    (1..=MAX_TYPE_LENGTH).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphabetic())
}

/// Describes the rejected message, as the object of a sentence.
impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A rejection that the other side has sent can hold any text.
        if is_type_name(&self.message_type) {
            write!(f, "a message of type {}", self.message_type)
        } else {
            f.write_str("a malformed message")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rejection_holds_nothing_of_a_line_but_its_type() {
        let rejection = Rejection::of(br#"{"type":"configure","credentials":"hunter2"}"#);
        assert_eq!(serde_json::to_string(&rejection).unwrap(), r#"{"messageType":"configure"}"#);
        assert_eq!(rejection.to_string(), "a message of type configure");
        for line in [r#"{"type":"password=hunter2"}"#, r#"{"type":1}"#, r#"{"hunter2":1}"#, "hunter2", ""] {
            assert_eq!(Rejection::of(line.as_bytes()), Rejection::default(), "{line}");
        }
    }

    #[test]
    fn a_received_rejection_cannot_add_a_line_to_the_log() {
        let rejection: Rejection = serde_json::from_str(r#"{"messageType":"a\nb"}"#).unwrap();
        assert_eq!(rejection.to_string(), "a malformed message");
    }
}
