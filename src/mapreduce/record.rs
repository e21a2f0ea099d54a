//! How keys and values lie in memory and in files: each is a LEB128 length, then its bytes.

use std::ops::Range;

use super::limits::MAX_RECORD_BYTES;
use crate::{ErrorKind, Result};

#[inline]
pub(super) fn put_length(mut length: usize, mut push: impl FnMut(u8)) {
    while length >= 0x80 {
        push(length as u8 | 0x80);
        length >>= 7;
    }
    push(length as u8);
}

#[inline]
pub(super) fn put_record(out: &mut Vec<u8>, key: &[u8], value: &[u8]) {
    for field in [key, value] {
        put_length(field.len(), |byte| out.push(byte));
        out.extend_from_slice(field);
    }
}

/// The place of the field that starts at `at`, in bytes that we wrote.
#[inline]
pub(super) fn field_at(bytes: &[u8], mut at: usize) -> Range<usize> {
    let (mut length, mut shift) = (0, 0);
    loop {
        let byte = bytes[at];
        at += 1;
        length |= usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return at..at + length;
        }
        shift += 7;
    }
}

#[inline]
pub(super) fn check_size(bytes: usize) -> Result<()> {
    if bytes <= MAX_RECORD_BYTES {
        return Ok(());
    }
    Err(ErrorKind::Limit.because(format!("a record is over {MAX_RECORD_BYTES} bytes")))
}

/// The first bytes of `key`, padded with zeros, as a number that sorts as they do.
#[inline]
pub(super) fn prefix(key: &[u8]) -> u64 {
    match key.first_chunk() {
        Some(first) => u64::from_be_bytes(*first),
        None => (key.iter().zip((0..8).rev()))
            .fold(0, |prefix, (&byte, place)| prefix | u64::from(byte) << (8 * place)),
    }
}

/// The lab's partition function, on 32-bit FNV-1a.
#[inline]
pub(super) fn partition(key: &[u8], reduces: u32) -> u32 {
    if reduces == 1 {
        return 0;
    }
    let step = |hash: u32, &byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
    (key.iter().fold(0x811c_9dc5, step) & 0x7fff_ffff) % reduces
}
