//! The bytes of a state directory's `state`: the magic, a `u32` version, the snapshot, and a CRC-32
//! of all that.

use super::state::Snapshot;
use crate::Result;
use crate::lock::protocol::name::Name;
use crate::rpc::{Encode, Reader};

pub const MAGIC: &[u8; 8] = b"yfsstate";
const VERSION: u32 = 2;

pub fn encode(snapshot: &Snapshot) -> Vec<u8> {
    let mut bytes = MAGIC.to_vec();
    let Snapshot { token_ceiling, sessions, pinned, minimums } = snapshot;
    // An older server can read it for as long as that is safe.
    let version: u32 = if minimums.is_empty() { 1 } else { 2 };
    (version, token_ceiling, sessions, Vec::from_iter(pinned)).encode(&mut bytes);
    if version == 2 {
        minimums.encode(&mut bytes);
    }
    crc32fast::hash(&bytes).encode(&mut bytes);
    bytes
}

/// The error is to follow the name of the directory.
pub fn decode(bytes: &[u8]) -> Result<Snapshot, String> {
    let (checked, checksum) = bytes.split_last_chunk().ok_or_else(|| damaged("is cut short"))?;
    let mut input =
        Reader::new(checked.strip_prefix(MAGIC).ok_or_else(|| damaged("is not a yfs state file"))?);
    let version = input.read::<u32>().map_err(|_| damaged("is cut short"))?;
    // Before the checksum, which a later version may compute in another way.
    if version > VERSION {
        return Err(format!(
            "its state file has format version {version}, newer than this server's {VERSION}; upgrade the server"
        ));
    }
    if crc32fast::hash(checked) != u32::from_be_bytes(*checksum) {
        return Err(damaged("is damaged (its checksum is wrong)"));
    }
    match version {
        1 | 2 => decode_snapshot(version, input).map_err(|cause| damaged(&format!("is damaged ({cause})"))),
        _ => Err(damaged(&format!("is damaged (there is no format version {version})"))),
    }
}

fn decode_snapshot(version: u32, mut input: Reader<'_>) -> Result<Snapshot> {
    let (token_ceiling, sessions, pinned): (_, _, Vec<Name>) = input.read()?;
    let minimums = if version == 2 { input.read()? } else { Default::default() };
    input.read_last::<()>()?;
    Ok(Snapshot { token_ceiling, sessions, pinned: pinned.into_iter().collect(), minimums })
}

pub(super) fn damaged(how: &str) -> String {
    format!(
        "its state file {how}; once every client has stopped or outlived its lease, remove the directory and start again"
    )
}
