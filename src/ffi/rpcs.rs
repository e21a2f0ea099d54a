//! The RPC server.

use std::ffi::{CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{io, ptr};

use super::arguments::{fill_sized, required, text, timeout};
use super::call::{as_current, yfs_call};
use super::guard::guard;
use super::handle::{self, Handle, hold};
use super::marshall::yfs_marshall;
use super::unmarshall::yfs_unmarshall;
use super::user_data::{UserData, yfs_destroy_fn};
use crate::rpc::Server;
use crate::rpc::server::{Thread, not_registered};
use crate::sys::Origin;
use crate::{Error, Result};

/// An RPC server. It serves from its own threads.
pub struct yfs_rpcs {
    pub(super) server: Server,
    address: CString,
    stopped: AtomicBool,
}

/// Serves a call. Runs on a pool thread, perhaps several at once, and may block and make calls.
/// `args` and `result` are borrowed until it returns. It returns the caller's status, zero or above.
/// After `args` has failed it may return YFS_BAD_ARGUMENTS, which says that the call did not run. The
/// caller sees every other negative status, -ENOENT included, as YFS_HANDLER; marshall_fail adds a text.
pub type yfs_handler_fn = Option<
    unsafe extern "C" fn(user: *mut c_void, args: *mut yfs_unmarshall, result: *mut yfs_marshall) -> c_int,
>;

/// Like yfs_handler_fn, but it owns `call`, and gives that to rpcs_reply or rpcs_fail exactly once:
/// before it returns or later, from any thread. `args` is still borrowed only until it returns.
pub type yfs_deferred_handler_fn =
    Option<unsafe extern "C" fn(user: *mut c_void, args: *mut yfs_unmarshall, call: *mut yfs_call)>;

impl Handle for yfs_rpcs {
    const NAME: &str = "server";

    fn origin(&self) -> Origin {
        self.server.origin()
    }

    fn close(self: &Arc<Self>) {
        if !self.stopped.swap(true, Ordering::Relaxed) {
            let _ = self.server.stop(Duration::MAX);
        }
    }
}

/// Listens at once. The address is as for rpcc_new: a bare port means loopback, 0.0.0.0:PORT every
/// interface, and port 0 a free one. Blocks to look up a host name. Options:
///   handlers=N       at most N handlers run at once. Other calls queue, and one that could not finish
///                    in time gets YFS_LIMIT, and did not run. By default each call has a thread.
///   stack=SIZE       each handler's stack, such as 256KiB. The default is that of the process's threads.
///   print_errors=on  prints to stderr, once for each procedure, that it was called wrongly.
///   count=N          prints each procedure's count after every N calls, as the lab's RPC_COUNT does.
///   poll=off, shm=off, socket_mode=OCTAL, and those for TLS.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rpcs_new(
    address: *const c_char,
    out: Option<&mut MaybeUninit<*mut yfs_rpcs>>,
) -> c_int {
    guard(|| {
        let out = required(out, "out")?;
        // SAFETY: the header's rules.
        let server = Server::listen(unsafe { text(address, "address") }?)?;
        let address = CString::new(server.address()).unwrap_or_default();
        out.write(yfs_rpcs { server, address, stopped: AtomicBool::new(false) }.into_raw());
        Ok(())
    })
}

/// Refuses new and queued calls, sends the replies of the running handlers, and frees the port for reuse at
/// once. Blocks up to `ms` for those handlers; YFS_TIMEOUT means that it has stopped while some
/// still run. A handler may stop its own server.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rpcs_stop(server: *mut yfs_rpcs, ms: u32) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        let server = unsafe { hold(server) }?;
        server.stopped.store(true, Ordering::Relaxed);
        server.server.stop(timeout(ms))
    })
}

/// Frees the server. Unless rpcs_stop has been called, it first blocks in rpcs_stop(YFS_FOREVER).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rpcs_free(server: *mut yfs_rpcs) {
    // SAFETY: the header's rules.
    unsafe { handle::free(server) }
}

/// The TCP port; 0 for a Unix socket, and for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn rpcs_port(server: Option<&yfs_rpcs>) -> u16 {
    server.and_then(|server| server.server.port()).unwrap_or(0)
}

/// Where it listens, in the form that rpcc_new takes; lent for the server's life. NULL for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn rpcs_address(server: Option<&yfs_rpcs>) -> *const c_char {
    server.map_or(ptr::null(), |server| server.address.as_ptr())
}

/// Sets a procedure's handler, in place of any earlier one. Procedure 1 and those from 0xffffff00
/// up are reserved.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rpcs_reg(
    server: *mut yfs_rpcs,
    procedure: u32,
    handler: yfs_handler_fn,
    user: *mut c_void,
    destroy: yfs_destroy_fn,
) -> c_int {
    // SAFETY: the header's rules.
    guard(|| unsafe { register(server, Thread::Pool, procedure, handler, UserData::new(user, destroy)) })
}

/// Like rpcs_reg, for a handler that never blocks: it runs on the network thread. That saves two switches
/// between threads, but the server does nothing else meanwhile, so it suits work of a few microseconds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rpcs_reg_inline(
    server: *mut yfs_rpcs,
    procedure: u32,
    handler: yfs_handler_fn,
    user: *mut c_void,
    destroy: yfs_destroy_fn,
) -> c_int {
    // SAFETY: the header's rules.
    guard(|| unsafe { register(server, Thread::Network, procedure, handler, UserData::new(user, destroy)) })
}

/// Safety: the header's rules for `server` and `handler`.
unsafe fn register(
    server: *mut yfs_rpcs,
    thread: Thread,
    procedure: u32,
    handler: yfs_handler_fn,
    user: UserData,
) -> Result<()> {
    // SAFETY: the caller's promise.
    let (server, handler) = (unsafe { hold(server) }?, required(handler, "handler")?);
    let origin = server.origin();
    let serve = move |call| {
        let ((mut call, mut args), mut result) = (yfs_call::new(call, origin), yfs_marshall::default());
        let (lent, args_lent) = (&raw mut call, &raw mut args);
        // SAFETY: the header's rules; all three objects outlive the handler's run.
        let status = as_current(lent, args_lent, || unsafe { handler(user.get(), args_lent, &mut result) });
        call.answer(status, result.into_bytes(), || args.misfit());
    };
    server.server.register_on(thread, procedure, Box::new(serve))
}

/// Like rpcs_reg, for a handler that may reply after it has returned.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rpcs_reg_deferred(
    server: *mut yfs_rpcs,
    procedure: u32,
    handler: yfs_deferred_handler_fn,
    user: *mut c_void,
    destroy: yfs_destroy_fn,
) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        let (user, server) = unsafe { (UserData::new(user, destroy), hold(server)?) };
        let (handler, origin) = (required(handler, "handler")?, server.origin());
        server.server.register(procedure, move |call| {
            let (call, mut args) = yfs_call::new(call, origin);
            let (call, args) = (Box::into_raw(Box::new(call)), &raw mut args);
            // SAFETY: the header's rules; `args` outlives the handler's run, and C owns the box.
            as_current(call, args, || unsafe { handler(user.get(), args, call) })
        })
    })
}

/// Removes a procedure's handler, or gives YFS_NOENT. Calls that have arrived run on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rpcs_unreg(server: *mut yfs_rpcs, procedure: u32) -> c_int {
    // SAFETY: the header's rules.
    guard(|| unsafe { hold(server) }?.server.unregister(procedure))
}

/// While unreachable the server discards requests. For testing partitions.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rpcs_set_reachable(server: *mut yfs_rpcs, reachable: bool) -> c_int {
    // SAFETY: the header's rules.
    guard(|| unsafe { hold(server) }?.server.set_reachable(reachable))
}

/// Reads the server's TLS files again, if it has any; after a failure the old ones stay in force.
/// Blocks to read them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rpcs_reload(server: *mut yfs_rpcs) -> c_int {
    // SAFETY: the header's rules.
    guard(|| unsafe { hold(server) }?.server.reload())
}

/// The figures of one procedure, since it was first registered. A copy of a request is not counted.
/// Set `size` to sizeof(yfs_procedure_metrics) first.
#[repr(C)]
pub struct yfs_procedure_metrics {
    pub size: usize,
    /// Those that arrived; that the handler failed, or whose arguments did not fit; that did not run because
    /// the server was overloaded, short of threads or stopping; and that did not because their callers gave up.
    pub calls: u64,
    pub errors: u64,
    pub refusals: u64,
    pub abandoned: u64,
    /// As they are now: waiting for a thread, and started but not answered.
    pub queued: u64,
    pub running: u64,
    /// The calls that the handler answered, how long they took in all from their arrival, and how many
    /// of them took at most 100 us, 1 ms, and so on by tens to 100 s.
    pub time_count: u64,
    pub time_total_us: u64,
    pub time_buckets: [u64; 7],
}

/// Reads a procedure's figures, or gives YFS_NOENT if it is not registered. It never blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rpcs_metrics(
    server: *mut yfs_rpcs,
    procedure: u32,
    metrics: *mut yfs_procedure_metrics,
) -> c_int {
    let read = || {
        // SAFETY: the header's rules.
        let all = unsafe { hold(server) }?.server.metrics()?;
        let found =
            all.iter().find(|found| found.procedure == procedure).ok_or_else(|| not_registered(procedure))?;
        Ok(yfs_procedure_metrics {
            size: 0,
            calls: found.calls,
            errors: found.errors,
            refusals: found.refusals,
            abandoned: found.abandoned,
            queued: found.queued,
            running: found.running,
            time_count: found.time_count,
            time_total_us: found.time_total.as_micros() as u64,
            time_buckets: std::array::from_fn(|bucket| found.time_buckets[bucket].1),
        })
    };
    // SAFETY: the header's rules.
    guard(|| unsafe { fill_sized(metrics, "metrics", read) })
}

/// Gives every procedure's figures in Prometheus's text format, for you to serve or to write to a file, with the
/// number of calls to procedures that are not registered. Give `*text` to free(3). It never blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rpcs_metrics_text(
    server: *mut yfs_rpcs,
    text: Option<&mut MaybeUninit<*mut c_char>>,
) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        let (text, page) = (required(text, "text")?, unsafe { hold(server) }?.server.metrics_text()?);
        // SAFETY: it reads no more than the page's bytes.
        let copy = unsafe { libc::strndup(page.as_ptr().cast(), page.len()) };
        if copy.is_null() {
            return Err(Error::system("copy the metrics", io::Error::last_os_error()));
        }
        text.write(copy);
        Ok(())
    })
}
