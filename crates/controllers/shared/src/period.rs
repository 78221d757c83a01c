//! Parses periods, such as `7d` or `1y6mo`.

use jiff::SignedDuration;

const HOUR: i64 = 3600;
const DAY: i64 = 24 * HOUR;
const UNITS: [(&str, i64); 7] =
    [("y", 365 * DAY), ("mo", 30 * DAY), ("w", 7 * DAY), ("d", DAY), ("h", HOUR), ("m", 60), ("s", 1)];
const LONGEST: i64 = 1000 * 365 * DAY;

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("the period {0:?} is not one such as 30m, 12h, 7d, 2w, 6mo or 1y6mo")]
pub struct InvalidPeriod(String);

/// Returns None for an empty or zero period, which means for ever.
pub fn parse(text: &str) -> Result<Option<SignedDuration>, InvalidPeriod> {
    let fault = || InvalidPeriod(text.into());
    let compact = text.replace(char::is_whitespace, "");
    let mut rest = compact.as_str();
    let mut seconds = 0_i64;
    while !rest.is_empty() && compact != "0" {
        let (count, tail) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit()).ok_or_else(fault)?);
        let (unit, remainder) = tail.split_at(tail.find(|c: char| c.is_ascii_digit()).unwrap_or(tail.len()));
        rest = remainder;
        // `M` is refused: a user who means six months by 6M would lose the backup after six minutes.
        let (_, size) =
            UNITS.iter().find(|(name, _)| unit != "M" && name.eq_ignore_ascii_case(unit)).ok_or_else(fault)?;
        seconds = seconds.saturating_add(count.parse::<i64>().map_err(|_| fault())?.saturating_mul(*size));
    }
    Ok((seconds > 0).then(|| SignedDuration::from_secs(seconds.min(LONGEST))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_a_period_are_equal_and_ambiguous_ones_are_refused() {
        let seconds = |text| parse(text).map(|period| period.map(|period| period.as_secs()));
        for text in ["1d12h", "36h", " 1D 12H ", "2160m"] {
            assert_eq!(seconds(text), Ok(Some(36 * HOUR)), "{text}");
        }
        assert_eq!(["", "0", "0d", "1y6mo"].map(seconds), [Ok(None), Ok(None), Ok(None), Ok(Some(545 * DAY))]);
        for text in ["7", "d", "6M", "-1d", "1.5d", "7 days", "７d", "99999999999999999999d"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
