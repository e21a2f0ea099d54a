//! Handles that many threads share. Each call holds a reference, so a free cannot pull the
//! object from under a blocked thread.

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::arguments::null;
use super::guard::{guard, record_panic};
use super::status::YFS_OK;
use crate::Result;
use crate::sys::Origin;

pub(super) trait Handle: Send + Sync + Sized {
    /// The parameter's name, for errors.
    const NAME: &str;

    fn origin(&self) -> Origin;

    /// Wakes the threads that are blocked in it, and stops its callbacks.
    fn close(self: &Arc<Self>);

    fn into_raw(self) -> *mut Self {
        Arc::into_raw(Arc::new(self)).cast_mut()
    }
}

/// Safety: `handle` is NULL, or came from `into_raw` and has not been freed.
#[inline]
pub(super) unsafe fn hold<T: Handle>(handle: *const T) -> Result<Arc<T>> {
    if handle.is_null() {
        return Err(null(T::NAME));
    }
    // SAFETY: C's own reference is alive, and this adds one for the `Arc` that is returned.
    unsafe {
        Arc::increment_strong_count(handle);
        Ok(Arc::from_raw(handle))
    }
}

/// `guard` and `hold`, at less cost when `shortcut`, which has no cancellation point, does the job.
/// It takes no reference, whose count all threads would write. Nor does it wait for anything that a
/// free would end, so no program can know that it has begun, and free the handle meanwhile.
///
/// Safety: as for `hold`.
#[inline]
pub(super) unsafe fn call_with_shortcut<T: Handle, R>(
    handle: *const T,
    shortcut: impl FnOnce(&T) -> Option<R>,
    long_way: impl FnOnce(&T) -> Result<R>,
) -> c_int {
    // SAFETY: the caller's promise.
    match catch_unwind(AssertUnwindSafe(|| unsafe { handle.as_ref() }.and_then(shortcut))) {
        Ok(Some(_)) => YFS_OK,
        // SAFETY: the caller's promise.
        Ok(None) => unsafe { call_the_long_way(handle, long_way) },
        Err(_) => record_panic(),
    }
}

/// Apart, so that a shortcut does not pay for its stack frame.
///
/// Safety: as for `hold`.
#[inline(never)]
unsafe fn call_the_long_way<T: Handle, R>(handle: *const T, long_way: impl FnOnce(&T) -> Result<R>) -> c_int {
    // SAFETY: the caller's promise.
    guard(|| long_way(&*unsafe { hold(handle) }?).map(drop))
}

/// Safety: as for `hold`.
pub(super) unsafe fn free<T: Handle>(handle: *mut T) {
    // SAFETY: the caller's promise.
    // After a fork it is leaked: its mutexes may be locked, and its sockets are the parent's.
    if unsafe { handle.as_ref() }.is_some_and(|handle| handle.origin().is_here()) {
        guard(|| {
            // SAFETY: this takes over C's own reference.
            unsafe { Arc::from_raw(handle) }.close();
            Ok(())
        });
    }
}

/// The same, for a handle that only C refers to.
pub(super) fn free_box<T>(handle: Option<Box<T>>, origin: impl FnOnce(&T) -> Origin) {
    guard(|| {
        match handle {
            Some(handle) if !origin(&handle).is_here() => std::mem::forget(handle),
            _ => drop(handle),
        }
        Ok(())
    });
}
