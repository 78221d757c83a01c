//! How long to wait before a failed request is repeated.

use jiff::SignedDuration;

const LONGEST_DELAY: SignedDuration = SignedDuration::from_secs(15);

/// After so many failures in a row, which take about two minutes, the delay is twice as long.
const LASTING_FAILURES: u32 = 12;

/// The delay after so many failures in a row. It doubles from `first`, up to a limit.
pub fn back_off(first: SignedDuration, failures: u32) -> SignedDuration {
    let longest = if failures > LASTING_FAILURES { LONGEST_DELAY * 2 } else { LONGEST_DELAY };
    longest.min(first * (1 << failures.saturating_sub(1).min(16)))
}
