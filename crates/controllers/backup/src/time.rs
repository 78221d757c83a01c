//! Times and durations in the form that a status stores.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

/// Rounds down, because the API stores whole seconds.
pub fn floor_to_second(time: Timestamp) -> Option<Time> {
    Timestamp::from_second(time.as_second()).ok().map(Time)
}

/// Rounds up, for a time that must not be reported as earlier than it was.
pub fn ceil_to_second(time: Timestamp) -> Option<Time> {
    Timestamp::from_second(time.as_second() + i64::from(time.subsec_nanosecond() > 0)).ok().map(Time)
}

/// The elapsed time as a status shows it, such as `42s`.
pub fn duration(start: &Option<Time>, end: Timestamp) -> String {
    start.as_ref().map(|start| format!("{}s", (end.as_second() - start.0.as_second()).max(0))).unwrap_or_default()
}
