//! `semverCompare`. Its constraints are not Cargo's: a bare version means equality, and `||` and `!=` exist.

use gotmpl::Value;
use semver::{Prerelease, Version};

use super::{Function, FunctionError, Result, exactly};

pub fn find(name: &str) -> Option<Function> {
    (name == "semverCompare").then(|| exactly(2, |a| satisfies(a.text(0)?, a.text(1)?).map(Value::Bool)))
}

fn satisfies(constraint: &str, version: &str) -> Result<bool> {
    let parsed = Partial::parse(version).filter(|_| !version.split(['-', '+']).take(1).any(|v| v.contains(WILDCARDS)));
    let version = parsed.ok_or_else(|| FunctionError::NotVersion(version.to_owned()))?.lowest;
    let alternatives: Option<Vec<bool>> = constraint.split("||").map(|all| satisfies_all(all, &version)).collect();
    Ok(alternatives.ok_or_else(|| FunctionError::NotVersionConstraint(constraint.to_owned()))?.contains(&true))
}

fn satisfies_all(conditions: &str, version: &Version) -> Option<bool> {
    let mut words = conditions.split([' ', ',']).filter(|word| !word.is_empty()).peekable();
    words.peek()?;
    let mut holds = true;
    while let Some(word) = words.next() {
        let (operator, bound) = word.split_at(word.find(|c| !"<>=!~^".contains(c)).unwrap_or(word.len()));
        let bound = Partial::parse(if bound.is_empty() { words.next()? } else { bound })?;
        holds &= match words.next_if_eq(&"-") {
            Some(_) => bound.allows(">=", version)? & Partial::parse(words.next()?)?.allows("<=", version)?,
            None => bound.allows(operator, version)?,
        };
    }
    Some(holds)
}

const WILDCARDS: [char; 3] = ['x', 'X', '*'];

/// A version of which only the first numbers may be given, such as `7.10` or `v1.x`.
struct Partial {
    lowest: Version,
    given: usize,
}

impl Partial {
    fn parse(text: &str) -> Option<Self> {
        let text = text.strip_prefix('v').unwrap_or(text).split('+').next()?;
        let (numbers, pre) = text.split_once('-').unwrap_or((text, ""));
        let numbers = numbers.split('.').take_while(|part| part.strip_prefix(WILDCARDS) != Some(""));
        let numbers: Vec<u64> = numbers.map(|part| part.parse().ok()).collect::<Option<_>>()?;
        let number = |index| numbers.get(index).copied().unwrap_or(0);
        let lowest = Version { pre: Prerelease::new(pre).ok()?, ..Version::new(number(0), number(1), number(2)) };
        (numbers.len() <= 3).then_some(Self { lowest, given: numbers.len() })
    }

    /// Whether `version` satisfies the comparison with this bound. Returns `None` for an unknown operator.
    fn allows(&self, operator: &str, version: &Version) -> Option<bool> {
        let numbers = |version: &Version| [version.major, version.minor, version.patch];
        let shares = |count: usize| numbers(version)[..count] == numbers(&self.lowest)[..count];
        let within = if self.given == 3 { *version == self.lowest } else { shares(self.given) };
        let reached = *version >= self.lowest;
        let holds = match operator {
            "!=" if self.given == 3 => return Some(!within),
            "!=" => !within,
            "" | "=" => within,
            ">" => reached && !within,
            "<" => !reached,
            ">=" | "=>" => reached,
            "<=" | "=<" => !reached || within,
            "~" | "~>" => reached && shares(self.given.min(2)),
            "^" => {
                let leading_zeros = numbers(&self.lowest).iter().take_while(|number| **number == 0).count();
                reached && shares(self.given.min(leading_zeros + 1))
            }
            _ => return None,
        };
        // A pre-release counts only for a constraint that names one.
        Some(holds && (version.pre.is_empty() || !self.lowest.pre.is_empty()))
    }
}
