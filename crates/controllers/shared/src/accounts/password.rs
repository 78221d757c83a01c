//! Generated passwords.

use ashlar_api::{LetterCase, PasswordConfig};
use ashlar_runtime::digest;

use crate::validate::Invalid;

pub const MAX_BYTES: usize = 64;

const LOWER: &str = "abcdefghijklmnopqrstuvwxyz";
const UPPER: &str = "ABCDEFGHIJKLMNOPQRSTUVWXYZ";

/// A password that meets the policy. `entropy` is unused when the policy has a seed.
pub fn generate(policy: &PasswordConfig, entropy: [u8; 32]) -> Result<String, Invalid> {
    let count = |given: Option<i32>, default| usize::try_from(given.unwrap_or(default)).unwrap_or(usize::MAX);
    let length = count(policy.length.filter(|length| *length != 0), 16);
    if length > MAX_BYTES {
        return Err(Invalid::new(format!("a password's length must be between 1 and {MAX_BYTES}")));
    }
    let digits = count(policy.num_digits, 4);
    let symbols = count(policy.num_symbols, 0);
    let letters = length.checked_sub(digits.saturating_add(symbols));
    let letters = letters.ok_or_else(|| {
        Invalid::new(format!("{digits} digits and {symbols} symbols do not fit a password of {length}"))
    })?;
    let symbol_set = if policy.symbol_characters.is_empty() { "!@#&*" } else { &policy.symbol_characters };
    if !symbol_set.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(Invalid::new("symbolCharacters must be visible ASCII characters"));
    }

    let seed = if policy.seed.is_empty() { entropy } else { digest::bytes(&policy.seed) };
    let mut counter = 0;
    let mut below = |bound: usize| {
        counter += 1;
        let bytes = digest::bytes(&(seed, counter));
        bytes[..8].iter().fold(0u64, |number, byte| number << 8 | u64::from(*byte)) as usize % bound
    };
    let both = [LOWER, UPPER].concat();
    let letter_set = |index| match (policy.letter_case, index) {
        (Some(LetterCase::LowerCases), _) => LOWER,
        (Some(LetterCase::UpperCases), _) => UPPER,
        (_, 0) => LOWER,
        (_, 1) => UPPER,
        _ => &both,
    };
    let sets = (0..letters).map(letter_set).chain(vec!["0123456789"; digits]).chain(vec![symbol_set; symbols]);
    let mut password = String::new();
    for set in sets {
        let character = set.as_bytes()[below(set.len())];
        password.insert(below(password.len() + 1), character.into());
    }
    Ok(password)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_has_what_its_policy_asks_for() {
        let policy = PasswordConfig {
            length: Some(9),
            num_symbols: Some(3),
            symbol_characters: "_-".into(),
            ..Default::default()
        };
        for entropy in 0..50 {
            let password = generate(&policy, [entropy; 32]).unwrap();
            let count = |test: fn(&char) -> bool| password.chars().filter(test).count();
            let kinds = [char::is_ascii_digit, char::is_ascii_lowercase, char::is_ascii_uppercase].map(count);
            assert_eq!((password.len(), kinds, count(|c| "_-".contains(*c))), (9, [4, 1, 1], 3), "{password}");
        }
    }

    #[test]
    fn only_a_seed_repeats() {
        let plain = PasswordConfig::default();
        let seeded = PasswordConfig { seed: "s".into(), ..Default::default() };
        assert_ne!(generate(&plain, [1; 32]), generate(&plain, [2; 32]));
        assert_eq!(generate(&seeded, [1; 32]), generate(&seeded, [2; 32]));
    }

    #[test]
    fn an_impossible_policy_is_refused() {
        for (length, digits) in [(65, 4), (-1, 4), (3, 4), (16, -1)] {
            let policy = PasswordConfig { length: Some(length), num_digits: Some(digits), ..Default::default() };
            assert!(generate(&policy, [0; 32]).is_err());
        }
    }
}
