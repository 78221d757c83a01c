//! Tests on a local folder, with pieces so small that every way of splitting a file occurs.

use std::{fs, future::pending, io::Read};

use tempfile::{NamedTempFile, TempDir};

use super::*;

const SMALL: Layout = Layout { part_bytes: 100, parts_per_piece: 3 };

fn open(folder: &TempDir, passphrase: &str) -> Repository {
    let location = Location::Folder(folder.path().into());
    let passphrase = Passphrase::new(passphrase.as_bytes());
    Repository { layout: SMALL, ..Repository::open(&location, "/site/one/", passphrase).unwrap() }
}

fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(length as u64).fill(&mut bytes);
    bytes
}

async fn push(repository: &Repository, path: &str, bytes: &[u8], level: Option<i32>) {
    repository.push(path, std::io::Cursor::new(bytes.to_vec()), level, pending()).await.unwrap();
}

async fn pull(repository: &Repository, path: &str, is_compressed: bool) -> Result<Vec<u8>, String> {
    let file = NamedTempFile::new().unwrap();
    repository.pull(path, is_compressed, file.reopen().unwrap()).await.map_err(|error| format!("{error:#}"))?;
    Ok(fs::read(file).unwrap())
}

fn stored(folder: &TempDir) -> Vec<String> {
    let all = glob::glob(&format!("{}/**/*", folder.path().display())).unwrap().map(Result::unwrap);
    all.filter(|path| path.is_file())
        .map(|path| path.strip_prefix(folder.path()).unwrap().display().to_string())
        .collect()
}

#[tokio::test]
async fn a_file_of_any_length_replaces_one_of_any_other() {
    let folder = TempDir::new().unwrap();
    let repository = open(&folder, "");
    for length in [0, 1, 99, 100, 101, 299, 300, 301, 900, 600, 300, 5, 1000] {
        push(&repository, "a/file", &noise(length), None).await;
        assert_eq!(pull(&repository, "/a/./file", false).await, Ok(noise(length)));
        for (path, depth) in [("a/file", Depth::Children), ("a", Depth::Children), ("a/", Depth::All)] {
            let entries = repository.list(path, depth).await.unwrap();
            assert_eq!(
                Vec::from_iter(entries.iter().map(|entry| (&*entry.path, entry.bytes))),
                [("a/file", length as u64)]
            );
        }
    }
    repository.remove("a/file").await.unwrap();
    assert_eq!(stored(&folder), [""; 0]);
}

#[tokio::test]
async fn a_source_that_fails_leaves_the_old_file_and_nothing_else() {
    let folder = TempDir::new().unwrap();
    let repository = open(&folder, "");
    push(&repository, "file", b"old", None).await;
    for length in [50, 250, 300_000] {
        let repository = Repository { layout: Layout { parts_per_piece: 1000, ..SMALL }, ..repository.clone() };
        let source = std::io::Cursor::new(noise(length)).chain(fs::File::open(folder.path()).unwrap());
        let message = format!("{:#}", repository.push("file", source, None, pending()).await.unwrap_err());
        assert!(message.starts_with("cannot store file: cannot read the source"), "{message}");
        assert_eq!(pull(&repository, "file", false).await, Ok(b"old".to_vec()));
        assert_eq!(stored(&folder), ["site/one/file"]);
    }
}

#[tokio::test]
async fn damage_to_a_compressed_file_is_found() {
    let folder = TempDir::new().unwrap();
    let repository = open(&folder, "");
    let place = |name: &str| folder.path().join("site/one").join(name);
    push(&repository, "file", &noise(200), Some(1)).await;
    let whole = fs::read(place("file")).unwrap();
    for at in 0..whole.len() {
        let mut flipped = whole.clone();
        flipped[at] ^= 0x41;
        for damaged in [&flipped[..], &whole[..at]] {
            fs::write(place("file"), damaged).unwrap();
            // The header has bits that change nothing.
            let outcome = pull(&repository, "file", true).await;
            assert!(
                outcome.clone().map_or_else(|error| error.contains("it is damaged"), |bytes| bytes == noise(200)),
                "{outcome:?}"
            );
        }
    }
    push(&repository, "long", &noise(700), Some(1)).await;
    fs::remove_file(place("long.ashlar-piece-2")).unwrap();
    assert_eq!(
        pull(&repository, "long", true).await,
        Err("cannot read long: it is damaged: piece 2 is missing".into())
    );
}

#[tokio::test]
async fn damage_is_reported_whatever_the_consumer_makes_of_the_error() {
    let folder = TempDir::new().unwrap();
    let stored = |name: &str| folder.path().join("site/one").join(name);
    let plain = open(&folder, "");
    let encrypted = open(&folder, "right");
    push(&plain, "long", &noise(700), None).await;
    fs::remove_file(stored("long.ashlar-piece-1")).unwrap();
    push(&plain, "uncompressed", &noise(50), None).await;
    push(&encrypted, "cut", &noise(50), None).await;
    let whole = fs::read(stored("cut.sealed")).unwrap();
    fs::write(stored("cut.sealed"), &whole[..whole.len() - 1]).unwrap();
    fs::write(stored("header.sealed"), &whole[..10]).unwrap();
    push(&plain, "intact", &noise(50), None).await;
    for (repository, path, is_compressed) in [
        (&plain, "long", false),
        (&plain, "uncompressed", true),
        (&encrypted, "cut", false),
        (&encrypted, "cut", true),
        (&encrypted, "header", false),
        (&plain, "intact", false),
    ] {
        let consume = |source: &mut dyn Read| -> Result<()> {
            let _ = source.read_to_end(&mut Vec::new());
            anyhow::bail!("the consumer's own error")
        };
        let error = repository.read(path, is_compressed, consume).await.unwrap_err();
        assert_eq!(error.is::<Damaged>(), path != "intact", "{path}: {error:#}");
    }
}

#[tokio::test]
async fn a_file_is_read_only_with_the_passphrase_that_it_was_stored_with() {
    let folder = TempDir::new().unwrap();
    let plain = open(&folder, "");
    let encrypted = open(&folder, "right");
    push(&plain, "plain", b"text", None).await;
    push(&plain, "old.enc", b"text", None).await;
    push(&encrypted, "secret", &noise(500), Some(3)).await;
    assert_eq!(pull(&encrypted, "secret", true).await, Ok(noise(500)));
    assert_eq!(
        Vec::from_iter(encrypted.list("/", Depth::All).await.unwrap().into_iter().map(|entry| entry.path)),
        ["secret"]
    );
    for (repository, path, expected) in [
        (&open(&folder, "wrong"), "secret", "the passphrase is not the one"),
        (&plain, "secret", "it is encrypted, and no passphrase is set"),
        (&encrypted, "plain", "it is not encrypted"),
        (&encrypted, "old", "KubeBlocks has encrypted it"),
        (&encrypted, "other", "no such file"),
    ] {
        let error = repository.pull(path, true, std::io::sink()).await.unwrap_err();
        assert_eq!(error.is::<crate::Damaged>(), path == "other", "{error:#}");
        let message = format!("{error:#}");
        assert!(message.contains(expected), "{message}");
    }
}

#[tokio::test]
async fn nothing_outside_a_folder_is_touched() {
    let folder = TempDir::new().unwrap();
    let repository = open(&folder, "");
    for path in ["a/file", "a/b/file", "ab/file", "a b#?%41é"] {
        push(&repository, path, b"x", None).await;
    }
    // As a killed upload leaves it.
    fs::write(folder.path().join("site/one/a/file#1"), "x").unwrap();
    for path in ["..", "/../two", "a/../../two"] {
        assert!(format!("{:#}", repository.remove_all(path).await.unwrap_err()).contains("leads out of its folder"));
    }
    repository.remove_all("a").await.unwrap();
    assert_eq!(stored(&folder), ["site/one/a b#?%41é", "site/one/ab/file"]);
    repository.remove_all("ab/file").await.unwrap();
    assert_eq!(stored(&folder), ["site/one/a b#?%41é"]);
}
