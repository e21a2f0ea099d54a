//! Values to bytes and back: big-endian, unaligned, with a `u32` count before a sequence.

use std::collections::BTreeMap;
use std::time::Duration;

use super::spare;
use crate::{Error, ErrorKind, Result};

/// A value that can be an argument or a result. A tuple is several arguments.
pub trait Encode {
    /// Appends the value's bytes.
    fn encode(&self, out: &mut Vec<u8>);

    /// Appends each item; bytes override it with one copy.
    #[inline(always)]
    fn encode_all(items: &[Self], out: &mut Vec<u8>)
    where
        Self: Sized,
    {
        for item in items {
            item.encode(out);
        }
    }
}

/// A value that can be read from arguments or from a result.
pub trait Decode: Sized {
    /// Reads one value.
    fn decode(input: &mut Reader<'_>) -> Result<Self>;

    /// Reads `count` values; bytes override it with one copy.
    fn decode_many(count: usize, input: &mut Reader<'_>) -> Result<Vec<Self>> {
        (0..count).map(|_| Self::decode(input)).collect()
    }
}

/// The unread part of a message.
#[derive(Clone, Debug)]
pub struct Reader<'a> {
    rest: &'a [u8],
    is_strict: bool,
}

impl<'a> Reader<'a> {
    /// Starts at the first byte.
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes, is_strict: false }
    }

    /// To the lab any byte but zero is true. In our own protocols such a byte is a flag that a
    /// later version has given a meaning, so this reader refuses it.
    pub(crate) fn strict(bytes: &'a [u8]) -> Self {
        Self { rest: bytes, is_strict: true }
    }

    /// Reads the next value.
    pub fn read<T: Decode>(&mut self) -> Result<T> {
        T::decode(self)
    }

    /// Reads the last value. Spare bytes are an error, like missing ones.
    #[inline]
    pub fn read_last<T: Decode>(mut self) -> Result<T> {
        let value = self.read()?;
        match self.rest.len() {
            0 => Ok(value),
            spare => Err(malformed(format!("{spare} bytes are left over"))),
        }
    }

    pub(crate) fn is_at_end(&self) -> bool {
        self.rest.is_empty()
    }

    /// Borrows the next string.
    #[inline]
    pub fn bytes(&mut self) -> Result<&'a [u8]> {
        let length = self.count()?;
        self.take(length)
    }

    /// Reads an element count, and refuses one that the remaining bytes cannot hold.
    #[inline]
    pub(crate) fn count(&mut self) -> Result<usize> {
        let (count, left) = (self.read::<u32>()? as usize, self.rest.len());
        if count > left {
            return Err(impossible_count(count, left));
        }
        Ok(count)
    }

    pub(crate) fn rest(&self) -> &'a [u8] {
        self.rest
    }

    #[inline]
    pub(crate) fn take(&mut self, length: usize) -> Result<&'a [u8]> {
        let left = self.rest.len();
        let taken = self.rest.split_off(..length);
        taken.ok_or_else(|| too_short(length, left))
    }
}

// Apart, so that the readers are small enough to inline.
#[cold]
fn impossible_count(count: usize, left: usize) -> Error {
    malformed(format_args!("a count of {count} with {left} bytes left"))
}

#[cold]
fn too_short(length: usize, left: usize) -> Error {
    malformed(format_args!("{length} bytes are needed and {left} are left"))
}

#[cold]
pub(crate) fn malformed(cause: impl std::fmt::Display) -> Error {
    ErrorKind::BadArguments.because(format!("malformed message: {cause}"))
}

macro_rules! numbers {
    ($($type:ty),*) => {$(
        impl Encode for $type {
            #[inline]
            fn encode(&self, out: &mut Vec<u8>) {
                out.extend_from_slice(&self.to_be_bytes());
            }
        }

        impl Decode for $type {
            #[inline]
            fn decode(input: &mut Reader<'_>) -> Result<Self> {
                let mut bytes = [0; size_of::<Self>()];
                bytes.copy_from_slice(input.take(size_of::<Self>())?);
                Ok(Self::from_be_bytes(bytes))
            }
        }
    )*};
}
numbers!(i8, i16, u16, i32, u32, i64, u64, f32, f64);

impl Encode for u8 {
    fn encode(&self, out: &mut Vec<u8>) {
        out.push(*self);
    }

    fn encode_all(items: &[Self], out: &mut Vec<u8>) {
        spare::append(out, items);
    }
}

impl Decode for u8 {
    fn decode(input: &mut Reader<'_>) -> Result<Self> {
        Ok(input.take(1)?[0])
    }

    fn decode_many(count: usize, input: &mut Reader<'_>) -> Result<Vec<Self>> {
        Ok(input.take(count)?.to_vec())
    }
}

impl Encode for bool {
    fn encode(&self, out: &mut Vec<u8>) {
        out.push(u8::from(*self));
    }
}

impl Decode for bool {
    #[inline]
    fn decode(input: &mut Reader<'_>) -> Result<Self> {
        match input.read::<u8>()? {
            byte @ 2.. if input.is_strict => Err(malformed(format!("an unknown flag, {byte}"))),
            byte => Ok(byte != 0),
        }
    }
}

/// Whole microseconds, as a `u64`.
impl Encode for Duration {
    fn encode(&self, out: &mut Vec<u8>) {
        u64::try_from(self.as_micros()).unwrap_or(u64::MAX).encode(out);
    }
}

impl Decode for Duration {
    fn decode(input: &mut Reader<'_>) -> Result<Self> {
        input.read().map(Self::from_micros)
    }
}

impl<T: Encode> Encode for [T] {
    #[inline]
    fn encode(&self, out: &mut Vec<u8>) {
        // A count that does not fit belongs to a frame that is refused for its size.
        (self.len() as u32).encode(out);
        T::encode_all(self, out);
    }
}

impl<T: Encode> Encode for Vec<T> {
    fn encode(&self, out: &mut Vec<u8>) {
        self.as_slice().encode(out);
    }
}

impl<T: Decode> Decode for Vec<T> {
    fn decode(input: &mut Reader<'_>) -> Result<Self> {
        T::decode_many(input.count()?, input)
    }
}

impl Encode for str {
    fn encode(&self, out: &mut Vec<u8>) {
        self.as_bytes().encode(out);
    }
}

impl Encode for String {
    fn encode(&self, out: &mut Vec<u8>) {
        self.as_bytes().encode(out);
    }
}

impl Decode for String {
    fn decode(input: &mut Reader<'_>) -> Result<Self> {
        Self::from_utf8(input.read()?).map_err(malformed)
    }
}

impl<K: Encode, V: Encode> Encode for BTreeMap<K, V> {
    fn encode(&self, out: &mut Vec<u8>) {
        (self.len() as u32).encode(out);
        for pair in self {
            pair.encode(out);
        }
    }
}

impl<K: Decode + Ord, V: Decode> Decode for BTreeMap<K, V> {
    fn decode(input: &mut Reader<'_>) -> Result<Self> {
        (0..input.count()?).map(|_| input.read()).collect()
    }
}

/// A `bool`, then the value if that is true.
impl<T: Encode> Encode for Option<T> {
    fn encode(&self, out: &mut Vec<u8>) {
        self.is_some().encode(out);
        T::encode_all(self.as_slice(), out);
    }
}

impl<T: Decode> Decode for Option<T> {
    fn decode(input: &mut Reader<'_>) -> Result<Self> {
        if input.read()? { input.read().map(Some) } else { Ok(None) }
    }
}

impl<T: Encode + ?Sized> Encode for &T {
    fn encode(&self, out: &mut Vec<u8>) {
        (**self).encode(out);
    }
}

macro_rules! tuples {
    () => {
        impl Encode for () {
            fn encode(&self, _: &mut Vec<u8>) {}
        }

        impl Decode for () {
            fn decode(_: &mut Reader<'_>) -> Result<Self> {
                Ok(())
            }
        }
    };
    ($first:ident $($rest:ident)*) => {
        impl<$first: Encode, $($rest: Encode),*> Encode for ($first, $($rest),*) {
            #[allow(non_snake_case)]
            #[inline]
            fn encode(&self, out: &mut Vec<u8>) {
                let ($first, $($rest),*) = self;
                $first.encode(out);
                $($rest.encode(out);)*
            }
        }

        impl<$first: Decode, $($rest: Decode),*> Decode for ($first, $($rest),*) {
            #[inline]
            fn decode(input: &mut Reader<'_>) -> Result<Self> {
                Ok((input.read()?, $(input.read::<$rest>()?),*))
            }
        }

        tuples!($($rest)*);
    };
}
tuples!(A B C D E F G);

/// Bytes that are marshalled already.
pub(crate) struct Raw<'a>(pub &'a [u8]);

impl Encode for Raw<'_> {
    fn encode(&self, out: &mut Vec<u8>) {
        spare::append(out, self.0);
    }
}

/// Declares a struct that travels as its fields, in order.
macro_rules! wire_struct {
    ($(#[$meta:meta])* $vis:vis struct $name:ident {
        $($(#[$field_meta:meta])* $field_vis:vis $field:ident: $type:ty),* $(,)?
    }) => {
        $(#[$meta])*
        $vis struct $name {
            $($(#[$field_meta])* $field_vis $field: $type),*
        }

        impl $crate::rpc::Encode for $name {
            fn encode(&self, out: &mut Vec<u8>) {
                $($crate::rpc::Encode::encode(&self.$field, out);)*
            }
        }

        impl $crate::rpc::Decode for $name {
            #[inline]
            fn decode(input: &mut $crate::rpc::Reader<'_>) -> $crate::Result<Self> {
                Ok(Self { $($field: input.read()?),* })
            }
        }
    };
}
pub(crate) use wire_struct;

#[cfg(test)]
mod tests;
