//! Unpacks Debian packages with the libraries that they need. None of their scripts runs.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::io::Read;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use flate2::read::GzDecoder;
use liblzma::read::XzDecoder;

use super::version::Version;
use super::{BuildContext, Download, Source};
use crate::{home, host};

/// Debian 13, the first release whose etcd is new enough for the API server's watch cache.
pub const SUITE: &str = "trixie";
/// A point release removes the files that it replaces, so the index is cached only briefly.
const INDEX_TTL: Duration = Duration::from_secs(600);
const UNUSED_FOLDERS: [&str; 4] = ["usr/share/man", "usr/share/info", "usr/share/locale", "usr/lib/systemd"];

/// Adds `packages` to the tree at `root`.
pub fn install(ctx: &BuildContext, packages: &[&str], root: &Path) -> Result<()> {
    let downloads = with_libraries(&index(ctx)?, packages)?;
    fs::create_dir_all(root)?;
    for (download, file) in downloads.iter().zip(ctx.download(Source::Debian, &downloads)?) {
        unpack(&fs::read(file)?, root).with_context(|| format!("cannot unpack {}", download.path))?;
    }
    UNUSED_FOLDERS.iter().try_for_each(|folder| home::remove_tree(&root.join(folder)))
}

/// The upstream version of a package.
pub fn version(ctx: &BuildContext, package: &str) -> Result<Version> {
    let index = index(ctx)?;
    let entry = index.split("\n\n").find(|entry| field(entry, "Package") == Some(package));
    let version = entry.and_then(|entry| field(entry, "Version"));
    version.map(Version::of_tag).with_context(|| format!("Debian {SUITE} has no package {package}"))
}

fn index(ctx: &BuildContext) -> Result<String> {
    let file = ctx.cache.join("downloads").join(format!("debian-{SUITE}"));
    let age = fs::metadata(&file).and_then(|file| file.modified()).ok().and_then(|time| time.elapsed().ok());
    if age.is_some_and(|age| age < INDEX_TTL) {
        return Ok(fs::read_to_string(file)?);
    }
    let packed =
        ctx.fetch(Source::Debian, &format!("dists/{SUITE}/main/binary-{}/Packages.xz", host::architecture()?))?;
    let mut index = String::new();
    XzDecoder::new(packed.as_slice()).read_to_string(&mut index).context("Debian's package index is damaged")?;
    home::replace(&file, index.as_bytes())?;
    Ok(index)
}

/// Returns the downloads for `packages` and the libraries that they need. Other dependencies serve only install
/// scripts or optional features, so callers name the ones that they want.
fn with_libraries(index: &str, packages: &[&str]) -> Result<Vec<Download>> {
    let entries: HashMap<_, _> =
        index.split("\n\n").filter_map(|entry| Some((field(entry, "Package")?, entry))).collect();
    let mut chosen = BTreeMap::new();
    let mut pending = packages.to_vec();
    while let Some(name) = pending.pop() {
        let entry = *entries.get(name).with_context(|| format!("Debian {SUITE} has no package {name}"))?;
        if chosen.insert(name, entry).is_none() {
            let needs = ["Pre-Depends", "Depends"].into_iter().filter_map(|key| field(entry, key));
            let needs = needs.flat_map(|list| list.split(',')).filter_map(|need| need.trim().split([' ', ':']).next());
            pending.extend(needs.filter(|need| is_library(need)));
        }
    }
    let download = |(name, entry)| {
        let (path, sha256) =
            field(entry, "Filename").zip(field(entry, "SHA256")).context(format!("{name} has no file"))?;
        Ok(Download { path: path.into(), sha256: sha256.into() })
    };
    chosen.into_iter().map(download).collect()
}

fn is_library(package: &str) -> bool {
    package == "zlib1g" || package.starts_with("lib") && !package.ends_with("-bin")
}

fn field<'a>(entry: &'a str, key: &str) -> Option<&'a str> {
    entry.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(": "))
}

/// A package is an `ar` archive: each member has a header of 60 bytes, and is padded to an even length.
fn unpack(package: &[u8], root: &Path) -> Result<()> {
    let mut rest = package.strip_prefix(b"!<arch>\n").context("it is not a Debian package")?;
    while let Some((header, tail)) = rest.split_first_chunk::<60>() {
        let size: usize = str::from_utf8(&header[48..58])?.trim().parse()?;
        let content = tail.get(..size).context("it is cut short")?;
        let files: Box<dyn Read> = match str::from_utf8(&header[..16])?.trim_end_matches([' ', '/']) {
            "data.tar.xz" => Box::new(XzDecoder::new(content)),
            "data.tar.gz" => Box::new(GzDecoder::new(content)),
            _ => {
                rest = tail.get(size.next_multiple_of(2)..).unwrap_or_default();
                continue;
            }
        };
        return Ok(tar::Archive::new(files).unpack(root)?);
    }
    bail!("it holds no files in a known format")
}

#[cfg(test)]
mod tests {
    use super::*;

    const INDEX: &str = "\
Package: tool\nPre-Depends: libc6 (>= 2.38)\nDepends: adduser, libcap2-bin, libx:any | liby\nFilename: tool.deb\nSHA256: 1

Package: libc6\nDepends: libx\nFilename: libc6.deb\nSHA256: 2

Package: libx\nDepends: libc6\nFilename: libx.deb\nSHA256: 3\n";

    #[test]
    fn libraries_are_followed_through_cycles_and_other_dependencies_are_left() {
        let files: Vec<_> =
            with_libraries(INDEX, &["tool"]).unwrap().into_iter().map(|download| download.path).collect();
        assert_eq!(files, ["libc6.deb", "libx.deb", "tool.deb"]);
        assert!(with_libraries(INDEX, &["absent"]).is_err_and(|error| error.to_string().ends_with("absent")));
    }

    #[test]
    fn a_truncated_package_is_an_error() {
        let package = format!("!<arch>\n{:48}{:<10}`\nshort", "data.tar.xz", 4096);
        let error = unpack(package.as_bytes(), tempfile::tempdir().unwrap().path()).unwrap_err();
        assert_eq!(error.to_string(), "it is cut short");
    }
}
