//! Building a message.

use std::ffi::{c_char, c_int, c_void};
use std::mem::{self, MaybeUninit};

use super::arguments::{array, c_string, lend, required, swap};
use super::guard::guard_pure;
use crate::limits::MAX_FRAME_BYTES;
use crate::rpc::Encode;
use crate::rpc::protocol::marshal::Raw;
use crate::rpc::protocol::spare;
use crate::{Error, ErrorKind, Result};

/// Arguments or a result being written, in the lab's encoding; at most 10 MiB. The first failure
/// sticks, and fails whatever is given the marshall, so single writes need no check.
#[derive(Default)]
pub struct yfs_marshall {
    bytes: Vec<u8>,
    failure: Option<Error>,
}

impl yfs_marshall {
    /// NULL stands for an empty message.
    pub(super) fn bytes(marshall: Option<&Self>) -> Result<&[u8]> {
        marshall.map_or(Ok(&[]), |marshall| marshall.failure.clone().map_or(Ok(&marshall.bytes), Err))
    }

    pub(super) fn into_bytes(mut self) -> Result<Vec<u8>> {
        self.failure.take().map_or(Ok(mem::take(&mut self.bytes)), Err)
    }

    fn append(&mut self, size: usize, value: impl Encode) -> Result<()> {
        if size > MAX_FRAME_BYTES - self.bytes.len() {
            return Err(ErrorKind::Limit.because(format!("a message is limited to {MAX_FRAME_BYTES} bytes")));
        }
        spare::reserve(&mut self.bytes, size);
        value.encode(&mut self.bytes);
        Ok(())
    }
}

impl Drop for yfs_marshall {
    fn drop(&mut self) {
        spare::recycle(&mut self.bytes);
    }
}

fn write(marshall: Option<&mut yfs_marshall>, body: impl FnOnce(&mut yfs_marshall) -> Result<()>) -> c_int {
    guard_pure(|| {
        let marshall = required(marshall, "marshall")?;
        yfs_marshall::bytes(Some(marshall))?;
        let written = body(marshall);
        if let Err(error) = &written {
            marshall.failure = Some(error.clone());
        }
        written
    })
}

fn write_number(marshall: Option<&mut yfs_marshall>, value: impl Encode) -> c_int {
    write(marshall, |marshall| marshall.append(size_of_val(&value), value))
}

/// Makes an empty marshall. Never NULL.
#[unsafe(no_mangle)]
pub extern "C" fn marshall_new() -> Box<yfs_marshall> {
    Box::default()
}

#[unsafe(no_mangle)]
pub extern "C" fn marshall_free(marshall: Option<Box<yfs_marshall>>) {
    drop(marshall);
}

/// Empties it and forgets its failure, keeping its memory for the next message.
#[unsafe(no_mangle)]
pub extern "C" fn marshall_clear(marshall: Option<&mut yfs_marshall>) {
    if let Some(marshall) = marshall {
        marshall.bytes.clear();
        marshall.failure = None;
    }
}

/// Exchanges what two marshalls hold, with no copy. It does nothing if either is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn marshall_swap(one: *mut yfs_marshall, other: *mut yfs_marshall) {
    // SAFETY: the header's rules.
    unsafe { swap(one, other) }
}

/// These append a big-endian number. A vector or a map is a u32 count and then its elements.
#[unsafe(no_mangle)]
pub extern "C" fn marshall_bool(marshall: Option<&mut yfs_marshall>, value: bool) -> c_int {
    write_number(marshall, value)
}

#[unsafe(no_mangle)]
pub extern "C" fn marshall_u8(marshall: Option<&mut yfs_marshall>, value: u8) -> c_int {
    write_number(marshall, value)
}

#[unsafe(no_mangle)]
pub extern "C" fn marshall_u16(marshall: Option<&mut yfs_marshall>, value: u16) -> c_int {
    write_number(marshall, value)
}

#[unsafe(no_mangle)]
pub extern "C" fn marshall_u32(marshall: Option<&mut yfs_marshall>, value: u32) -> c_int {
    write_number(marshall, value)
}

#[unsafe(no_mangle)]
pub extern "C" fn marshall_i32(marshall: Option<&mut yfs_marshall>, value: i32) -> c_int {
    write_number(marshall, value)
}

#[unsafe(no_mangle)]
pub extern "C" fn marshall_u64(marshall: Option<&mut yfs_marshall>, value: u64) -> c_int {
    write_number(marshall, value)
}

#[unsafe(no_mangle)]
pub extern "C" fn marshall_i64(marshall: Option<&mut yfs_marshall>, value: i64) -> c_int {
    write_number(marshall, value)
}

/// Appends a string: its length, then its bytes, which may include NUL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn marshall_string(
    marshall: Option<&mut yfs_marshall>,
    bytes: *const c_char,
    length: usize,
) -> c_int {
    write(marshall, |marshall| {
        // SAFETY: the header's rules.
        let bytes = unsafe { array(bytes.cast::<u8>(), length, "bytes") }?;
        marshall.append(size_of::<u32>() + length, bytes)
    })
}

/// Appends bytes that are marshalled already, with no length before them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn marshall_raw(
    marshall: Option<&mut yfs_marshall>,
    bytes: *const c_void,
    length: usize,
) -> c_int {
    // SAFETY: the header's rules.
    write(marshall, |marshall| marshall.append(length, Raw(unsafe { array(bytes.cast(), length, "bytes") }?)))
}

/// Lends what has been written, until the marshall next changes. Do not append it to itself.
#[unsafe(no_mangle)]
pub extern "C" fn marshall_data(
    marshall: Option<&yfs_marshall>,
    bytes: Option<&mut MaybeUninit<*const c_char>>,
    length: Option<&mut MaybeUninit<usize>>,
) -> c_int {
    guard_pure(|| {
        let (bytes, length) = (required(bytes, "bytes")?, required(length, "length")?);
        lend(yfs_marshall::bytes(Some(required(marshall, "marshall")?))?, bytes, length);
        Ok(())
    })
}

/// Makes it fail, and gives YFS_HANDLER. If it is a handler's result, the caller gets that status, and
/// finds `message` in its yfs_last_error(): `return marshall_fail(result, "no such key");`
#[unsafe(no_mangle)]
pub unsafe extern "C" fn marshall_fail(marshall: Option<&mut yfs_marshall>, message: *const c_char) -> c_int {
    write(marshall, |_| {
        // SAFETY: the header's rules.
        let message = unsafe { c_string(message, "message") }?;
        Err(ErrorKind::Handler.because(message.to_string_lossy()))
    })
}
