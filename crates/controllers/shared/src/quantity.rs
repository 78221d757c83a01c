//! Kubernetes quantities, such as `500m` and `0.5Gi`.

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

/// The amount in whole units, rounded up. None if it is no quantity, is negative, or is too large.
pub fn whole(quantity: &Quantity) -> Option<u64> {
    thousandths(quantity)?.div_ceil(1000).try_into().ok()
}

/// The amount in thousandths of a unit, which is as precise as Kubernetes keeps it.
pub fn thousandths(quantity: &Quantity) -> Option<u128> {
    ashlar_config::quantity::thousandths(&quantity.0)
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
