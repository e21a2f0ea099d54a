//! What stands between C and Rust: no panic gets out, and every error leaves its text behind.

use std::ffi::c_int;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering};

use super::last_error::record;
use super::logging;
use super::status::YFS_OK;
use crate::sys::{NoCancel, log_later};
use crate::{ErrorKind, Result};

/// Runs the body of an export.
#[inline]
pub(super) fn guard(body: impl FnOnce() -> Result<()>) -> c_int {
    guard_value(|| body().map(|()| YFS_OK))
}

/// For an export whose success is a number, zero or above.
#[inline]
pub(super) fn guard_value(body: impl FnOnce() -> Result<c_int>) -> c_int {
    let _no_cancel = NoCancel::enter();
    catch(body)
}

/// For a body that only computes: with no system call, it has no cancellation point to disable.
#[inline]
pub(super) fn guard_pure(body: impl FnOnce() -> Result<()>) -> c_int {
    catch(|| body().map(|()| YFS_OK))
}

#[inline]
fn catch(body: impl FnOnce() -> Result<c_int>) -> c_int {
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
        set_up_once();
        body()
    }));
    match outcome {
        Ok(Ok(value)) => value,
        Ok(Err(error)) => record(&error),
        Err(_) => record_panic(),
    }
}

#[cold]
pub(super) fn record_panic() -> c_int {
    record(&ErrorKind::Internal.because("internal error in yfs; set YFS_LOG=error to see it"))
}

#[inline]
fn set_up_once() {
    // Not a `Once`, which a fork could leave locked. Setting up twice does no harm.
    static DONE: AtomicBool = AtomicBool::new(false);
    if !DONE.load(Ordering::Acquire) {
        set_up();
        DONE.store(true, Ordering::Release);
    }
}

#[cold]
fn set_up() {
    logging::install();
    // The default hook prints, and a guest does not. Nor may this one wait for the log: it runs
    // before the unwinding that tells a holder of its loss.
    panic::set_hook(Box::new(|panic| log_later!(Error, "{panic}")));
}

/// cbindgen:ignore
#[cfg(debug_assertions)]
#[unsafe(no_mangle)]
extern "C" fn yfs_test_panic_at(site: u8) {
    crate::fault::ARMED.store(site, Ordering::SeqCst);
}
