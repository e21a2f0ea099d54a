//! The RPC client.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use super::arguments::{required, text, timeout};
use super::guard::{guard, guard_value};
use super::handle::{self, Handle, hold};
use super::last_error::record;
use super::marshall::yfs_marshall;
use super::unmarshall::yfs_unmarshall;
use crate::ErrorKind;
use crate::rpc::{Client, Ticket};
use crate::sys::Origin;

/// A client of one RPC server. A call runs at most once, however often the connection breaks.
pub struct yfs_rpcc(Client);

impl Handle for yfs_rpcc {
    const NAME: &str = "client";

    fn origin(&self) -> Origin {
        self.0.origin()
    }

    fn close(self: &Arc<Self>) {
        // One cancel would miss a thread that is in the library but has not begun its call.
        while Arc::strong_count(self) > 1 && self.0.cancel().is_ok() {
            std::thread::sleep(Duration::from_micros(100));
        }
    }
}

/// Makes a client without contacting the server. The address is PORT (on loopback), HOST:PORT,
/// [IPV6]:PORT or unix:PATH, and then options, as in "7749?retransmit=off&poll=off", shm=off, or those for TLS.
/// With retransmit=off a call is sent only once. With rebind=on the client goes on with a restarted
/// server: only calls that may have reached the old one get YFS_SERVER_RESTARTED. It does not block:
/// a host name that does not resolve makes rpcc_bind return YFS_UNREACHABLE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rpcc_new(
    address: *const c_char,
    out: Option<&mut MaybeUninit<*mut yfs_rpcc>>,
) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        let address = unsafe { text(address, "address") }?;
        required(out, "out")?.write(yfs_rpcc(Client::new(address)?).into_raw());
        Ok(())
    })
}

/// Cancels the calls in progress, blocks until their threads have left, and frees the client, with its
/// descriptor and the results that were not collected.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rpcc_free(client: *mut yfs_rpcc) {
    // SAFETY: the header's rules.
    unsafe { handle::free(client) }
}

/// Ties the client to the server now at its address; do it once, before any call. Blocks up to
/// `ms`, also for a server that starts late. A failed bind may be tried again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rpcc_bind(client: *mut yfs_rpcc, ms: u32) -> c_int {
    // SAFETY: the header's rules.
    guard(|| unsafe { hold(client) }?.0.bind(timeout(ms)))
}

/// Calls a procedure. Blocks up to `ms`. The handler can ask how long is left, but a timeout does
/// not stop it.
///
/// Returns the handler's status, zero or above, and then you own `*result`. A negative status is
/// the library's. `args` may be NULL for none, and `result` NULL to discard it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rpcc_call(
    client: *mut yfs_rpcc,
    procedure: u32,
    args: Option<&yfs_marshall>,
    result: Option<&mut MaybeUninit<Box<yfs_unmarshall>>>,
    ms: u32,
) -> c_int {
    guard_value(|| {
        // SAFETY: the header's rules.
        let reply =
            unsafe { hold(client) }?.0.call_bytes(procedure, yfs_marshall::bytes(args)?, timeout(ms))?;
        if let Some(result) = result {
            result.write(yfs_unmarshall::of_result(reply.value));
        }
        Ok(reply.status)
    })
}

/// Starts rpcc_call without blocking. `args` is copied. On YFS_OK, rpcc_next will report the end of
/// `*call` exactly once; otherwise the call did not run.
///
/// Calls that are started together share a write. One thread of the client's own, which begins with the
/// first, keeps them going: you need only wait for rpcc_fd.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rpcc_start(
    client: *mut yfs_rpcc,
    procedure: u32,
    args: Option<&yfs_marshall>,
    ms: u32,
    call: Option<&mut MaybeUninit<u64>>,
) -> c_int {
    guard(|| {
        let (call, args) = (required(call, "call")?, yfs_marshall::bytes(args)?);
        // SAFETY: the header's rules.
        call.write(unsafe { hold(client) }?.0.start_bytes(procedure, args, timeout(ms))?.0);
        Ok(())
    })
}

/// Gives a descriptor that polls readable when rpcc_next has something to do: then call that until it
/// gives YFS_NOENT. It belongs to the client: do not read or close it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rpcc_fd(client: *mut yfs_rpcc, fd: Option<&mut MaybeUninit<c_int>>) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        required(fd, "fd")?.write(unsafe { hold(client) }?.0.fd()?.as_raw_fd());
        Ok(())
    })
}

/// Takes the next started call that has ended, or gives YFS_NOENT. It does not block.
///
/// `*status` is what rpcc_call would have returned. If it is zero or above you own `*result`; otherwise that
/// is NULL, and yfs_last_error() says why. `result` may be NULL to discard it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rpcc_next(
    client: *mut yfs_rpcc,
    call: Option<&mut MaybeUninit<u64>>,
    status: Option<&mut MaybeUninit<c_int>>,
    result: Option<&mut MaybeUninit<Option<Box<yfs_unmarshall>>>>,
) -> c_int {
    guard(|| {
        let (call, status) = (required(call, "call")?, required(status, "status")?);
        // SAFETY: the header's rules.
        let finished = unsafe { hold(client) }?.0.next()?.ok_or(ErrorKind::NotFound)?;
        call.write(finished.call.0);
        status.write(finished.result.as_ref().map_or_else(record, |reply| reply.status));
        if let Some(result) = result {
            result.write(finished.result.ok().map(|reply| yfs_unmarshall::of_result(reply.value)));
        }
        Ok(())
    })
}

/// Ends a started call, which rpcc_next then reports as YFS_CANCELLED. It may have run, once, but a server
/// that still has it queued does not start it. YFS_NOENT if it has ended already. It does not block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rpcc_cancel_call(client: *mut yfs_rpcc, call: u64) -> c_int {
    // SAFETY: the header's rules.
    guard(|| unsafe { hold(client) }?.0.cancel_call(Ticket(call)))
}

/// The client's random number, which a classic server sees as its clt_nonce until a rebind; 0 with
/// retransmit=off, and for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn rpcc_id(client: Option<&yfs_rpcc>) -> u32 {
    client.map_or(0, |client| client.0.id())
}

/// Whether RPC_LOSSY was on when the client was made; false for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn rpcc_islossy(client: Option<&yfs_rpcc>) -> bool {
    client.is_some_and(|client| client.0.loss_percent() > 0)
}

/// Ends the calls in progress, started ones too, with YFS_CANCELLED; each may have run, once. Later
/// calls work as usual.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rpcc_cancel(client: *mut yfs_rpcc) -> c_int {
    // SAFETY: the header's rules.
    guard(|| unsafe { hold(client) }?.0.cancel())
}

/// While unreachable the client sends nothing, and its calls time out. For testing partitions.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rpcc_set_reachable(client: *mut yfs_rpcc, reachable: bool) -> c_int {
    // SAFETY: the header's rules.
    guard(|| unsafe { hold(client) }?.0.set_reachable(reachable))
}
