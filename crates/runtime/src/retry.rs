//! How long to wait before a failed request is repeated.

use jiff::SignedDuration;

const LONGEST_DELAY: SignedDuration = SignedDuration::from_secs(15);

/// After this many failures in a row, which take about two minutes, the longest delay doubles.
const LASTING_FAILURES: u32 = 12;

/// The delay after `failures` failures in a row. It doubles from `first` up to 15 s, and is 30 s once they have lasted.
pub fn back_off(first: SignedDuration, failures: u32) -> SignedDuration {
    let longest = if failures > LASTING_FAILURES { LONGEST_DELAY * 2 } else { LONGEST_DELAY };
    longest.min(first * (1 << failures.saturating_sub(1).min(16)))
}
