//! The RPC server.

use std::ffi::{CString, c_char, c_int, c_void};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::arguments::{c_string, required, text, timeout};
use super::guard::guard;
use super::handle::{self, Handle, hold};
use super::marshall::yfs_marshall;
use super::status::YFS_BAD_ARGUMENTS;
use super::unmarshall::yfs_unmarshall;
use super::user_data::{UserData, yfs_destroy_fn};
use crate::ErrorKind;
use crate::rpc::{Call, Server};
use crate::sys::Origin;

/// An RPC server. It serves from its own threads.
pub struct yfs_rpcs {
    pub(super) server: Server,
    address: CString,
    stopped: AtomicBool,
}

/// A call that is owed its reply.
pub struct yfs_call {
    call: Call,
    origin: Origin,
}

/// Serves a call. Runs on a pool thread, perhaps several at once, and may block and make calls.
/// `args` and `result` are borrowed until it returns. It returns the caller's status, zero or above,
/// or YFS_BAD_ARGUMENTS; the caller sees any other negative status as YFS_HANDLER.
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
/// interface, and port 0 a free one. Options: poll=off, shm=off, those for TLS, and count=N, which prints each
/// procedure's count after every N calls, in place of the lab's variable RPC_COUNT.
/// Blocks to look up a host name.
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

/// Refuses new calls, sends the replies of the running handlers, and frees the port for reuse at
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
    guard(|| {
        // SAFETY: the header's rules.
        let (user, server) = unsafe { (UserData::new(user, destroy), hold(server)?) };
        let handler = required(handler, "handler")?;
        server.server.register(procedure, move |mut call| {
            let (mut args, mut result) =
                (yfs_unmarshall::new(call.take_arguments()), yfs_marshall::default());
            // SAFETY: the header's rules; both objects outlive the call.
            let status = unsafe { handler(user.get(), &mut args, &mut result) };
            match (args.into_failure(), result.into_bytes()) {
                (Some(cause), _) if status == YFS_BAD_ARGUMENTS => call.fail(cause),
                (_, Err(cause)) => call.fail(cause),
                (_, Ok(result)) => call.reply_bytes(status, result),
            }
        })
    })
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
        server.server.register(procedure, move |mut call| {
            let mut args = yfs_unmarshall::new(call.take_arguments());
            // SAFETY: the header's rules; `args` outlives the call, and C owns the box.
            unsafe { handler(user.get(), &mut args, Box::into_raw(Box::new(yfs_call { call, origin }))) }
        })
    })
}

/// Removes a procedure's handler, or gives YFS_NOENT. Calls that have started run on.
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

/// Answers a call with a status, as a yfs_handler_fn would return it, and a result, which may be
/// NULL. Frees `call` whatever it returns. It is safe, and sends nothing, once the server is gone.
#[unsafe(no_mangle)]
pub extern "C" fn rpcs_reply(
    call: Option<Box<yfs_call>>,
    status: c_int,
    result: Option<&yfs_marshall>,
) -> c_int {
    guard(|| {
        let call = claim(call)?;
        let result = yfs_marshall::bytes(result);
        match &result {
            Ok(result) => call.reply_bytes(status, result.to_vec()),
            Err(cause) => call.fail(cause.clone()),
        }
        result.map(drop)
    })
}

/// Like rpcs_reply, but the caller gets YFS_HANDLER, and finds `message` in its yfs_last_error().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rpcs_fail(call: Option<Box<yfs_call>>, message: *const c_char) -> c_int {
    guard(|| {
        let call = claim(call)?;
        // SAFETY: the header's rules.
        let message = unsafe { c_string(message, "message") }?;
        call.fail(ErrorKind::Handler.because(message.to_string_lossy()));
        Ok(())
    })
}

fn claim(call: Option<Box<yfs_call>>) -> crate::Result<Call> {
    let yfs_call { call, origin } = *required(call, "call")?;
    // Leaked after a fork, since it may hold the last reference to the parent's server.
    let call = ManuallyDrop::new(call);
    origin.check().map(|()| ManuallyDrop::into_inner(call))
}
