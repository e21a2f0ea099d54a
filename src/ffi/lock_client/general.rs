//! Locks by name: several at once, in either mode.

use std::cell::Cell;
use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;

use smallvec::SmallVec;

use super::yfs_lock_client;
use crate::ffi::arguments::{array, timeout};
use crate::ffi::guard::guard;
use crate::ffi::handle::{call_with_shortcut, hold};
use crate::ffi::status::YFS_OK;
use crate::lock::{GrantToken, Mode, Name};
use crate::{Error, ErrorKind, Result};

/// A lock's mode: one holder alone, or any number that are all shared.
pub const YFS_EXCLUSIVE: c_int = 0;
pub const YFS_SHARED: c_int = 1;

/// A lock to take. Its name is any 1 to 1,024 bytes, and needs no final NUL.
#[repr(C)]
pub struct yfs_lock {
    pub name: *const c_char,
    pub length: usize,
    pub mode: c_int,
}

/// Safety: the header's rules.
pub(super) unsafe fn read_name(name: *const c_char, length: usize) -> Result<Name> {
    // SAFETY: the caller's promise.
    unsafe { array(name.cast::<u8>(), length, "name") }.map(Name::from)
}

/// Safety: the header's rules.
pub(super) unsafe fn read_locks<T>(
    locks: *const yfs_lock,
    count: usize,
    make: impl Fn(Name, Mode) -> T,
) -> Result<SmallVec<[T; 4]>> {
    let mut items = SmallVec::new();
    // SAFETY: the caller's promise.
    for lock in unsafe { array(locks, count, "locks") }? {
        // SAFETY: the caller's promise.
        let (name, mode) = unsafe { read_lock(lock) }?;
        items.push(make(name.into(), mode));
    }
    Ok(items)
}

/// Safety: the header's rules.
#[inline]
unsafe fn read_lock(lock: &yfs_lock) -> Result<(&[u8], Mode)> {
    let mode = match lock.mode {
        YFS_EXCLUSIVE => Mode::Exclusive,
        YFS_SHARED => Mode::Shared,
        other => return Err(bad_mode(other)),
    };
    // SAFETY: the caller's promise.
    Ok((unsafe { array(lock.name.cast(), lock.length, "name") }?, mode))
}

#[cold]
fn bad_mode(mode: c_int) -> Error {
    ErrorKind::Invalid.because(format!("mode {mode} is not YFS_EXCLUSIVE or YFS_SHARED"))
}

/// For the short way, which serves one lock and leaves every error to the long way.
///
/// Safety: the header's rules.
#[inline]
unsafe fn only_lock<'a>(locks: *const yfs_lock, count: usize) -> Option<(&'a [u8], Mode)> {
    // SAFETY: the caller's promise.
    if count == 1 { unsafe { read_lock(locks.as_ref()?) }.ok() } else { None }
}

/// Takes all of the locks or none; their order does not matter. Blocks up to `ms`, where 0 only
/// tries and YFS_FOREVER has no limit. YFS_RETRY means that they were not obtained.
/// `token`, which may be NULL, gets the fencing token of this grant.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lock_client_acquire_all(
    client: *mut yfs_lock_client,
    locks: *const yfs_lock,
    count: usize,
    ms: u32,
    token: Option<&mut MaybeUninit<u64>>,
) -> c_int {
    let (gets_token, granted) = (token.is_some(), Cell::new(GrantToken::NONE));
    // SAFETY: the header's rules.
    let status = unsafe {
        call_with_shortcut(
            client,
            |handle| {
                let (name, mode) = only_lock(locks, count)?;
                granted.set(handle.client.take(name, mode, gets_token)?);
                Some(())
            },
            |handle| {
                let locks = read_locks(locks, count, |name, mode| (name, mode))?;
                granted.set(handle.client.acquire_the_long_way(&locks, None, timeout(ms), gets_token)?);
                Ok(())
            },
        )
    };
    if let (Some(token), YFS_OK) = (token, status) {
        token.write(granted.get().0);
    }
    status
}

/// Releases locks, as lock_client_release does. A `token` says which grant is meant; with 0 it is
/// the calling thread's own, if that has one. The modes need not be those of the acquire.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lock_client_release_all(
    client: *mut yfs_lock_client,
    locks: *const yfs_lock,
    count: usize,
    token: u64,
) -> c_int {
    // SAFETY: the header's rules.
    unsafe { release(client, locks, count, token, false) }
}

/// lock_client_release_all, for a guard object that has shown its token to nobody and never will.
/// The next acquire on one host may then get the same token, and so is not held to the tokens' pace.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lock_client_release_unread(
    client: *mut yfs_lock_client,
    locks: *const yfs_lock,
    count: usize,
    token: u64,
) -> c_int {
    // SAFETY: the header's rules.
    unsafe { release(client, locks, count, token, token != 0) }
}

/// Safety: the header's rules.
unsafe fn release(
    client: *mut yfs_lock_client,
    locks: *const yfs_lock,
    count: usize,
    token: u64,
    is_unread: bool,
) -> c_int {
    let token = (token != 0).then_some(GrantToken(token));
    // SAFETY: the caller's promise.
    unsafe {
        call_with_shortcut(
            client,
            |handle| handle.client.put_one_back(only_lock(locks, count)?.0, token, is_unread).then_some(()),
            |handle| handle.client.release_the_long_way(&read_locks(locks, count, |name, _| name)?, token),
        )
    }
}

/// lock_client_token for a named lock. `grant` is the token of the grant that is meant, or 0 as for
/// lock_client_release_all. `token` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lock_client_check(
    client: *mut yfs_lock_client,
    name: *const c_char,
    length: usize,
    grant: u64,
    token: Option<&mut MaybeUninit<u64>>,
) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        let (handle, name) = unsafe { (hold(client)?, read_name(name, length)?) };
        let held = match grant {
            0 => handle.client.token(&name)?,
            _ => handle.client.check(&name, grant).map(|()| grant)?,
        };
        if let Some(token) = token {
            token.write(held);
        }
        Ok(())
    })
}

/// Ends every wait of this client for the lock with YFS_CANCELLED, except one that is granted
/// first. YFS_NOENT if nothing waits for it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lock_client_cancel(
    client: *mut yfs_lock_client,
    name: *const c_char,
    length: usize,
) -> c_int {
    // SAFETY: the header's rules.
    guard(|| unsafe { hold(client)?.client.cancel(&read_name(name, length)?) })
}
