//! The text of each thread's latest failure.

use std::cell::Cell;
use std::ffi::{c_char, c_int};
use std::io::Write;

use crate::Error;
use crate::limits::MAX_ERROR_TEXT_BYTES;

thread_local! {
    // It has no destructor, so it is still there for `atexit` handlers and static destructors.
    static LAST_ERROR: Cell<[u8; MAX_ERROR_TEXT_BYTES + 1]> = const { Cell::new([0; MAX_ERROR_TEXT_BYTES + 1]) };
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

pub(super) fn text() -> *const c_char {
    LAST_ERROR.with(|text| text.as_ptr().cast())
}
