//! The bytes of every stored format that was released, and of today's, which alone is written.
//!
//! | Version | What it added |
//! |---|---|
//! | 1 | the token ceiling, the sessions and the pinned names |
//! | 2 | minimum holds, each with the time that was left |
//! | 3 | the date on which that time was left, and maximum holds |
//!
//! A state file is the magic, a `u32` version, the snapshot, and a CRC-32 of all that. In etcd each
//! value has a version of its own, which is the last one that changed its kind of value.

use std::fmt;

use super::state::{Date, Snapshot, TimedRecord};
use crate::Result;
use crate::rpc::{Encode, Reader};

pub const MAGIC: &[u8; 8] = b"yfsstate";
pub const VERSION: u32 = 3;
/// A larger number is damage, or the first bytes of some text.
pub const MAX_VERSION: u32 = 0xff;

/// It displays as what follows the name of the directory.
#[derive(Debug, PartialEq, Eq)]
pub enum Unreadable {
    Newer(u32),
    Damaged(String),
}

impl fmt::Display for Unreadable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Newer(version) => write!(
                f,
                "its state file has format version {version}, newer than this server's {VERSION}; upgrade the server"
            ),
            Self::Damaged(how) => write!(
                f,
                "its state file {how}; once every client has stopped or outlived its lease, remove the directory and start again"
            ),
        }
    }
}

pub fn encode_file(snapshot: &Snapshot) -> Vec<u8> {
    let mut bytes = MAGIC.to_vec();
    let Snapshot { token_ceiling, sessions, pinned, timed } = snapshot;
    (VERSION, token_ceiling, sessions, Vec::from_iter(pinned), timed).encode(&mut bytes);
    crc32fast::hash(&bytes).encode(&mut bytes);
    bytes
}

pub fn decode_file(bytes: &[u8]) -> Result<Snapshot, Unreadable> {
    let damaged = |how: &str| Unreadable::Damaged(how.into());
    let (checked, checksum) = bytes.split_last_chunk().ok_or_else(|| damaged("is cut short"))?;
    let mut input =
        Reader::new(checked.strip_prefix(MAGIC).ok_or_else(|| damaged("is not a yfs state file"))?);
    let version = input.read::<u32>().map_err(|_| damaged("is cut short"))?;
    // Before the checksum, which a later version may compute in another way.
    if (VERSION + 1..=MAX_VERSION).contains(&version) {
        return Err(Unreadable::Newer(version));
    }
    if crc32fast::hash(checked) != u32::from_be_bytes(*checksum) {
        return Err(damaged("is damaged (its checksum is wrong)"));
    }
    if !(1..=VERSION).contains(&version) {
        return Err(damaged(&format!("is damaged (there is no format version {version})")));
    }
    read_snapshot(version, input).map_err(|cause| damaged(&format!("is damaged ({cause})")))
}

fn read_snapshot(version: u32, mut input: Reader<'_>) -> Result<Snapshot> {
    let mut snapshot = Snapshot { token_ceiling: input.read()?, ..Snapshot::default() };
    for _ in 0..input.count()? {
        snapshot.sessions.insert(input.read()?, input.read()?);
    }
    for _ in 0..input.count()? {
        snapshot.pinned.insert(input.read()?);
    }
    if version >= 2 {
        for _ in 0..input.count()? {
            snapshot.timed.insert(input.read()?, read_timed(version, &mut input)?);
        }
    }
    input.read_last::<()>()?;
    Ok(snapshot)
}

pub fn read_timed(version: u32, input: &mut Reader<'_>) -> Result<TimedRecord> {
    if version >= 3 {
        return input.read();
    }
    let (session, request, shared, slot_count, slots, at_least) = input.read()?;
    Ok(TimedRecord {
        session,
        request,
        shared,
        slot_count,
        slots,
        at_least,
        at_most: None,
        is_unleased: false,
        written: Date::UNKNOWN,
    })
}
