//! Reading a message.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;

use super::arguments::{array, c_string, lend, required, swap};
use super::guard::guard_pure;
use crate::rpc::protocol::{spare, wire};
use crate::rpc::{Decode, Reader};
use crate::{Error, ErrorKind, Result};

/// Arguments or a result being read. Missing bytes give YFS_BAD_ARGUMENTS, or YFS_BAD_REPLY in the result of a
/// call, since that did run. The first failure sticks, so it is enough to check unmarshall_done before you use the values.
pub struct yfs_unmarshall {
    bytes: Vec<u8>,
    position: usize,
    failure: Option<Error>,
    is_result: bool,
}

impl yfs_unmarshall {
    pub(super) fn new(bytes: Vec<u8>) -> Self {
        Self { bytes, position: 0, failure: None, is_result: false }
    }

    pub(super) fn of_result(bytes: Vec<u8>) -> Box<Self> {
        Box::new(Self { bytes, position: 0, failure: None, is_result: true })
    }

    /// Why the arguments do not fit, if they have been found not to.
    pub(super) fn misfit(&self) -> Option<Error> {
        self.failure.clone().filter(|failure| failure.kind() == ErrorKind::BadArguments)
    }
}

impl Drop for yfs_unmarshall {
    fn drop(&mut self) {
        spare::recycle(&mut self.bytes);
    }
}

fn read(unmarshall: Option<&mut yfs_unmarshall>, body: impl FnOnce(&mut Reader<'_>) -> Result<()>) -> c_int {
    guard_pure(|| {
        let yfs_unmarshall { bytes, position, failure, is_result } = required(unmarshall, "unmarshall")?;
        failure.clone().map_or(Ok(()), Err)?;
        let mut reader = Reader::new(&bytes[*position..]);
        if let Err(mut error) = body(&mut reader) {
            if *is_result && error.kind() == ErrorKind::BadArguments {
                error = wire::unexpected_reply(error);
            }
            *failure = Some(error.clone());
            return Err(error);
        }
        *position = bytes.len() - reader.rest().len();
        Ok(())
    })
}

fn read_number<T: Decode>(
    unmarshall: Option<&mut yfs_unmarshall>,
    value: Option<&mut MaybeUninit<T>>,
) -> c_int {
    read(unmarshall, |reader| {
        required(value, "value")?.write(reader.read()?);
        Ok(())
    })
}

/// Makes an unmarshall over a copy of the bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unmarshall_new(
    bytes: *const c_void,
    length: usize,
    out: Option<&mut MaybeUninit<Box<yfs_unmarshall>>>,
) -> c_int {
    guard_pure(|| {
        // SAFETY: the header's rules.
        let bytes = unsafe { array(bytes.cast(), length, "bytes") }?;
        required(out, "out")?.write(Box::new(yfs_unmarshall::new(bytes.to_vec())));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn unmarshall_free(unmarshall: Option<Box<yfs_unmarshall>>) {
    drop(unmarshall);
}

/// Exchanges what two unmarshalls hold, with no copy. In this way a handler can keep its arguments after it
/// has returned. Bytes that were lent go with the rest. It does nothing if either is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unmarshall_swap(one: *mut yfs_unmarshall, other: *mut yfs_unmarshall) {
    // SAFETY: the header's rules.
    unsafe { swap(one, other) }
}

/// These read a big-endian number.
#[unsafe(no_mangle)]
pub extern "C" fn unmarshall_bool(
    unmarshall: Option<&mut yfs_unmarshall>,
    value: Option<&mut MaybeUninit<bool>>,
) -> c_int {
    read_number(unmarshall, value)
}

#[unsafe(no_mangle)]
pub extern "C" fn unmarshall_u8(
    unmarshall: Option<&mut yfs_unmarshall>,
    value: Option<&mut MaybeUninit<u8>>,
) -> c_int {
    read_number(unmarshall, value)
}

#[unsafe(no_mangle)]
pub extern "C" fn unmarshall_u16(
    unmarshall: Option<&mut yfs_unmarshall>,
    value: Option<&mut MaybeUninit<u16>>,
) -> c_int {
    read_number(unmarshall, value)
}

#[unsafe(no_mangle)]
pub extern "C" fn unmarshall_u32(
    unmarshall: Option<&mut yfs_unmarshall>,
    value: Option<&mut MaybeUninit<u32>>,
) -> c_int {
    read_number(unmarshall, value)
}

#[unsafe(no_mangle)]
pub extern "C" fn unmarshall_i32(
    unmarshall: Option<&mut yfs_unmarshall>,
    value: Option<&mut MaybeUninit<i32>>,
) -> c_int {
    read_number(unmarshall, value)
}

#[unsafe(no_mangle)]
pub extern "C" fn unmarshall_u64(
    unmarshall: Option<&mut yfs_unmarshall>,
    value: Option<&mut MaybeUninit<u64>>,
) -> c_int {
    read_number(unmarshall, value)
}

#[unsafe(no_mangle)]
pub extern "C" fn unmarshall_i64(
    unmarshall: Option<&mut yfs_unmarshall>,
    value: Option<&mut MaybeUninit<i64>>,
) -> c_int {
    read_number(unmarshall, value)
}

/// Reads the count before a vector or a map, and refuses one that the bytes left cannot hold.
#[unsafe(no_mangle)]
pub extern "C" fn unmarshall_count(
    unmarshall: Option<&mut yfs_unmarshall>,
    count: Option<&mut MaybeUninit<usize>>,
) -> c_int {
    read(unmarshall, |reader| {
        required(count, "count")?.write(reader.count()?);
        Ok(())
    })
}

/// Reads a string. Its bytes have no final NUL, and are lent for the unmarshall's life.
#[unsafe(no_mangle)]
pub extern "C" fn unmarshall_string(
    unmarshall: Option<&mut yfs_unmarshall>,
    bytes: Option<&mut MaybeUninit<*const c_char>>,
    length: Option<&mut MaybeUninit<usize>>,
) -> c_int {
    read(unmarshall, |reader| {
        let (bytes, length) = (required(bytes, "bytes")?, required(length, "length")?);
        lend(reader.bytes()?, bytes, length);
        Ok(())
    })
}

/// Reads the next `length` bytes as they are. They are lent for the unmarshall's life.
#[unsafe(no_mangle)]
pub extern "C" fn unmarshall_raw(
    unmarshall: Option<&mut yfs_unmarshall>,
    length: usize,
    bytes: Option<&mut MaybeUninit<*const c_char>>,
) -> c_int {
    read(unmarshall, |reader| {
        lend(reader.take(length)?, required(bytes, "bytes")?, &mut MaybeUninit::uninit());
        Ok(())
    })
}

/// How many bytes are unread; 0 for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn unmarshall_remaining(unmarshall: Option<&yfs_unmarshall>) -> usize {
    unmarshall.map_or(0, |unmarshall| unmarshall.bytes.len() - unmarshall.position)
}

/// YFS_OK if every read has succeeded and no byte is left. Bytes left count as a failure.
#[unsafe(no_mangle)]
pub extern "C" fn unmarshall_done(unmarshall: Option<&mut yfs_unmarshall>) -> c_int {
    read(unmarshall, |reader| reader.clone().read_last())
}

/// Makes it fail as a read would, and gives YFS_BAD_ARGUMENTS. A handler that has done nothing yet
/// returns that, to tell its caller this message and that the call did not run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unmarshall_fail(
    unmarshall: Option<&mut yfs_unmarshall>,
    message: *const c_char,
) -> c_int {
    read(unmarshall, |_| {
        // SAFETY: the header's rules.
        let message = unsafe { c_string(message, "message") }?;
        Err(ErrorKind::BadArguments.because(message.to_string_lossy()))
    })
}
