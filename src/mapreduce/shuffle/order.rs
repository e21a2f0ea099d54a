//! A secondary sort. A record's place among its key's values becomes part of the stored key, so
//! the sorter and the merge need to compare only keys.
//!
//! ```text
//! stored key    the key with 1 after each 0, then 0 0, then the value or its number's sort key
//! stored value  by bytes, nothing; by number, the value
//! ```

use crate::rpc::protocol::marshal::malformed;
use crate::rpc::{Decode, Encode, Reader};
use crate::{ErrorKind, Result};

/// How the values of a key are sorted for the reducer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ValueOrder {
    /// By their bytes.
    Bytes,
    /// By the decimal number that each starts with. Those with equal numbers keep the input's order.
    Number,
}

impl ValueOrder {
    /// Fills `stored` with the stored key, and gives the stored value.
    pub(crate) fn store<'v>(self, key: &[u8], value: &'v [u8], stored: &mut Vec<u8>) -> Result<&'v [u8]> {
        stored.clear();
        for part in key.split_inclusive(|&byte| byte == 0) {
            stored.extend_from_slice(part);
            if part.ends_with(&[0]) {
                stored.push(1);
            }
        }
        stored.extend([0, 0]);
        if self == Self::Bytes {
            stored.extend_from_slice(value);
            return Ok(&[]);
        }
        if put_number(stored, value).is_none() {
            let shown = |bytes: &[u8]| String::from_utf8_lossy(&bytes[..bytes.len().min(60)]).into_owned();
            let (key, value) = (shown(key), shown(value.trim_ascii_start()));
            let reason =
                format!("the value {value:?} of the key {key:?} starts with no number (--sort-values)");
            return Err(ErrorKind::Invalid.because(reason));
        }
        Ok(value)
    }

    /// Fills `key` with the real key, and gives how much of `stored` all its values share.
    pub(crate) fn restore_key(stored: &[u8], key: &mut Vec<u8>) -> usize {
        key.clear();
        let mut rest = stored;
        while let Some(zero) = memchr::memchr(0, rest) {
            let is_end = rest.get(zero + 1) != Some(&1);
            key.extend_from_slice(&rest[..zero + usize::from(!is_end)]);
            rest = rest.get(zero + 2..).unwrap_or_default();
            if is_end {
                break;
            }
        }
        stored.len() - rest.len()
    }
}

/// Appends bytes that sort as the number at the start of `text` does. A float would confuse
/// timestamps in nanoseconds, so they are its sign, its magnitude and its digits.
fn put_number(out: &mut Vec<u8>, text: &[u8]) -> Option<()> {
    let (negative, text) = take_sign(text.trim_ascii_start());
    let (whole, text) = take_digits(text);
    let (fraction, text) = text.strip_prefix(b".").map_or((&[][..], text), take_digits);
    let count = whole.len() + fraction.len();
    if count == 0 {
        return None;
    }
    let digits = || whole.iter().chain(fraction);
    let Some(first) = digits().position(|&digit| digit != b'0') else {
        out.push(1);
        return Some(());
    };
    let end = count - digits().rev().position(|&digit| digit != b'0')?;
    let magnitude = exponent(text)?.checked_add(whole.len() as i32 - first as i32)?;
    let flip = if negative { 0xff } else { 0 };
    out.push(if negative { 0 } else { 2 });
    out.extend((magnitude ^ i32::MIN).to_be_bytes().map(|byte| byte ^ flip));
    out.extend(digits().take(end).skip(first).chain([&0]).map(|byte| byte ^ flip));
    Some(())
}

fn exponent(text: &[u8]) -> Option<i32> {
    let [b'e' | b'E', text @ ..] = text else { return Some(0) };
    let (negative, text) = take_sign(text);
    let append = |number: i32, digit: &u8| number.checked_mul(10)?.checked_add((digit - b'0').into());
    let size = take_digits(text).0.iter().try_fold(0, append)?;
    Some(if negative { -size } else { size })
}

fn take_sign(text: &[u8]) -> (bool, &[u8]) {
    match text {
        [sign @ (b'-' | b'+'), rest @ ..] => (*sign == b'-', rest),
        _ => (false, text),
    }
}

fn take_digits(text: &[u8]) -> (&[u8], &[u8]) {
    text.split_at(text.iter().take_while(|byte| byte.is_ascii_digit()).count())
}

impl Encode for ValueOrder {
    fn encode(&self, out: &mut Vec<u8>) {
        (*self as u8).encode(out);
    }
}

impl Decode for ValueOrder {
    fn decode(input: &mut Reader<'_>) -> Result<Self> {
        match input.read::<u8>()? {
            0 => Ok(Self::Bytes),
            1 => Ok(Self::Number),
            other => Err(malformed(format!("unknown order of values {other}"))),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::mapreduce::testing::seeded;

    const NUMBER: &str = r"[-+]?([019]{1,3}(\.[019]{0,2})?|\.[019]{1,2})([eE][-+]?[012])?";

    fn stored(order: ValueOrder, key: &[u8], value: &[u8]) -> Vec<u8> {
        let mut stored = Vec::new();
        order.store(key, value, &mut stored).unwrap();
        stored
    }

    proptest! {
        #![proptest_config(seeded(1000))]
        #[test]
        fn stored_keys_sort_as_pairs_and_give_them_back(pairs in [(vec(0u8..3, 0..4), vec(0u8..3, 0..3)), (vec(0u8..3, 0..4), vec(0u8..3, 0..3))]) {
            let [a, b] = pairs.each_ref().map(|(key, value)| stored(ValueOrder::Bytes, key, value));
            prop_assert_eq!(a.cmp(&b), pairs[0].cmp(&pairs[1]));
            let mut key = Vec::new();
            let shared = ValueOrder::restore_key(&a, &mut key);
            prop_assert_eq!(&(key, a[shared..].to_vec()), &pairs[0]);
        }

        #[test]
        fn numbers_sort_by_their_value(texts in [NUMBER; 2]) {
            let [a, b] = texts.each_ref().map(|text| stored(ValueOrder::Number, b"", format!("\t{text}\t7").as_bytes()));
            let [x, y] = texts.map(|text| text.parse::<f64>().unwrap());
            prop_assert_eq!(Some(a.cmp(&b)), x.partial_cmp(&y));
        }
    }
}
