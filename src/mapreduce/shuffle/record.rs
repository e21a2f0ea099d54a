//! How keys and values lie in memory and in files: each is a LEB128 length, then its bytes.

use std::ops::Range;

use crate::mapreduce::limits::MAX_RECORD_BYTES;
use crate::{ErrorKind, Result};

/// Up to 16 bytes as a little-endian number. Most fields are that short, and moving them in
/// registers is much quicker than a call to `memcpy`.
#[inline(always)]
pub fn short(bytes: &[u8]) -> Option<u128> {
    // Reads that overlap cover every length without a loop.
    let length = bytes.len();
    if length > 16 {
        return None;
    }
    if let (9.., Some(&first), Some(&last)) = (length, bytes.first_chunk(), bytes.last_chunk()) {
        let rest = u64::from_le_bytes(last) >> (8 * (16 - length));
        return Some(u128::from(u64::from_le_bytes(first)) | u128::from(rest) << 64);
    }
    if let (Some(&first), Some(&last)) = (bytes.first_chunk(), bytes.last_chunk()) {
        let [first, last] = [first, last].map(|half| u64::from(u32::from_le_bytes(half)));
        return Some((first | last << (8 * (length - 4))).into());
    }
    let byte = |at: usize| u32::from(bytes[at]) << (8 * at);
    Some(if length == 0 { 0 } else { (byte(0) | byte(length / 2) | byte(length - 1)).into() })
}

/// Appends the first `length` bytes of a little-endian number.
#[inline(always)]
pub fn put_short(out: &mut Vec<u8>, bytes: u128, length: usize) {
    let end = out.len() + length;
    out.extend_from_slice(&bytes.to_le_bytes());
    out.truncate(end);
}

#[inline(always)]
pub fn put_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    match short(bytes) {
        Some(number) => put_short(out, number, bytes.len()),
        None => out.extend_from_slice(bytes),
    }
}

#[inline(always)]
pub fn put_field(out: &mut Vec<u8>, field: &[u8]) {
    let mut length = field.len();
    while length >= 0x80 {
        out.push(length as u8 | 0x80);
        length >>= 7;
    }
    out.push(length as u8);
    put_bytes(out, field);
}

#[inline(always)]
pub fn put_record(out: &mut Vec<u8>, key: &[u8], value: &[u8]) {
    put_field(out, key);
    put_field(out, value);
}

/// The place of the field that starts at `at`, in bytes that we wrote.
#[inline(always)]
pub fn field_at(bytes: &[u8], at: usize) -> Range<usize> {
    match bytes[at] {
        length @ ..0x80 => at + 1..at + 1 + usize::from(length),
        _ => long_field_at(bytes, at),
    }
}

#[cold]
fn long_field_at(bytes: &[u8], at: usize) -> Range<usize> {
    checked_field_at(bytes, at).expect("we wrote it")
}

/// As `field_at`, in bytes from a file, which may be damaged.
#[inline(always)]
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

/// A key's first 15 bytes, padded with zeros, and then its length, up to 16. These sort as the keys
/// do, and two that are equal stand for the same key unless it `is_long`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct WidePrefix(u128);

impl WidePrefix {
    /// Follows that of every key.
    pub const END: Self = Self(u128::MAX - 1);

    /// Of the key of `length` bytes that starts `bytes`.
    #[inline(always)]
    pub fn of(bytes: &[u8], length: usize) -> Self {
        let first = match bytes.first_chunk() {
            Some(&first) => u128::from_be_bytes(first),
            None => short(bytes).unwrap_or_default().swap_bytes(),
        };
        // A shift of this width by a variable amount takes several times as long.
        static MASKS: [u128; 17] = {
            let (mut masks, mut length) = ([!0xff; 17], 0);
            while length < 16 {
                masks[length] = !(u128::MAX >> (8 * length));
                length += 1;
            }
            masks
        };
        let length = length.min(16);
        Self(first & MASKS[length] | length as u128)
    }

    /// Whether this is less than `other`, or equal and `wins_ties`.
    #[inline(always)]
    pub fn precedes(self, other: Self, wins_ties: bool) -> bool {
        self.0 < other.0 + u128::from(wins_ties)
    }

    #[inline(always)]
    pub fn is_end(self) -> bool {
        self.0 as u8 == Self::END.0 as u8
    }

    #[inline(always)]
    pub fn is_long(self) -> bool {
        self.0 as u8 == 16
    }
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

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::mapreduce::testing::seeded;

    proptest! {
        #![proptest_config(seeded(1000))]
        #[test]
        fn bytes_of_any_length_are_copied_exactly(bytes in vec(any::<u8>(), 0..20)) {
            let mut out = vec![7];
            put_bytes(&mut out, &bytes);
            prop_assert_eq!(out, [vec![7], bytes].concat());
        }

        #[test]
        fn wide_prefixes_sort_as_their_keys_whatever_follows_those(
            shared in 0usize..18,
            tails in [vec(0u8..2, 0..4), vec(0u8..2, 0..4)],
            after in vec(any::<u8>(), 0..20),
        ) {
            let keys = tails.map(|tail| [vec![255; shared], tail].concat());
            let [a, b] = keys.each_ref().map(|key| WidePrefix::of(&[&key[..], &after].concat(), key.len()));
            prop_assert!(a.cmp(&b) == keys[0].cmp(&keys[1]) || (a == b && a.is_long()));
            prop_assert!(a < WidePrefix::END && !a.is_end());
        }
    }
}
