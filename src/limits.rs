//! Every limit of the RPC and lock layers, with its reason. `docs/limits.md` lists them for users.

use std::time::Duration;

const MIB: usize = 1 << 20;

/// The lab's largest frame, length field included.
pub const MAX_FRAME_BYTES: usize = 10 * MIB;
/// Calls in flight on one client. Each costs the server one saved reply.
pub const MAX_CALLS_PER_CLIENT: usize = 65_536;
/// Clients that a server remembers; past it the longest idle are forgotten, and then refused.
pub const MAX_CLIENTS: usize = 200_000;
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
/// Unsent bytes at which a connection is closed.
pub const MAX_OUTBOX_BYTES: usize = 128 * MIB;
/// How long a peer may leave a frame half sent, or our replies unread.
pub const MAX_STALL: Duration = Duration::from_secs(10);
/// How long a stopping server waits for peers to take its last replies.
pub const STOP_GRACE: Duration = Duration::from_secs(2);

/// A TLS handshake step must fit in an empty socket buffer. Real chains take 1 to 5 KiB.
pub const MAX_CERTIFICATE_CHAIN_BYTES: usize = 12 << 10;
/// Several times a system's whole bundle of authorities.
pub const MAX_PEM_FILE_BYTES: usize = 4 * MIB;

/// Handlers block and nest, so the pool grows; this keeps it within common thread quotas.
pub const MAX_POOL_THREADS: usize = 4_096;
/// Calls waiting for a thread, and the bytes of their arguments.
pub const MAX_POOL_QUEUE: usize = 16_384;
pub const MAX_POOL_QUEUE_BYTES: usize = 256 * MIB;
/// Lab code listens first and registers afterwards, so a young server holds early calls.
pub const REGISTRATION_GRACE: Duration = Duration::from_millis(500);
pub const MAX_EARLY_CALL_BYTES: usize = 16 * MIB;

/// The C API's text of an error, kept for each thread: room for a path and a sentence about it.
pub const MAX_ERROR_TEXT_BYTES: usize = 1_023;
