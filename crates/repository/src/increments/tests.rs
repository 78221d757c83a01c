use std::{collections::BTreeMap, fs, path::Path};

use fastrand::Rng;
use tempfile::TempDir;

use super::*;

type Files = Vec<(String, Vec<u8>)>;

fn archive(files: &Files) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for (path, content) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        builder.append_data(&mut header, path, &content[..]).unwrap();
    }
    builder.into_inner().unwrap()
}

fn contents(folder: &Path) -> BTreeMap<String, Vec<u8>> {
    let all = glob::glob(&format!("{}/**/*", folder.display())).unwrap().map(Result::unwrap);
    let relative = |path: &Path| path.strip_prefix(folder).unwrap().display().to_string();
    all.filter(|path| path.is_file()).map(|path| (relative(&path), fs::read(path).unwrap())).collect()
}

fn noise(rng: &mut Rng, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    rng.fill(&mut bytes);
    bytes
}

/// A restored folder, and the checksum file of each backup that was applied to it.
struct Chain {
    folder: TempDir,
    checksums: Vec<Vec<u8>>,
}

impl Chain {
    fn new(files: &Files) -> Self {
        let mut chain = Self { folder: TempDir::new().unwrap(), checksums: vec![Vec::new()] };
        let mut data = Vec::new();
        copy(&archive(files)[..], &mut data, Scheme::new(Some(0)).unwrap(), &mut chain.checksums[0]).unwrap();
        assert_eq!(data, archive(files));
        unpack(&mut &data[..], chain.folder.path()).unwrap();
        chain
    }

    /// Returns the size of the increment.
    fn add(&mut self, files: &Files) -> usize {
        let mut full = tempfile::tempfile().unwrap();
        full.write_all(&self.checksums[0]).unwrap();
        let advance =
            |last: BlockChecksums, next: &Vec<u8>| last.advance(&next[..], tempfile::tempfile().unwrap()).unwrap();
        let parent = self.checksums[1..].iter().fold(BlockChecksums::open(full).unwrap(), advance);
        let mut changes = Vec::new();
        let mut checksums = Vec::new();
        compare(&archive(files)[..], &mut changes, parent, &mut checksums).unwrap();
        self.checksums.push(checksums);
        apply(&mut &changes[..], self.folder.path()).unwrap();
        assert!(contents(self.folder.path()) == files.iter().cloned().collect());
        changes.len()
    }
}

#[test]
fn a_chain_gives_back_the_files_of_its_last_archive() {
    for seed in 0..15 {
        let rng = &mut Rng::with_seed(seed);
        let mut files = Files::new();
        let mut chain = Chain::new(&vec![("first".into(), noise(rng, 3000))]);
        for _ in 0..25 {
            let index = rng.usize(..files.len().max(1));
            let length = [0, 1024, 2048, rng.usize(..5000), BUFFER_BYTES + rng.usize(..2000)][rng.usize(..5)];
            match (rng.u8(..6), files.get_mut(index)) {
                (0, Some((_, content))) => content.resize(length, 0),
                (1, Some((_, content))) if !content.is_empty() => {
                    let position = rng.usize(..content.len());
                    content[position] ^= 1;
                }
                (2, Some(_)) => drop(files.remove(index)),
                (3, Some(_)) => rng.shuffle(&mut files),
                // The same path may come twice, and the later entry counts.
                _ => files.push((format!("{}/{}", rng.u8(..3), "x".repeat(rng.usize(1..3) * 60)), noise(rng, length))),
            }
            chain.add(&files);
        }
    }
}

#[test]
fn an_increment_holds_only_the_blocks_that_have_changed() {
    let mut files = vec![("table".to_owned(), noise(&mut Rng::with_seed(1), 1 << 20))];
    let mut chain = Chain::new(&files);
    assert!(chain.add(&files) < 32);
    files[0].1[500_000] ^= 1;
    assert!((1024..1100).contains(&chain.add(&files)));
    assert!(chain.add(&files) < 32 && chain.checksums[3].iter().filter(|byte| **byte != 0).count() < 32);
}

#[test]
fn a_path_that_leads_out_of_the_folder_is_refused() {
    let folder = TempDir::new().unwrap();
    for path in ["../out", "/tmp/out"] {
        let mut changes = Vec::new();
        Record::File { path: path.into(), size: 0 }.write(&mut changes).unwrap();
        assert!(apply(&mut &changes[..], folder.path()).unwrap_err().to_string().contains("leads out"));
    }
}

#[test]
fn blocks_grow_with_the_data() {
    let sizes = [Some(2 << 30), Some(500 << 30), Some(u64::MAX), None];
    assert_eq!(sizes.map(|bytes| Scheme::new(bytes).unwrap().block_bytes >> 10), [1, 8, 64, 8]);
}
