//! A call as a handler sees it.

use std::cell::Cell;
use std::ffi::{CString, c_char, c_int};
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::OnceLock;

use super::arguments::{c_string, fill_sized, required};
use super::guard::guard;
use super::marshall::yfs_marshall;
use super::status::{YFS_BAD_ARGUMENTS, YFS_FOREVER};
use super::unmarshall::yfs_unmarshall;
use crate::rpc::Call;
use crate::sys::Origin;
use crate::{Error, ErrorKind, Result};

/// A call that is owed its reply.
pub struct yfs_call {
    call: Call,
    origin: Origin,
    /// The caller's address and name, once they have been asked for.
    peer: OnceLock<(CString, Option<CString>)>,
}

impl yfs_call {
    pub(super) fn new(mut call: Call, origin: Origin) -> (Self, yfs_unmarshall) {
        let args = yfs_unmarshall::new(call.take_arguments());
        (Self { call, origin, peer: OnceLock::new() }, args)
    }

    /// YFS_BAD_ARGUMENTS is also -ENOENT, so it means "did not run" only if the arguments have a `misfit`.
    pub(super) fn answer(
        self,
        status: c_int,
        result: Result<Vec<u8>>,
        misfit: impl FnOnce() -> Option<Error>,
    ) {
        let misfit = if status == YFS_BAD_ARGUMENTS { misfit() } else { None };
        match (misfit, result) {
            (Some(cause), _) | (None, Err(cause)) => self.call.fail(cause),
            (None, Ok(result)) => self.call.reply_bytes(status, result),
        }
    }
}

type Current = (*const yfs_call, *const yfs_unmarshall);
const NONE: Current = (ptr::null(), ptr::null());

thread_local! {
    /// The call whose handler runs on this thread, and its arguments.
    static CURRENT: Cell<Current> = const { Cell::new(NONE) };
}

pub(super) fn as_current<T>(
    call: *const yfs_call,
    args: *const yfs_unmarshall,
    handler: impl FnOnce() -> T,
) -> T {
    // A handler that stops its server may run others on its own thread.
    let outer = CURRENT.replace((call, args));
    let result = handler();
    CURRENT.set(outer);
    result
}

/// The call whose handler runs on this thread, or NULL. It is lent until the handler returns, or until
/// a deferred handler's call is answered or passed on. Any thread may use it meanwhile.
#[unsafe(no_mangle)]
pub extern "C" fn rpcs_current_call() -> *const yfs_call {
    CURRENT.get().0
}

/// How many more milliseconds the caller will wait, counted from the call's arrival. YFS_FOREVER if it
/// has no timeout or does not tell it, as the lab's own library does not; and for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn rpcs_call_time_left(call: Option<&yfs_call>) -> u32 {
    let left = call.and_then(|call| call.call.time_left());
    left.and_then(|left| u32::try_from(left.as_millis()).ok()).unwrap_or(YFS_FOREVER)
}

/// Whether the caller has given up: its time has run out, or it has cancelled the call or freed its
/// client. A broken connection counts only after five minutes, since the call may be sent again. False for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn rpcs_call_abandoned(call: Option<&yfs_call>) -> bool {
    call.is_some_and(|call| call.call.is_abandoned())
}

/// Who made a call. Its texts are lent for the call's life. Set `size` to sizeof(yfs_peer) first.
#[repr(C)]
pub struct yfs_peer {
    pub size: usize,
    /// IP:PORT, or "unix".
    pub address: *const c_char,
    /// Under TLS, the name in its certificate; else NULL.
    pub name: *const c_char,
    /// On a Unix socket, the user and the process that connected; else -1.
    pub uid: i64,
    pub pid: i64,
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rpcs_call_peer(call: Option<&yfs_call>, peer: *mut yfs_peer) -> c_int {
    let read = || {
        let yfs_call { call, peer, .. } = required(call, "call")?;
        let terminated = |text: &str| CString::new(text).unwrap_or_default();
        let (address, name) =
            peer.get_or_init(|| (terminated(&call.peer_address()), call.peer_name().map(terminated)));
        Ok(yfs_peer {
            size: 0,
            address: address.as_ptr(),
            name: name.as_ref().map_or(ptr::null(), |name| name.as_ptr()),
            uid: call.peer_uid().map_or(-1, i64::from),
            pid: call.peer_pid().map_or(-1, i64::from),
        })
    };
    // SAFETY: the header's rules.
    guard(|| unsafe { fill_sized(peer, "peer", read) })
}

/// Answers a call with a status, as a yfs_handler_fn would return it, and a result, which may be NULL.
/// YFS_BAD_ARGUMENTS counts only from the handler itself, before it returns. Frees `call` whatever it
/// returns. It is safe, and sends nothing, once the server is gone.
#[unsafe(no_mangle)]
pub extern "C" fn rpcs_reply(
    call: Option<Box<yfs_call>>,
    status: c_int,
    result: Option<&yfs_marshall>,
) -> c_int {
    guard(|| {
        let ((call, args), result) = (claim(call)?, yfs_marshall::bytes(result));
        // SAFETY: `args` is NULL, or is lent to the handler that is making this call.
        call.answer(status, result.clone().map(<[u8]>::to_vec), || unsafe { args.as_ref() }?.misfit());
        result.map(drop)
    })
}

/// Like rpcs_reply, but the caller gets YFS_HANDLER, and finds `message` in its yfs_last_error().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rpcs_fail(call: Option<Box<yfs_call>>, message: *const c_char) -> c_int {
    guard(|| {
        let (yfs_call { call, .. }, _) = claim(call)?;
        // SAFETY: the header's rules.
        let message = unsafe { c_string(message, "message") }?;
        call.fail(ErrorKind::Handler.because(message.to_string_lossy()));
        Ok(())
    })
}

/// With its arguments, if its handler runs on this thread.
fn claim(call: Option<Box<yfs_call>>) -> Result<(yfs_call, *const yfs_unmarshall)> {
    let call = required(call, "call")?;
    let (_, args) = if ptr::eq(CURRENT.get().0, &*call) { CURRENT.replace(NONE) } else { NONE };
    // Leaked after a fork, since it may hold the last reference to the parent's server.
    let call = ManuallyDrop::new(*call);
    call.origin.check().map(|()| (ManuallyDrop::into_inner(call), args))
}
