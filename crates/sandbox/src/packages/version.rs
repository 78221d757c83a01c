//! Version numbers, and the choice of the nearest available release.

use std::fmt;
use std::num::ParseIntError;
use std::str::FromStr;

/// A dotted version number. With fewer parts than a release has, it names a series.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(Vec<u32>);

impl FromStr for Version {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.split('.').map(str::parse).collect::<Result<_, _>>().map(Self)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0.iter().map(u32::to_string).collect::<Vec<_>>().join("."))
    }
}

impl Version {
    /// Returns the version that a tag such as `7.2-alpine` asks for. `latest` and `management` match any release.
    pub fn of_tag(tag: &str) -> Self {
        tag.trim_start_matches('v').split('-').next().and_then(|number| number.parse().ok()).unwrap_or_default()
    }

    /// Whether `release` is this version, or belongs to this series.
    pub fn includes(&self, release: &Self) -> bool {
        release.0.starts_with(&self.0)
    }

    /// Returns the newest release of this series, or else the closest release. In a tie the newer release wins.
    pub fn nearest<'a>(&self, releases: &'a [Self]) -> Option<&'a Self> {
        releases.iter().filter(|release| self.includes(release)).max().or_else(|| {
            let above = releases.iter().filter(|release| *release > self).min();
            let below = releases.iter().filter(|release| *release < self).max();
            above.into_iter().chain(below).min_by_key(|release| self.distance(release))
        })
    }

    /// Only the first part that differs counts, and an earlier part outweighs any later one.
    fn distance(&self, other: &Self) -> Vec<u32> {
        let mut gaps: Vec<_> = self.0.iter().zip(&other.0).map(|(own, other)| own.abs_diff(*other)).collect();
        gaps.truncate(gaps.iter().position(|gap| *gap > 0).map_or(0, |first| first + 1));
        gaps
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choice(tag: &str) -> String {
        let releases = ["3.12.13", "3.13.7", "4.1.3", "4.2.4", "4.2.5", "4.6.0", "4.6.2", "4.10.1"];
        Version::of_tag(tag).nearest(&releases.map(|release| release.parse().unwrap())).unwrap().to_string()
    }

    #[test]
    fn a_series_gets_its_newest_release() {
        assert_eq!(["4.2.4", "4.2-management", "4", "latest"].map(choice), ["4.2.4", "4.2.5", "4.10.1", "4.10.1"]);
    }

    #[test]
    fn the_nearest_release_shares_as_much_of_the_number_as_it_can() {
        assert_eq!(["3.12.14", "4.0.9", "4.3.1", "4.2.1"].map(choice), ["3.12.13", "4.1.3", "4.2.5", "4.2.4"]);
        assert_eq!(["4.4.0", "2.0.0", "99999"].map(choice), ["4.6.0", "3.12.13", "4.10.1"]);
    }
}
