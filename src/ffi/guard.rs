//! What stands between C and Rust: no panic gets out, and every error leaves its text behind.

use std::cell::Cell;
use std::ffi::{c_char, c_int};
use std::io::Write;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering};

use super::logging;
use super::status::YFS_OK;
use crate::limits::MAX_ERROR_TEXT_BYTES;
use crate::sys::NoCancel;
use crate::{Error, ErrorKind, Result};

thread_local! {
    // It has no destructor, so it is still there for `atexit` handlers and static destructors.
    static LAST_ERROR: Cell<[u8; MAX_ERROR_TEXT_BYTES + 1]> = const { Cell::new([0; MAX_ERROR_TEXT_BYTES + 1]) };
}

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
        Err(_) => record(&ErrorKind::Internal.because("internal error in yfs; set YFS_LOG=error to see it")),
    }
}

#[inline]
fn set_up_once() {
    // Not a `Once`, which a fork could leave locked. Setting up twice does no harm.
    static DONE: AtomicBool = AtomicBool::new(false);
    if !DONE.load(Ordering::Acquire) {
        logging::install();
        // The default hook prints, and a guest does not.
        panic::set_hook(Box::new(|panic| log::error!("{panic}")));
        DONE.store(true, Ordering::Release);
    }
}

/// Makes this the thread's last error, and returns its status.
#[cold]
pub(super) fn record(error: &Error) -> c_int {
    let mut text = [0; MAX_ERROR_TEXT_BYTES + 1];
    // Running out of room cuts the text, perhaps inside a character.
    let _ = write!(&mut text[..MAX_ERROR_TEXT_BYTES], "{error}");
    if let Err(cut) = str::from_utf8(&text) {
        text[cut.valid_up_to()] = 0;
    }
    LAST_ERROR.set(text);
    error.kind().code()
}

pub(super) fn last_error() -> *const c_char {
    LAST_ERROR.with(|text| text.as_ptr().cast())
}

/// cbindgen:ignore
#[cfg(debug_assertions)]
#[unsafe(no_mangle)]
extern "C" fn yfs_test_panic_at(site: u8) {
    crate::fault::ARMED.store(site, Ordering::SeqCst);
}
