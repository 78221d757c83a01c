//! Kubernetes quantities, such as `500m` and `0.5Gi`.

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

/// The amount in whole units, rounded up. None if it is no quantity, is negative, or is too large.
pub fn whole(quantity: &Quantity) -> Option<u64> {
    thousandths(quantity)?.div_ceil(1000).try_into().ok()
}

/// As precise as Kubernetes keeps it.
pub fn thousandths(quantity: &Quantity) -> Option<u128> {
    let text = quantity.0.strip_prefix('+').unwrap_or(&quantity.0);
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
    let (amount, scale) = (digits.checked_mul(factor)?, 10u128.checked_pow(exponent.unsigned_abs())?);
    if exponent < 0 { Some(amount.div_ceil(scale)) } else { amount.checked_mul(scale) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_notation_is_read_and_rounded_up() {
        let read = |text: &str| whole(&Quantity(text.into()));
        let good = [("0.5Gi", 1 << 29), ("250m", 1), ("1500m", 2), ("2", 2), ("1e3", 1000), ("1E", 10u64.pow(18))];
        for (text, amount) in good.into_iter().chain([(".5k", 500), ("+64Mi", 1 << 26), ("0", 0)]) {
            assert_eq!(read(text), Some(amount), "{text}");
        }
        for text in ["", "Gi", "1GB", "-1", "1.2.3", "1e99", "1e-2147483648", "99999Ei", "1 Gi"] {
            assert_eq!(read(text), None, "{text}");
        }
    }
}
