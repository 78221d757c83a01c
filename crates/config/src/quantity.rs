//! Kubernetes quantities, such as `500m` and `0.5Gi`.

/// Parses a quantity into thousandths of a unit, the precision that Kubernetes keeps. Returns `None` if the text is
/// not a quantity, is negative, or is too large.
pub fn thousandths(text: &str) -> Option<u128> {
    let text = text.strip_prefix('+').unwrap_or(text);
    let (number, suffix) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let (integer, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = [integer, fraction].concat().parse().ok()?;
    let position = |suffixes: &[&str]| suffixes.iter().position(|known| *known == suffix).map(|index| index as i32);
    let (factor, exponent): (u128, i32) = match position(&["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]) {
        Some(index) => (1u128 << (10 * (index + 1)), 0),
        None => match position(&["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]) {
            Some(index) => (1, 3 * (index - 3)),
            None => (1, suffix.strip_prefix(['e', 'E'])?.parse().ok()?),
        },
    };
    let exponent: i32 = exponent.checked_add(3)?.checked_sub(fraction.len().try_into().ok()?)?;
    let amount = digits.checked_mul(factor)?;
    let scale = 10u128.checked_pow(exponent.unsigned_abs())?;
    if exponent < 0 { Some(amount.div_ceil(scale)) } else { amount.checked_mul(scale) }
}
