//! News from the lock client.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;

use super::general::read_name;
use super::yfs_lock_client;
use crate::ffi::arguments::required;
use crate::ffi::guard::guard;
use crate::ffi::handle::hold;
use crate::ffi::user_data::{UserData, yfs_destroy_fn};
use crate::lock::{LossCause, Name, Token};
use crate::{ErrorKind, Result};

/// Why a lock was lost: an operator broke it, the server no longer has the client's session, or the
/// client could not renew its lease. More causes may be added.
pub const YFS_LOSS_BROKEN: c_int = 1;
pub const YFS_LOSS_FORGOTTEN: c_int = 2;
pub const YFS_LOSS_NOT_RENEWED: c_int = 3;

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

fn closure(callback: yfs_loss_fn, user: UserData) -> Result<impl Fn(&Name, Token) + Send + Sync> {
    let callback = required(callback, "callback")?;
    Ok(move |name: &Name, token| {
        // SAFETY: the header's rules; the name outlives the call.
        unsafe { callback(user.get(), name.as_bytes().as_ptr().cast(), name.as_bytes().len(), token) }
    })
}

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
        handle.client.on_loss(closure(callback, user)?)
    })
}

/// Says why a grant was lost, given the name and token that the loss callback got. It sends no message.
/// `cause` gets a YFS_LOSS_* value. `text` gets the reason in words, with a final NUL, cut to fit in
/// `capacity` bytes. Either may be NULL. YFS_NOENT if no reason is known.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lock_client_loss_reason(
    client: *mut yfs_lock_client,
    name: *const c_char,
    length: usize,
    token: u64,
    cause: Option<&mut MaybeUninit<c_int>>,
    text: *mut c_char,
    capacity: usize,
) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        let (handle, name) = unsafe { (hold(client)?, read_name(name, length)?) };
        handle.client.origin().check()?;
        let loss = handle.client.loss_reason(&name, token);
        let loss =
            loss.ok_or_else(|| ErrorKind::NotFound.because(format!("no loss of lock {name} is known")))?;
        if let Some(cause) = cause {
            cause.write(match loss.cause() {
                LossCause::Broken => YFS_LOSS_BROKEN,
                LossCause::Forgotten => YFS_LOSS_FORGOTTEN,
                LossCause::NotRenewed => YFS_LOSS_NOT_RENEWED,
            });
        }
        if !text.is_null() && capacity > 0 {
            let mut words = loss.to_string();
            while words.len() >= capacity {
                words.pop();
            }
            words.push('\0');
            // SAFETY: by the header's rules `text` has room for `capacity` bytes, and these are no more.
            unsafe { text.copy_from_nonoverlapping(words.as_ptr().cast(), words.len()) };
        }
        Ok(())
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
        handle.client.on_return(closure(callback, user)?)
    })
}
