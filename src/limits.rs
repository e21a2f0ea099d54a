//! The limits of the RPC and lock layers, with their reasons. `docs/limits.md` lists them for users.

use std::ops::RangeInclusive;
use std::time::Duration;

const MIB: usize = 1 << 20;

/// The lab's largest frame, length field included.
pub const MAX_FRAME_BYTES: usize = 10 * MIB;
/// Calls in flight on one client. Each costs the server one saved reply.
pub const MAX_CALLS_PER_CLIENT: usize = 65_536;
/// Their requests, which are kept for sending again, and uncollected results. Past it only blocking calls begin.
pub const MAX_STARTED_BYTES: usize = 1024 * MIB;
/// Buffers that a process keeps for its next bulky messages: as many as one call uses.
pub const MAX_SPARE_BUFFERS: usize = 4;
pub const MAX_SPARE_BUFFER_BYTES: usize = 2 * MIB;
/// Clients that a server remembers; past it the longest idle are forgotten, and then refused.
pub const MAX_CLIENTS: usize = 200_000;
/// About what a client and a lane take, for a server whose process can get little memory.
pub const CLIENT_BYTES: usize = 1_000;
pub const LANE_BYTES: usize = 150;
/// Clients without a connection for `MAX_RETRY_AGE`. Most have died, but some were only cut off.
pub const MAX_DEPARTED_CLIENTS: usize = 10_000;
/// A connection carries one client. Its end is reported for each, in one step of the server.
pub const MAX_CLIENTS_PER_CONNECTION: usize = 1_024;
/// Lanes of all clients: twice the waiters of a lock server.
pub const MAX_LANES: usize = 2_000_000;
/// A client with no more lanes than this is never forgotten for the sake of lanes.
pub const UNCOUNTED_LANES: usize = 16;
/// Saved replies for a classic client that does not acknowledge them.
pub const MAX_SAVED_PER_WINDOW: usize = 4_096;
/// Saved replies of all clients: room for six of the largest.
pub const MAX_SAVED_BYTES: usize = 64 * MIB;
/// A retry comes within a second or two, so older replies get less room.
pub const FRESH_REPLY_AGE: Duration = Duration::from_secs(5);
pub const MAX_STALE_SAVED_BYTES: usize = 16 * MIB;
/// Well past the lab's longest timeout, 120 s: nobody is still waiting for the reply.
pub const MAX_RETRY_AGE: Duration = Duration::from_secs(300);

/// Unsent bytes at which a server stops reading more requests from that connection.
pub const OUTBOX_BACKPRESSURE_BYTES: usize = MIB;
/// Unsent bytes at which a client closes its connection.
pub const MAX_OUTBOX_BYTES: usize = 128 * MIB;
/// Buffers of all a server's connections: room for fifty of the largest frames.
pub const MAX_BUFFERED_BYTES: usize = 512 * MIB;
/// A connection with no larger buffers than this is never closed to make room.
pub const UNCOUNTED_BUFFER_BYTES: usize = 8 << 10;
/// How long a peer may leave a frame half sent, or our replies unread.
pub const MAX_STALL: Duration = Duration::from_secs(10);
/// How long a stopping server waits for a peer to take more of its last replies.
pub const STOP_GRACE: Duration = Duration::from_secs(2);

/// A connection's shared memory: two pages for lock messages, and about a socket's buffer for any others.
pub const NARROW_RINGS_BYTES: usize = 8 << 10;
pub const WIDE_RINGS_BYTES: usize = 256 << 10;
/// Of all a server's connections: 16,384 narrow ones, a quarter of the mappings that Linux allows a process.
pub const MAX_SHARED_BYTES: usize = 128 * MIB;
/// The network thread looks at each of these in every turn. Other rings have a doorbell.
pub const MAX_POLLED_RINGS: usize = 64;

/// A TLS handshake step must fit in an empty socket buffer. Real chains take 1 to 5 KiB.
#[cfg(feature = "tls")]
pub const MAX_CERTIFICATE_CHAIN_BYTES: usize = 12 << 10;
/// Several times a system's whole bundle of authorities.
#[cfg(feature = "tls")]
pub const MAX_PEM_FILE_BYTES: usize = 4 * MIB;
/// A dial waits this long for its certificate files, and then uses what it read last. A file system
/// that hangs costs this once. A lock client waits less if its lease is short.
pub const MAX_CERTIFICATE_READ_TIME: Duration = Duration::from_secs(1);

/// Handlers block and nest, so the pool grows; this keeps it within common thread quotas.
pub const MAX_POOL_THREADS: usize = 4_096;
/// The `stack` option. The library's own frames, and a nested call's, need the least; `64K` is 64,000.
pub const HANDLER_STACK_BYTES: RangeInclusive<usize> = 64_000..=1024 * MIB;
/// The network thread has a handler's stack, for inline ones, but no less than this.
pub const MIN_NETWORK_STACK_BYTES: usize = 2 * MIB;
/// Procedures that are logged as wrongly called. Peers choose the numbers, and the lines must fit in a pipe.
pub const MAX_COMPLAINTS: usize = 256;
/// Calls waiting for a thread, and the bytes of their arguments.
pub const MAX_POOL_QUEUE: usize = 16_384;
pub const MAX_POOL_QUEUE_BYTES: usize = 256 * MIB;
/// While no thread can start and no handler ends, queued calls wait this long: the handlers may be waiting for them.
pub const MAX_WAIT_FOR_A_THREAD: Duration = Duration::from_secs(2);
/// Lab code listens first and registers afterwards, so a young server holds early calls.
pub const REGISTRATION_GRACE: Duration = Duration::from_millis(500);
pub const MAX_EARLY_CALL_BYTES: usize = 16 * MIB;

/// The C API's text of an error, kept for each thread: room for a path and a sentence about it.
pub const MAX_ERROR_TEXT_BYTES: usize = 1_023;

/// Log lines that wait for a slow logger: some ten thousand. More are dropped, and counted.
pub const MAX_WAITING_LOG_BYTES: usize = MIB;
/// How long an exit, or the freeing of a handle, waits for the logger to take them.
pub const LOG_FLUSH_TIME: Duration = Duration::from_secs(1);

/// The longest lock name: room for a path or a URL.
pub const MAX_NAME_BYTES: usize = 1_024;
/// Each is checked against the others, and joins a queue, in one step of the server.
pub const MAX_LOCKS_PER_CALL: usize = 256;
/// Releases that nobody waits for and the server has yet to confirm; the next one waits.
pub const MAX_UNCONFIRMED_RELEASES: usize = 1_024;
/// The most slots of one lock, and the most that one call takes: they are found and listed in one step.
pub const MAX_SLOTS: u32 = 1_024;
/// The longest value. Every hold and waiter may have one, so it is no longer than a name.
pub const MAX_VALUE_BYTES: usize = 1_024;
/// The longest minimum hold: enough for a monthly job.
pub const MAX_MINIMUM_HOLD: Duration = Duration::from_secs(31 * 86_400);
/// The state store lists them all, as it does sessions.
pub const MAX_TIMED_HOLDS: usize = 65_536;
/// Their names and slots. A directory writes them again whenever a session opens, which must stay quick.
pub const MAX_TIMED_HOLD_BYTES: usize = 4 * MIB;
/// Each keeps a name and a call, and is owed an answer when the leader changes.
pub const MAX_WATCHES: usize = 262_144;
/// Locks waited for with `deadlock=fail`. A search visits them all, and must end within a second.
pub const MAX_SEARCHED_WAITS: usize = 65_536;
/// Twice the million that the benchmark holds.
pub const MAX_LOCKS_PER_CLIENT: usize = 2_000_000;
/// Under 3 GiB with short names. A shared lock counts once for each holder.
pub const MAX_LOCKS: usize = 16_000_000;
/// A lock server's holds, values, waiters, sessions and watchers together: room for `MAX_LOCKS`. It takes
/// no more than a third of the memory that its process can get, which leaves the rest to reclaims, to the
/// RPC server and to its host.
pub const MAX_LOCK_SERVER_BYTES: usize = 4_095 * MIB;
pub const LOCK_SERVER_MEMORY_DIVISOR: usize = 3;
/// Leaves lanes free for the releases, cancels and renewals that go with them.
pub const MAX_WAITERS_PER_CLIENT: usize = 16_384;
pub const MAX_WAITERS: usize = 1_000_000;
/// The last quarter of that memory is kept for owners with fewer holds and waits than this.
pub const FEW_LOCKS: usize = 16;
/// A reclaim renews its lease only while the session has brought back a lock for each such time.
pub const RECLAIM_TIME_PER_LOCK: Duration = Duration::from_micros(200);
/// The locks that a client on the server's host can take again with no message. The oldest makes way.
pub const MAX_WORDS_PER_SESSION: usize = 1_024;
/// Of all sessions together. The figures for metrics read each of them.
pub const MAX_WORDS: usize = 65_536;
/// A client on `local:` takes a lock with no message only this soon after a look at the folder's path,
/// and a new server waits as long. So none is taken in a folder whose successor has granted one.
pub const PATH_CHECK_TIME: Duration = Duration::from_millis(5);
/// The state store lists them all, and a directory rewrites the list at each change.
pub const MAX_SESSIONS: usize = 65_536;
pub const MAX_PINNED_NAMES: usize = 65_536;
/// What a client asks for unless told otherwise, and so what a server that has lost its state waits out.
pub const DEFAULT_LEASE: Duration = Duration::from_secs(10);
/// Below this, ordinary scheduling delays would use up the margin.
pub const MIN_LEASE: Duration = Duration::from_millis(200);
/// A restart can wait a whole lease for a dead client.
pub const MAX_LEASE: Duration = Duration::from_secs(3_600);
/// The longest `label` option.
pub const MAX_LABEL_BYTES: usize = 256;
/// Locks that one client keeps without using; the oldest go back first.
pub const MAX_CACHED_LOCKS: usize = 16_384;
/// Callbacks of one kind that a client runs at once; losing a million locks starts no more.
pub const MAX_CALLBACK_THREADS: usize = 64;
/// Callbacks of one kind that wait for a thread. None is dropped, so past this it is acquires that fail.
pub const MAX_WAITING_CALLBACKS: usize = 65_536;
/// The reasons that a client keeps: one for each broken lock, and one for each lost session.
pub const MAX_REMEMBERED_LOSSES: usize = 1_024;
/// Lost grants of one lock that a program was told of, took again and never released. Past this the oldest is
/// forgotten, since such a program may never release them.
pub const MAX_UNRELEASED_LOSSES: usize = 64;
/// Of a breaker's identity, as its holders are told it. Keeps a list of recalls inside one frame.
pub const MAX_BREAKER_CHARS: usize = 128;
/// Keeps a reclaim, or a list of recalls, well inside one frame.
pub const MAX_NAMES_PER_MESSAGE: usize = 4_096;
/// Likewise, for claims that have slots or a value.
pub const MAX_ATTACHMENTS_PER_MESSAGE: usize = 1_024;
/// Operators break a few locks at a time, and each break may visit every holder of its lock.
pub const MAX_PENDING_BREAKS: usize = 256;
/// Broken grants in one session's record, which is written whole and must fit in an etcd request.
pub const MAX_STORED_BREAKS: usize = 256;
/// Room for every session to open, and every name to be pinned, twice over.
pub const MAX_CALLS_AWAITING_STORE: usize = 262_144;
/// A write that takes longer counts as failing, since a disk that hangs reports nothing. It is half
/// a client's default timeout, so that the client hears why.
pub const MAX_STORE_WRITE_TIME: Duration = Duration::from_secs(5);
/// Closes and evictions of one session; they are answered in one step.
pub const MAX_CALLS_AWAITING_END: usize = 256;
/// Each may take a millisecond, so the last is answered within a client's timeout.
pub const MAX_PENDING_REPORTS: usize = 4_096;
/// Keeps a server's condition inside one frame.
pub const MAX_AWAITED_LISTED: usize = 1_000;
/// Watching a process takes a descriptor. A real client has a connection for its one session, so
/// this keeps one connection with many sessions from taking all the descriptors.
pub const MAX_UNCONNECTED_WATCHES: usize = 64;
/// Keep a status page inside one frame, and its making under a millisecond.
pub const MAX_PARTIES_PER_LOCK: usize = 1_000;
pub const MAX_PARTIES_PER_PAGE: usize = 1_000;
/// Some twenty thousand rules.
pub const MAX_ACCESS_FILE_BYTES: usize = MIB;
/// A status page may skip to each of its caller's prefixes, at the cost of listing a holder.
pub const MAX_PREFIXES_PER_RIGHT: usize = 1_000;
/// etcd heeds only a password's first 72 bytes.
#[cfg(feature = "etcd")]
pub const MAX_PASSWORD_FILE_BYTES: usize = 4 << 10;
/// A search asks each in turn.
pub const MAX_SERVERS: usize = 16;
