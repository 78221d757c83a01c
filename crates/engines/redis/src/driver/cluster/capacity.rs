//! Whether the keys that are to move to a shard fit in its `maxmemory`. A shard without the capacity would evict other
//! keys, or refuse the new ones in the middle of a slot.

use crate::driver::info::Info;

/// Reserved for the migration's own buffers.
const SPARE_BYTES: u64 = 1 << 20;

/// The memory that `keys` of the source's keys take, if they are of average size.
pub fn estimate(source: &Info, keys: u64) -> u64 {
    let share = u128::from(source.data_memory) * u128::from(keys) / u128::from(source.keys.max(1));
    share.try_into().unwrap_or(u64::MAX)
}

pub fn has_capacity(target: &Info, bytes: u64) -> bool {
    // The keys also pass through the replication backlog, which grows until it is full.
    let needed = [bytes, bytes / 20, target.backlog_headroom, SPARE_BYTES, target.used_memory];
    bytes == 0 || target.maxmemory == 0 || needed.into_iter().fold(0, u64::saturating_add) <= target.maxmemory
}

pub fn shortage_message(source: &str, target: &str) -> String {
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
        let fits = |target: &Info, keys| has_capacity(target, estimate(&source, keys));
        assert!(fits(&target, 300) && !fits(&target, 400));
        assert!(!fits(&Info { backlog_headroom: 8 * MB, ..target.clone() }, 300));
        assert!(fits(&Info { maxmemory: 0, ..target.clone() }, 900));
        assert!(fits(&Info { used_memory: 100 * MB, ..target }, 0));
    }
}
