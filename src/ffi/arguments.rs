//! C's arguments as Rust values, and its outputs.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::time::Duration;

use super::status::YFS_FOREVER;
use crate::{Error, ErrorKind, Result};

#[cold]
pub(super) fn null(name: &str) -> Error {
    ErrorKind::Invalid.because(format!("{name} is NULL"))
}

#[inline]
pub(super) fn required<T>(argument: Option<T>, name: &str) -> Result<T> {
    argument.ok_or_else(|| null(name))
}

/// Safety: `text` is NULL or a C string that outlives `'a`.
pub(super) unsafe fn c_string<'a>(text: *const c_char, name: &str) -> Result<&'a CStr> {
    // SAFETY: the caller's promise.
    required((!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }), name)
}

/// Safety: as for `c_string`.
pub(super) unsafe fn text<'a>(text: *const c_char, name: &str) -> Result<&'a str> {
    // SAFETY: the caller's promise.
    let text = unsafe { c_string(text, name) }?;
    text.to_str().map_err(|_| ErrorKind::Invalid.because(format!("{name} is not UTF-8: {text:?}")))
}

/// Safety: `items` is NULL or has `count` items that outlive `'a`.
#[inline]
pub(super) unsafe fn array<'a, T>(items: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    match count {
        0 => Ok(&[]),
        _ if items.is_null() => Err(null(name)),
        // What a negative length turns into.
        _ if count > isize::MAX as usize / size_of::<T>() => {
            Err(ErrorKind::Invalid.because(format!("{name} has an impossible length, {count}")))
        }
        // SAFETY: the caller's promise, and the checks above.
        _ => Ok(unsafe { std::slice::from_raw_parts(items, count) }),
    }
}

/// Safety: each is NULL or points at a value that nobody else is using. They may be the same.
pub(super) unsafe fn swap<T>(one: *mut T, other: *mut T) {
    if !one.is_null() && !other.is_null() {
        // SAFETY: the caller's promise.
        unsafe { one.swap(other) }
    }
}

/// Fills a caller's buffer, and gives the number of items.
///
/// Safety: `buffer` is NULL or has room for `capacity` items.
pub(super) unsafe fn fill<T: Copy>(
    items: &[T],
    (buffer, capacity): (*mut T, usize),
    count: &mut MaybeUninit<usize>,
    name: &str,
) -> Result<()> {
    if items.len() > capacity {
        return Err(
            ErrorKind::Limit.because(format!("{name} needs room for {}, and has {capacity}", items.len()))
        );
    }
    if !items.is_empty() {
        required(std::ptr::NonNull::new(buffer), name)?;
        // SAFETY: the caller's promise, and the checks above. `items` is our own memory.
        unsafe { buffer.copy_from_nonoverlapping(items.as_ptr(), items.len()) };
    }
    count.write(items.len());
    Ok(())
}

#[inline]
pub(super) fn timeout(ms: u32) -> Duration {
    if ms == YFS_FOREVER { Duration::MAX } else { Duration::from_millis(ms.into()) }
}

/// An empty Rust slice points at no memory, which `%.*s` and `memcpy` must not be given.
pub(super) fn lend(value: &[u8], bytes: &mut MaybeUninit<*const c_char>, length: &mut MaybeUninit<usize>) {
    bytes.write(if value.is_empty() { c"".as_ptr() } else { value.as_ptr().cast() });
    length.write(value.len());
}

/// For an output that starts with its own size, so that a later release can add fields. It writes all but
/// the size. Whoever adds a field must go on accepting the older sizes here.
///
/// Safety: `T` is `repr(C)` and starts with a `usize`; `out` is NULL, or has the size that it states.
pub(super) unsafe fn fill_sized<T>(out: *mut T, name: &str, make: impl FnOnce() -> Result<T>) -> Result<()> {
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
