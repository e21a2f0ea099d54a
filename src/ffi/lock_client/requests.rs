//! Acquiring from an event loop.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;

use super::general::{read_locks, yfs_lock};
use super::yfs_lock_client;
use crate::ErrorKind;
use crate::ffi::arguments::{required, timeout};
use crate::ffi::guard::guard;
use crate::ffi::handle::hold;
use crate::ffi::last_error::record;
use crate::ffi::status::YFS_OK;
use crate::lock::RequestId;

/// How a request ended: what lock_client_acquire_all would have given.
#[repr(C)]
pub struct yfs_finished {
    pub request: u64,
    /// 0 unless the status is YFS_OK.
    pub token: u64,
    pub status: c_int,
}

/// Starts lock_client_acquire_all without blocking. On YFS_OK, lock_client_next will report the
/// end of `*request` exactly once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lock_client_start(
    client: *mut yfs_lock_client,
    locks: *const yfs_lock,
    count: usize,
    ms: u32,
    request: Option<&mut MaybeUninit<u64>>,
) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        let (handle, locks) =
            unsafe { (hold(client)?, read_locks(locks, count, |name, mode| (name, mode))?) };
        required(request, "request")?.write(handle.client.start(&locks, timeout(ms))?.0);
        Ok(())
    })
}

/// Gives a descriptor that polls readable while lock_client_next has something. It belongs to the
/// client: do not read or close it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lock_client_fd(
    client: *mut yfs_lock_client,
    fd: Option<&mut MaybeUninit<c_int>>,
) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        required(fd, "fd")?.write(unsafe { hold(client) }?.client.fd()?.as_raw_fd());
        Ok(())
    })
}

/// Takes the next request that has ended, or gives YFS_NOENT. If that request failed,
/// yfs_last_error() says why.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lock_client_next(
    client: *mut yfs_lock_client,
    finished: Option<&mut MaybeUninit<yfs_finished>>,
) -> c_int {
    guard(|| {
        let finished = required(finished, "finished")?;
        // SAFETY: the header's rules.
        let next = unsafe { hold(client) }?.client.next()?.ok_or(ErrorKind::NotFound)?;
        let (status, token) = next.result.map_or_else(|error| (record(&error), 0), |token| (YFS_OK, token));
        finished.write(yfs_finished { request: next.request.0, token, status });
        Ok(())
    })
}

/// Ends a request with YFS_CANCELLED, unless it is granted first: lock_client_next says which.
/// YFS_NOENT if it has ended already.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lock_client_cancel_request(client: *mut yfs_lock_client, request: u64) -> c_int {
    // SAFETY: the header's rules.
    guard(|| unsafe { hold(client) }?.client.cancel_request(RequestId(request)))
}
