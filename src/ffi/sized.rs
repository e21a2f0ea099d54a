//! Outputs that start with their own size, so that a later release can add fields.

use super::arguments::null;
use crate::{ErrorKind, Result};

/// Writes all but the size. Whoever adds a field must go on accepting the older sizes here.
///
/// Safety: `T` is `repr(C)` and starts with a `usize`; `out` is NULL, or has the size that it states.
pub(super) unsafe fn fill<T>(out: *mut T, name: &str, make: impl FnOnce() -> Result<T>) -> Result<()> {
    if out.is_null() {
        return Err(null(name));
    }
    // SAFETY: the caller's promise.
    let size = unsafe { out.cast::<usize>().read() };
    if size < size_of::<T>() {
        return Err(
            ErrorKind::Invalid.because(format!("set {name}->size to the struct's size; it is {size}"))
        );
    }
    let value = make()?;
    // SAFETY: it has room for a `T`, as was just checked.
    unsafe {
        out.write(value);
        out.cast::<usize>().write(size);
    }
    Ok(())
}
