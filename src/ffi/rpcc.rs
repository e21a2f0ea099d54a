//! The RPC client.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::time::Duration;

use super::arguments::{required, text, timeout};
use super::guard::{guard, guard_value};
use super::handle::{self, Handle, hold};
use super::marshall::yfs_marshall;
use super::unmarshall::yfs_unmarshall;
use crate::rpc::Client;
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

/// Cancels the calls in progress, blocks until they have left, and frees the client.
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

/// Calls a procedure. Blocks up to `ms`; a timeout does not stop the handler.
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
            result.write(Box::new(yfs_unmarshall::new(reply.value)));
        }
        Ok(reply.status)
    })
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

/// Ends the calls in progress with YFS_CANCELLED; each may have run, once. Blocks until they have
/// ended. Later calls work as usual.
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
