//! What a lock is called, and how it is held.

use std::collections::BTreeSet;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use smallvec::SmallVec;

pub use super::ids::Token;
use crate::limits::{MAX_LOCKS_PER_CALL, MAX_NAME_BYTES};
use crate::rpc::protocol::marshal::malformed;
use crate::rpc::{Decode, Encode, Reader};
use crate::{Error, ErrorKind, Result};

/// A lock's name: any 1 to 1,024 bytes. Lock id 42 is the lock named `42`.
///
/// It displays with control characters and invalid UTF-8 escaped.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(Bytes);

/// Any lock id fits inline. The length alone picks the variant, and the unused bytes are zero,
/// so the derived equality is that of the bytes.
#[derive(Clone, PartialEq, Eq)]
enum Bytes {
    Inline([u8; INLINE_BYTES], u8),
    /// Shared, since a server files each held name twice.
    Heap(Arc<[u8]>),
}

const INLINE_BYTES: usize = 22;

impl Bytes {
    fn as_slice(&self) -> &[u8] {
        match self {
            Self::Inline(bytes, length) => &bytes[..usize::from(*length)],
            Self::Heap(bytes) => bytes,
        }
    }
}

impl Hash for Bytes {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        // Without the padding, a short name takes the hasher's quick path.
        hasher.write(self.as_slice());
    }
}

impl Ord for Bytes {
    /// That of the bytes. A server's trees ask often enough to spare them the call to `memcmp`.
    #[inline]
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        let (Self::Inline(ours, our_length), Self::Inline(theirs, their_length)) = (self, other) else {
            return self.as_slice().cmp(other.as_slice());
        };
        for at in [0, 8, INLINE_BYTES - 8] {
            let word =
                |bytes: &[u8; INLINE_BYTES]| bytes[at..].first_chunk().copied().map(u64::from_be_bytes);
            if word(ours) != word(theirs) {
                return word(ours).cmp(&word(theirs));
            }
        }
        our_length.cmp(their_length)
    }
}

impl PartialOrd for Bytes {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl Name {
    /// The name as it was given.
    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_slice()
    }

    /// The lock id that has this name, if there is one.
    pub(crate) fn id(&self) -> Option<u64> {
        id_named(self.as_bytes())
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        match self.as_bytes().len() {
            1..=MAX_NAME_BYTES => Ok(()),
            length => Err(bad_length(length)),
        }
    }
}

#[inline]
pub fn id_named(name: &[u8]) -> Option<u64> {
    let digits @ ([b'0'] | [b'1'..=b'9', ..]) = name else { return None };
    digits
        .iter()
        .try_fold(0u64, |id, &digit| id.checked_mul(10)?.checked_add(char::from(digit).to_digit(10)?.into()))
}

#[cold]
fn bad_length(length: usize) -> Error {
    if length == 0 {
        return ErrorKind::Invalid.because("a lock's name cannot be empty");
    }
    ErrorKind::Limit.because(format!("a lock name of {length} bytes is over the limit of {MAX_NAME_BYTES}"))
}

impl From<&[u8]> for Name {
    #[inline]
    fn from(name: &[u8]) -> Self {
        let mut inline = [0; INLINE_BYTES];
        match inline.get_mut(..name.len()) {
            Some(used) => used.copy_from_slice(name),
            None => return Self(Bytes::Heap(name.into())),
        }
        Self(Bytes::Inline(inline, name.len() as u8))
    }
}

impl From<&str> for Name {
    fn from(name: &str) -> Self {
        name.as_bytes().into()
    }
}

impl From<String> for Name {
    fn from(name: String) -> Self {
        name.as_bytes().into()
    }
}

impl From<u64> for Name {
    fn from(id: u64) -> Self {
        itoa::Buffer::new().format(id).into()
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for chunk in self.as_bytes().utf8_chunks() {
            for character in chunk.valid().chars() {
                match character {
                    '\'' | '"' => write!(f, "{character}")?,
                    _ => write!(f, "{}", character.escape_debug())?,
                }
            }
            write!(f, "{}", chunk.invalid().escape_ascii())?;
        }
        Ok(())
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{self}\"")
    }
}

impl Encode for Name {
    #[inline(always)]
    fn encode(&self, out: &mut Vec<u8>) {
        self.as_bytes().encode(out);
    }
}

impl Decode for Name {
    #[inline(always)]
    fn decode(input: &mut Reader<'_>) -> Result<Self> {
        input.bytes().map(Self::from)
    }
}

/// How a lock is held.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    /// By one holder alone.
    #[default]
    Exclusive,
    /// By any number of holders, all of them shared.
    Shared,
}

impl Mode {
    pub(crate) fn conflicts_with(self, other: Self) -> bool {
        self == Self::Exclusive || other == Self::Exclusive
    }
}

impl Encode for Mode {
    fn encode(&self, out: &mut Vec<u8>) {
        (*self == Self::Shared).encode(out);
    }
}

impl Decode for Mode {
    #[inline(always)]
    fn decode(input: &mut Reader<'_>) -> Result<Self> {
        match input.read::<u8>()? {
            0 => Ok(Self::Exclusive),
            1 => Ok(Self::Shared),
            mode => Err(malformed(format!("an unknown mode, {mode}"))),
        }
    }
}

/// The locks of one request; nearly always there is one.
pub type Locks = SmallVec<[(Name, Mode); 1]>;
/// Particular grants of some locks.
pub type Grants = SmallVec<[(Name, Token); 1]>;

/// For the one item that most such lists have, this is several times as quick as `clone`.
#[inline(always)]
pub fn copy_of<T: Clone>(items: &[T]) -> SmallVec<[T; 1]> {
    match items {
        [] => SmallVec::new(),
        [item] => SmallVec::from_buf([item.clone()]),
        _ => SmallVec::from_vec(items.to_vec()),
    }
}

/// Checks the names of one call.
#[inline(always)]
pub fn check_names<'a>(mut names: impl ExactSizeIterator<Item = &'a Name>) -> Result<()> {
    if names.len() == 1 { names.try_for_each(Name::check) } else { check_several(names) }
}

#[inline(never)]
fn check_several<'a>(names: impl ExactSizeIterator<Item = &'a Name>) -> Result<()> {
    match names.len() {
        0 => return Err(ErrorKind::Invalid.because("no lock was named")),
        1..=MAX_LOCKS_PER_CALL => {}
        count => {
            return Err(ErrorKind::Limit
                .because(format!("{count} locks in one call is over the limit of {MAX_LOCKS_PER_CALL}")));
        }
    }
    let mut seen = BTreeSet::new();
    for name in names {
        name.check()?;
        if !seen.insert(name.clone()) {
            return Err(ErrorKind::Invalid.because(format!("lock {name} is named twice in one call")));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests;
