//! News from the lock client.

use std::ffi::{c_char, c_int, c_void};

use super::yfs_lock_client;
use crate::ffi::arguments::required;
use crate::ffi::guard::guard;
use crate::ffi::handle::hold;
use crate::ffi::user_data::{UserData, yfs_destroy_fn};

/// Hears that a held or cached lock is lost, and should stop the work that it protects. Runs on a
/// library thread, perhaps several at once. In a process that is running, it has a fifth of the
/// lease before anyone else can be granted the lock; a lock that an operator broke passes on when it returns.
/// `name` has no final NUL, and is borrowed until it returns. It may call the client.
pub type yfs_loss_fn =
    Option<unsafe extern "C" fn(user: *mut c_void, name: *const c_char, length: usize, token: u64)>;

/// Runs before a cached lock goes back to the server, which waits for it. Runs on a library thread,
/// or inside the release or free that gives the lock up.
/// The arguments are as for yfs_loss_fn: fence the flush with `token`, which lock_client_check accepts
/// until it returns. It may block and call the client, but not to acquire that lock.
pub type yfs_return_fn =
    Option<unsafe extern "C" fn(user: *mut c_void, name: *const c_char, length: usize, token: u64)>;

/// Sets the callback for lost locks, in place of any earlier one.
/// It reserves a thread for it, or gives YFS_SYSTEM.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lock_client_on_loss(
    client: *mut yfs_lock_client,
    callback: yfs_loss_fn,
    user: *mut c_void,
    destroy: yfs_destroy_fn,
) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        let (user, handle) = unsafe { (UserData::new(user, destroy), hold(client)?) };
        let callback = required(callback, "callback")?;
        handle.client.on_loss(move |name, token| {
            // SAFETY: the header's rules; the name outlives the call.
            unsafe { callback(user.get(), name.as_bytes().as_ptr().cast(), name.as_bytes().len(), token) }
        })
    })
}

/// Sets the callback for locks that leave the cache (cache=on), in place of any earlier one.
/// It reserves a thread for it, or gives YFS_SYSTEM.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lock_client_on_return(
    client: *mut yfs_lock_client,
    callback: yfs_return_fn,
    user: *mut c_void,
    destroy: yfs_destroy_fn,
) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        let (user, handle) = unsafe { (UserData::new(user, destroy), hold(client)?) };
        let callback = required(callback, "callback")?;
        handle.client.on_return(move |name, token| {
            // SAFETY: the header's rules; the name outlives the call.
            unsafe { callback(user.get(), name.as_bytes().as_ptr().cast(), name.as_bytes().len(), token) }
        })
    })
}
