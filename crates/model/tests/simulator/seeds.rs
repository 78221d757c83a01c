//! Which seeds are played. `ASHLAR_SEEDS=FIRST..END` chooses them. A single one, `ASHLAR_SEEDS=N`, prints what happens.

use std::{env, sync::Mutex, thread};

use anyhow::Result;

const MAX_FAILURES: usize = 5;

pub fn play_all(play: impl Fn(u64, bool) -> Result<()> + Sync) {
    play_some(1000, play);
}

/// `play` gets the seed, and whether to print its steps.
pub fn play_some(count: u64, play: impl Fn(u64, bool) -> Result<()> + Sync) {
    let seeds = env::var("ASHLAR_SEEDS").map_or(0..count, |text| match text.split_once("..") {
        Some((first, end)) => first.parse().unwrap()..end.parse().unwrap(),
        None => text.parse().map(|seed| seed..seed + 1).unwrap(),
    });
    let is_single = seeds.clone().count() == 1;
    let queue = Mutex::new(seeds.clone());
    let failures = Mutex::new(Vec::new());
    let work = || {
        while let Some(seed) =
            { queue.lock().unwrap().next() }.filter(|_| failures.lock().unwrap().len() < MAX_FAILURES)
        {
            let failure = play(seed, is_single).err().map(|error| format!("ASHLAR_SEEDS={seed}: {error:#}"));
            failures.lock().unwrap().extend(failure);
        }
    };
    thread::scope(|scope| {
        (0..thread::available_parallelism().map_or(1, usize::from)).for_each(|_| _ = scope.spawn(work))
    });
    let failures = failures.into_inner().unwrap();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    println!("seeds {seeds:?} have passed");
}
