//! Periods of retention, such as `7d` or `1y6mo`.

use jiff::SignedDuration;

const HOUR: i64 = 3600;
const DAY: i64 = 24 * HOUR;
const UNITS: [(&str, i64); 7] =
    [("y", 365 * DAY), ("mo", 30 * DAY), ("w", 7 * DAY), ("d", DAY), ("h", HOUR), ("m", 60), ("s", 1)];
const LONGEST: i64 = 1000 * 365 * DAY;

/// None means for ever.
pub fn parse(text: &str) -> Result<Option<SignedDuration>, String> {
    let fault = || format!("the period {text:?} is not one such as 30m, 12h, 7d, 2w, 6mo or 1y6mo");
    let compact = text.replace(char::is_whitespace, "");
    let mut rest = compact.as_str();
    let mut seconds = 0_i64;
    while !rest.is_empty() && compact != "0" {
        let (count, tail) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit()).ok_or_else(fault)?);
        let unit;
        (unit, rest) = tail.split_at(tail.find(|c: char| c.is_ascii_digit()).unwrap_or(tail.len()));
        // Whoever writes 6M may mean months, and would lose the backup in six minutes.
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
    fn a_period_means_the_same_however_it_is_typed_and_a_doubtful_one_is_refused() {
        let seconds = |text| parse(text).map(|period| period.map(|it| it.as_secs()));
        for text in ["1d12h", "36h", " 1D 12H ", "2160m"] {
            assert_eq!(seconds(text), Ok(Some(36 * HOUR)), "{text}");
        }
        assert_eq!(["", "0", "0d", "1y6mo"].map(seconds), [Ok(None), Ok(None), Ok(None), Ok(Some(545 * DAY))]);
        for text in ["7", "d", "6M", "-1d", "1.5d", "7 days", "７d", "99999999999999999999d"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
