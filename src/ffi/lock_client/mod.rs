//! The lock client, and the calls that take a lock id.

mod general;

mod requests;

mod terms;

mod leader;

mod callbacks;

mod operator;

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;
use std::sync::Arc;

use super::arguments::{required, text, timeout};
use super::guard::guard;
use super::handle::{self, Handle, call_with_shortcut, hold};
use super::status::YFS_FOREVER;
use crate::lock::{Client, Mode, Name};
use crate::sys::Origin;

/// A client of a lock server. The client holds the locks, not a thread: any thread may release, and
/// a second acquire through the same client waits like anyone else's.
pub struct yfs_lock_client {
    client: Client,
}

impl Handle for yfs_lock_client {
    const NAME: &str = "client";

    fn origin(&self) -> Origin {
        self.client.origin()
    }

    fn close(self: &Arc<Self>) {
        self.client.close();
    }
}

/// Connects to a lock server. The address is as for rpcc_new, or several with commas between, and
/// then options, as in "a:7749,b:7749?lease=2s&cache=on". Blocks until it is connected, or for the
/// time in the option `timeout`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lock_client_new(
    address: *const c_char,
    out: Option<&mut MaybeUninit<*mut yfs_lock_client>>,
) -> c_int {
    guard(|| {
        let out = required(out, "out")?;
        // SAFETY: the header's rules.
        let client = Client::connect(unsafe { text(address, "address") }?)?;
        out.write(yfs_lock_client { client }.into_raw());
        Ok(())
    })
}

/// Releases the client's locks, ends its waits with YFS_CANCELLED, and frees it. Blocks briefly to
/// tell the server, and for a callback that is running on another thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lock_client_free(client: *mut yfs_lock_client) {
    // SAFETY: the header's rules.
    unsafe { handle::free(client) }
}

/// Takes a lock, exclusively. Blocks as long as it takes. Lock id 42 is the lock named "42".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lock_client_acquire(client: *mut yfs_lock_client, lid: u64) -> c_int {
    // SAFETY: the header's rules.
    unsafe { lock_client_acquire_timeout(client, lid, YFS_FOREVER) }
}

/// Blocks up to `ms` for a lock; 0 only tries. YFS_RETRY means that it was not obtained.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lock_client_acquire_timeout(
    client: *mut yfs_lock_client,
    lid: u64,
    ms: u32,
) -> c_int {
    // SAFETY: the header's rules.
    unsafe {
        call_with_shortcut(
            client,
            move |handle| handle.client.take(lid, Mode::Exclusive, false),
            move |handle| {
                let locks = [(Name::from(lid), Mode::Exclusive)];
                handle.client.acquire_the_long_way(&locks, None, timeout(ms), false)
            },
        )
    }
}

/// Releases a lock. YFS_IOERR if the client does not hold it, and YFS_LOST if it was lost while
/// held. Blocks for the server's answer, unless the lock stays cached or the client has release=async.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lock_client_release(client: *mut yfs_lock_client, lid: u64) -> c_int {
    // SAFETY: the header's rules.
    unsafe {
        call_with_shortcut(
            client,
            move |handle| handle.client.put_one_back(lid, None, false).then_some(()),
            move |handle| handle.client.release_the_long_way(&[Name::from(lid)], None),
        )
    }
}

/// Gives a lock's fencing token. YFS_OK only while the lock is held; it sends no message.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lock_client_token(
    client: *mut yfs_lock_client,
    lid: u64,
    token: Option<&mut MaybeUninit<u64>>,
) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        required(token, "token")?.write(unsafe { hold(client) }?.client.token(&lid.into())?);
        Ok(())
    })
}

/// Gives the number of grants that the server has made, of any lock. Only a classic server may
/// look at `lid`. Blocks for the server's answer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lock_client_stat(
    client: *mut yfs_lock_client,
    lid: u64,
    grants: Option<&mut MaybeUninit<u64>>,
) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        required(grants, "grants")?.write(unsafe { hold(client) }?.client.stat(lid)?);
        Ok(())
    })
}
