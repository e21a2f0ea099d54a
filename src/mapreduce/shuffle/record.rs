//! How keys and values lie in memory and in files: each is a LEB128 length, then its bytes.

use std::ops::Range;

use crate::mapreduce::limits::MAX_RECORD_BYTES;
use crate::{ErrorKind, Result};

#[inline]
pub fn put_field(out: &mut Vec<u8>, field: &[u8]) {
    let mut length = field.len();
    while length >= 0x80 {
        out.push(length as u8 | 0x80);
        length >>= 7;
    }
    out.push(length as u8);
    if !field.is_empty() {
        out.extend_from_slice(field);
    }
}

#[inline]
pub fn put_record(out: &mut Vec<u8>, key: &[u8], value: &[u8]) {
    put_field(out, key);
    put_field(out, value);
}

/// The place of the field that starts at `at`, in bytes that we wrote.
#[inline]
pub fn field_at(bytes: &[u8], mut at: usize) -> Range<usize> {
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

/// The same in bytes from a file, which may be damaged.
#[inline]
pub fn checked_field_at(bytes: &[u8], mut at: usize) -> Option<Range<usize>> {
    let (mut length, mut shift) = (0, 0);
    while shift < u32::BITS {
        let byte = *bytes.get(at)?;
        at += 1;
        length |= usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return (length <= bytes.len() - at).then(|| at..at + length);
        }
        shift += 7;
    }
    None
}

#[inline]
pub fn check_size(bytes: usize) -> Result<()> {
    if bytes <= MAX_RECORD_BYTES {
        return Ok(());
    }
    Err(ErrorKind::Limit.because(format!("a record is over {MAX_RECORD_BYTES} bytes")))
}

/// The first bytes of `key`, padded with zeros, as a number that sorts as they do.
#[inline]
pub fn prefix(key: &[u8]) -> u64 {
    if let Some(first) = key.first_chunk() {
        return u64::from_be_bytes(*first);
    }
    // Reads that overlap cover every shorter length without a loop.
    if let (Some(&first), Some(&last)) = (key.first_chunk(), key.last_chunk()) {
        let [first, last] = [first, last].map(|half| u64::from(u32::from_be_bytes(half)));
        return first << 32 | last << (64 - 8 * key.len());
    }
    let byte = |at: usize| u64::from(key[at]) << (56 - 8 * at);
    if key.is_empty() { 0 } else { byte(0) | byte(key.len() / 2) | byte(key.len() - 1) }
}

/// The lab's partition function, on 32-bit FNV-1a.
#[inline]
pub fn partition(key: &[u8], reduces: u32) -> u32 {
    if reduces == 1 {
        return 0;
    }
    let step = |hash: u32, &byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
    (key.iter().fold(0x811c_9dc5, step) & 0x7fff_ffff) % reduces
}
