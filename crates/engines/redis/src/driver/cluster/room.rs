//! Whether a shard has room for the keys that are to move to it. One that lacks it would evict others, or refuse
//! them in the middle of a slot.

use crate::driver::info::Info;

/// For the buffers of the move itself.
const SPARE_BYTES: u64 = 1 << 20;

/// What so many of a server's keys take, if they are of its average size.
pub fn estimate(source: &Info, keys: u64) -> u64 {
    let share = u128::from(source.data_memory) * u128::from(keys) / u128::from(source.keys.max(1));
    share.try_into().unwrap_or(u64::MAX)
}

pub fn has_room(target: &Info, bytes: u64) -> bool {
    // The keys pass through the backlog for replicas, which grows until it is full.
    let needed = [bytes, bytes / 20, target.backlog_room, SPARE_BYTES, target.used_memory];
    bytes == 0 || target.maxmemory == 0 || needed.into_iter().fold(0, u64::saturating_add) <= target.maxmemory
}

pub fn lack_of_room(source: &str, target: &str) -> String {
    format!(
        "the keys of shard {source} do not fit in the maxmemory of shard {target}; \
         delete keys, raise maxmemory or the memory limit, or set shards back (a request for that needs --force)"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_move_only_where_they_fit_with_the_backlog() {
        const MB: u64 = 1 << 20;
        let source = Info { data_memory: 90 * MB, keys: 900, ..Info::default() };
        let target = Info { used_memory: 60 * MB, maxmemory: 100 * MB, ..Info::default() };
        let fits = |target: &Info, keys| has_room(target, estimate(&source, keys));
        assert!(fits(&target, 300) && !fits(&target, 400));
        assert!(!fits(&Info { backlog_room: 8 * MB, ..target.clone() }, 300));
        assert!(fits(&Info { maxmemory: 0, ..target.clone() }, 900));
        assert!(fits(&Info { used_memory: 100 * MB, ..target }, 0));
    }
}
