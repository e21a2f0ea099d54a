//! The embedded lock server.

use std::ffi::{CString, c_char, c_int};
use std::mem::MaybeUninit;
use std::ptr;
use std::time::SystemTime;

use super::arguments::{fill_sized, required, text};
use super::guard::guard;
use super::handle::{free_box, hold};
use super::rpcs::yfs_rpcs;
use crate::lock::{Metrics, Server};

/// A lock server inside this process. It serves from its own threads.
pub struct yfs_lock_server {
    server: Server,
    address: CString,
}

impl yfs_lock_server {
    fn new(server: Server) -> Box<Self> {
        Box::new(Self { address: CString::new(server.address()).unwrap_or_default(), server })
    }
}

/// Listens at once. The address is as for rpcs_new. Locks survive a restart, for which it keeps state:
/// in PATH.state for unix:PATH, under ~/.local/state/yfs for a fixed port, and none for port 0. The option
/// state=DIR, as in "7749?state=/var/lib/locks", names another folder, and no_state=on keeps nothing.
/// Blocks to open the folder, and gives YFS_STORE if that cannot be written or is in use.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lock_server_new(
    address: *const c_char,
    out: Option<&mut MaybeUninit<Box<yfs_lock_server>>>,
) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        required(out, "out")?
            .write(yfs_lock_server::new(Server::listen(unsafe { text(address, "address") }?)?));
        Ok(())
    })
}

/// Serves locks on your own RPC server, which takes one lock server in its life. `options` is like
/// "state=DIR", or NULL. The two may be freed in either order. Keeps state, and blocks, as lock_server_new does.
/// It takes over the procedures 0x7001 to 0x7005 and 0x7100 to 0x71ff.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lock_server_attach(
    server: *mut yfs_rpcs,
    options: *const c_char,
    out: Option<&mut MaybeUninit<Box<yfs_lock_server>>>,
) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        let (rpcs, options) =
            unsafe { (hold(server)?, if options.is_null() { "" } else { text(options, "options")? }) };
        required(out, "out")?.write(yfs_lock_server::new(Server::attach(&rpcs.server, options)?));
        Ok(())
    })
}

/// Stops the server and frees it. Blocks until its threads have ended.
#[unsafe(no_mangle)]
pub extern "C" fn lock_server_free(server: Option<Box<yfs_lock_server>>) {
    free_box(server, |server| server.server.origin());
}

/// The TCP port; 0 for a Unix socket, and for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn lock_server_port(server: Option<&yfs_lock_server>) -> u16 {
    server.and_then(|server| server.server.port()).unwrap_or(0)
}

/// Where it listens, in the form that lock_client_new takes; lent for the server's life. NULL for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn lock_server_address(server: Option<&yfs_lock_server>) -> *const c_char {
    server.map_or(ptr::null(), |server| server.address.as_ptr())
}

/// Reads the access file and the TLS files again, as SIGHUP makes the daemon do; after a failure all
/// the old ones stay in force. Blocks to read them, so do not call it from a signal handler.
#[unsafe(no_mangle)]
pub extern "C" fn lock_server_reload(server: Option<&yfs_lock_server>) -> c_int {
    guard(|| required(server, "server")?.server.reload())
}

/// The figures of the daemon's /metrics. Set `size` to sizeof(yfs_metrics) first.
#[repr(C)]
pub struct yfs_metrics {
    pub size: usize,
    /// Counted since the server started.
    pub grants: u64,
    pub waits: u64,
    pub expiries: u64,
    pub breaks: u64,
    pub duplicates: u64,
    pub upgrades: u64,
    pub downgrades: u64,
    pub deadlocks: u64,
    /// As they are now.
    pub connections: u64,
    pub sessions: u64,
    pub held_locks: u64,
    pub waiters: u64,
    pub held_slots: u64,
    pub minimum_holds: u64,
    pub watchers: u64,
    /// The acquires that queued and were then granted, how long they waited in all, and how many of
    /// them waited at most 100 us, 1 ms, and so on by tens to 100 s.
    pub wait_time_count: u64,
    pub wait_time_total_us: u64,
    pub wait_time_buckets: [u64; 7],
    /// When its certificate expires, in seconds since 1970; 0 without TLS.
    pub certificate_expires: u64,
    /// It is not a standby, so clients belong here.
    pub active: bool,
    pub recovering: bool,
    pub store_failing: bool,
}

impl From<Metrics> for yfs_metrics {
    fn from(metrics: Metrics) -> Self {
        let expires =
            metrics.certificate_expires.and_then(|at| at.duration_since(SystemTime::UNIX_EPOCH).ok());
        Self {
            size: 0,
            grants: metrics.grants,
            waits: metrics.waits,
            expiries: metrics.expiries,
            breaks: metrics.breaks,
            duplicates: metrics.duplicates,
            upgrades: metrics.upgrades,
            downgrades: metrics.downgrades,
            deadlocks: metrics.deadlocks,
            connections: metrics.connections,
            sessions: metrics.sessions,
            held_locks: metrics.held_locks,
            waiters: metrics.waiters,
            held_slots: metrics.held_slots,
            minimum_holds: metrics.minimum_holds,
            watchers: metrics.watchers,
            wait_time_count: metrics.wait_time_count,
            wait_time_total_us: metrics.wait_time_total.as_micros() as u64,
            wait_time_buckets: std::array::from_fn(|bucket| metrics.wait_time_buckets[bucket].1),
            certificate_expires: expires.unwrap_or_default().as_secs(),
            active: metrics.active,
            recovering: metrics.recovering,
            store_failing: metrics.store_failing,
        }
    }
}

/// Blocks for the thread that serves locks, so success also shows that the server is healthy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lock_server_metrics(
    server: Option<&yfs_lock_server>,
    metrics: *mut yfs_metrics,
) -> c_int {
    // SAFETY: the header's rules, and the struct starts with its size.
    guard(|| unsafe {
        fill_sized(metrics, "metrics", || Ok(required(server, "server")?.server.metrics()?.into()))
    })
}
