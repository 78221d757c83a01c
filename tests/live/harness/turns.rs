//! Decides when a test may run. File locks, so that several test runs can share one sandbox.

use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, ensure};

#[derive(Clone, Copy, PartialEq)]
pub enum Weight {
    Light,
    Heavy,
    Exclusive,
}

/// Ends when dropped.
pub struct Turn {
    _locks: Vec<File>,
}

impl Turn {
    /// Blocks until the test may run. Locks are always taken in this order, which rules out a deadlock.
    pub fn take(home: &Path, weight: Weight, namespace: Option<&str>) -> Result<Self> {
        let folder =
            Path::new(env!("CARGO_TARGET_TMPDIR")).join("turns").join(home.to_string_lossy().replace('/', "-"));
        fs::create_dir_all(&folder)?;
        let open = |name: &str| File::create(folder.join(name));
        let mut locks = Vec::new();
        if let Some(namespace) = namespace {
            let lock = open(&format!("namespace-{namespace}"))?;
            lock.lock()?;
            locks.push(lock);
        }
        if weight == Weight::Heavy {
            let slots = (0..heavy_slots()?).map(|slot| open(&format!("heavy-{slot}")));
            locks.push(first_free(slots.collect::<Result<_, _>>()?));
        }
        // An exclusive test holds the gate while it waits, so that newcomers cannot starve it.
        let (gate, running) = (open("gate")?, open("running")?);
        gate.lock()?;
        if weight == Weight::Exclusive { running.lock() } else { running.lock_shared() }?;
        locks.push(running);
        Ok(Self { _locks: locks })
    }
}

fn heavy_slots() -> Result<u8> {
    let slots = env::var("ASHLAR_TEST_HEAVY").map_or(Ok(2), |slots| slots.parse()).context("ASHLAR_TEST_HEAVY")?;
    ensure!(slots > 0, "ASHLAR_TEST_HEAVY must be at least 1");
    Ok(slots)
}

fn first_free(mut slots: Vec<File>) -> File {
    loop {
        if let Some(free) = slots.iter().position(|slot| slot.try_lock().is_ok()) {
            return slots.swap_remove(free);
        }
        thread::sleep(Duration::from_millis(200));
    }
}
