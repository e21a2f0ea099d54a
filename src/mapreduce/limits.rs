//! Every MapReduce limit, with its reason.

use std::ops::RangeInclusive;
use std::time::Duration;

use bytesize::ByteSize;

/// The coordinator keeps a few hundred bytes for each.
pub const MAX_MAP_TASKS: usize = 1_000_000;

/// The sorter keeps a record's partition in 16 bits.
pub const MAX_REDUCES: u32 = 65_536;

/// Far more than one coordinator and one shared folder serve well.
pub const MAX_WORKERS: u32 = 1024;

/// Less leaves no room to merge; the sorter keeps a record's place in 32 bits.
pub const MEMORY: RangeInclusive<ByteSize> = ByteSize::mib(1)..=ByteSize::gib(3);

/// One line, or one file that a plugin takes whole. It is held in memory beside the budget.
pub const MAX_CONTENT_BYTES: usize = 1 << 30;

/// A key with its value. A merge holds one from each of its inputs.
pub const MAX_RECORD_BYTES: usize = 256 << 20;

/// The unit of reading and writing: few system calls, yet it stays in the processor's cache.
pub const BLOCK_BYTES: usize = 64 << 10;

/// Files merged at once: well under the usual limit of 1,024 descriptors.
pub const MAX_MERGE_WIDTH: usize = 256;

/// Shorter timeouts would expire between two turns of the coordinator's loop.
pub const MIN_TIMEOUT: Duration = Duration::from_millis(50);

/// A worker waits this long for an answer, twice, before it takes the coordinator for dead.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(5);

/// Heartbeats are never rarer, so that a held poll is answered well within `CALL_TIMEOUT`.
pub const MAX_HEARTBEAT: Duration = Duration::from_secs(1);

/// The longest wait for separate workers to hear of the job's end: ten heartbeats.
pub const MAX_EXIT_WAIT: Duration = Duration::from_secs(10);

/// How often deadlines and child processes are looked at.
pub const TICK: Duration = Duration::from_millis(10);

/// Workers in a row that may end before their first call. More means that none can start.
pub const MAX_FAILED_STARTS: u32 = 20;
