//! The two sizes of a test. The short size fits into CI, and the full size gives the figures in the manual.

use std::env;

/// Whether `ASHLAR_TEST_FULL` asks for the full size. A test checks its speed only then, because CI's machine is busy.
pub fn is_full_size() -> bool {
    env::var_os("ASHLAR_TEST_FULL").is_some()
}

/// Chooses a number of rounds, objects or seconds.
pub fn size<T>(short: T, full: T) -> T {
    if is_full_size() { full } else { short }
}
