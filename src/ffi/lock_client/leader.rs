//! Finding a lock's leader, and following it.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;

use super::general::read_name;
use super::yfs_lock_client;
use crate::ffi::arguments::{fill, required, timeout};
use crate::ffi::guard::guard;
use crate::ffi::handle::hold;
use crate::lock::{Leader, Watch};
use crate::{ErrorKind, Result};

/// What a program has seen of one lock's leader. It never goes back to an older one. It is for one
/// thread and one wait at a time, and may be freed at any time outside a call.
pub struct yfs_watch {
    watch: Watch,
}

/// Safety: the header's rules.
unsafe fn give_leader(
    leader: Option<Leader>,
    token: Option<&mut MaybeUninit<u64>>,
    (value, capacity): (*mut c_char, usize),
    length: Option<&mut MaybeUninit<usize>>,
) -> Result<()> {
    let length = required(length, "value_length")?;
    let leader = leader.ok_or_else(|| ErrorKind::NotFound.because("the lock has no leader"))?;
    // SAFETY: the caller's promise.
    unsafe { fill(&leader.value, (value.cast(), capacity), length, "value") }?;
    if let Some(token) = token {
        token.write(leader.token);
    }
    Ok(())
}

/// Gives the token and value of a lock's oldest holder, or YFS_NOENT. The value has no final NUL;
/// YFS_LIMIT if it does not fit. `token` may be NULL. Blocks for the server's answer, and while it recovers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lock_client_leader(
    client: *mut yfs_lock_client,
    name: *const c_char,
    length: usize,
    token: Option<&mut MaybeUninit<u64>>,
    value: *mut c_char,
    capacity: usize,
    value_length: Option<&mut MaybeUninit<usize>>,
) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        let (handle, name) = unsafe { (hold(client)?, read_name(name, length)?) };
        // SAFETY: the header's rules.
        unsafe { give_leader(handle.client.leader(&name)?, token, (value, capacity), value_length) }
    })
}

/// Makes a watch that has seen nothing, so that its first wait gives the present state.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn yfs_watch_new(
    name: *const c_char,
    length: usize,
    out: Option<&mut MaybeUninit<*mut yfs_watch>>,
) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        let watch = Watch::new(unsafe { read_name(name, length) }?);
        required(out, "out")?.write(Box::into_raw(Box::new(yfs_watch { watch })));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn yfs_watch_free(watch: Option<Box<yfs_watch>>) {
    drop(watch);
}

/// Blocks up to `ms`, and through any outage, until the leader or its value is not what the watch has
/// seen; yfs_watch_leader then gives it. YFS_RETRY means that there was no news.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lock_client_watch(
    client: *mut yfs_lock_client,
    watch: Option<&mut yfs_watch>,
    ms: u32,
) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        let (handle, watch) = (unsafe { hold(client) }?, required(watch, "watch")?);
        handle.client.next_leader(&mut watch.watch, timeout(ms)).map(drop)
    })
}

/// Starts lock_client_watch without blocking, as lock_client_start does. The token at its end is the
/// leader's, or 0 for none. Call yfs_watch_leader before the next wait, or that brings the same news.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lock_client_start_watch(
    client: *mut yfs_lock_client,
    watch: Option<&mut yfs_watch>,
    ms: u32,
    request: Option<&mut MaybeUninit<u64>>,
) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        let (handle, watch) = (unsafe { hold(client) }?, required(watch, "watch")?);
        required(request, "request")?.write(handle.client.start_watch(&mut watch.watch, timeout(ms))?.0);
        Ok(())
    })
}

/// Gives what the last wait brought, as lock_client_leader would, without blocking.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn yfs_watch_leader(
    watch: Option<&mut yfs_watch>,
    token: Option<&mut MaybeUninit<u64>>,
    value: *mut c_char,
    capacity: usize,
    value_length: Option<&mut MaybeUninit<usize>>,
) -> c_int {
    guard(|| {
        let leader = required(watch, "watch")?.watch.leader();
        // SAFETY: the header's rules.
        unsafe { give_leader(leader, token, (value, capacity), value_length) }
    })
}
