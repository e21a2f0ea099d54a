//! The state store in a directory: one small file, replaced whole.
//!
//! `state` is the magic, a `u32` version, the snapshot, and a CRC-32 of all that. Replacing it by
//! rename means that a crash leaves the old file or the new one, so any flaw in it is damage.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::writer::Authority;
use super::{Change, Snapshot, Store};
use crate::lock::protocol::name::Name;
use crate::rpc::{Encode, Reader};
use crate::sys::Time;
use crate::{Error, ErrorKind, Result};

const MAGIC: &[u8; 8] = b"yfsstate";
const VERSION: u32 = 1;

pub struct Directory {
    path: PathBuf,
    snapshot: Snapshot,
    /// Locked for as long as the server runs. It stays empty until there is a state file.
    lock: File,
}

impl Directory {
    /// Also writes once, so that a full or read-only disk is reported at the start.
    pub fn open(path: &Path) -> Result<Self> {
        let fail = |cause: io::Error| refusal(path, cause);
        // The host may change its working directory.
        let path = &std::path::absolute(path).map_err(fail)?;
        fs::create_dir_all(path).map_err(fail)?;
        let mut lock = File::options().create(true).append(true).open(path.join("lock")).map_err(fail)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => refusal(path, "another lock server is using it"),
            TryLockError::Error(cause) => fail(cause),
        })?;
        let is_new = lock.metadata().map_err(fail)?.len() == 0;
        let snapshot = match fs::read(path.join("state")) {
            Ok(bytes) => decode(&bytes).map_err(|cause| refusal(path, cause))?,
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => return Err(fail(cause)),
            Err(_) if is_new => Snapshot::default(),
            Err(_) => return Err(refusal(path, damaged("is missing"))),
        };
        save(path, &snapshot).map_err(fail)?;
        if is_new {
            lock.write_all(MAGIC).map_err(fail)?;
            // The directory's own name must survive a power cut too.
            File::open(path.join("..")).and_then(|parent| parent.sync_all()).map_err(fail)?;
        }
        Ok(Self { path: path.clone(), snapshot, lock })
    }
}

impl Store for Directory {
    fn begin_term(&mut self, authority: &Authority) -> Result<Snapshot> {
        authority.serve_until(Time::NEVER);
        Ok(self.snapshot.clone())
    }

    fn write(&mut self, changes: &[Change]) -> Result<()> {
        changes.iter().for_each(|change| self.snapshot.apply(change));
        save(&self.path, &self.snapshot).map_err(|cause| refusal(&self.path, cause))
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        // Closing alone would leave it locked while a forked child has the descriptor.
        let _ = self.lock.unlock();
    }
}

fn save(directory: &Path, snapshot: &Snapshot) -> io::Result<()> {
    let draft = directory.join("state.new");
    let mut file = File::create(&draft)?;
    file.write_all(&encode(snapshot))?;
    file.sync_all()?;
    fs::rename(draft, directory.join("state"))?;
    File::open(directory)?.sync_all()
}

fn encode(snapshot: &Snapshot) -> Vec<u8> {
    let mut bytes = MAGIC.to_vec();
    (VERSION, snapshot.token_ceiling, &snapshot.sessions, Vec::from_iter(&snapshot.pinned))
        .encode(&mut bytes);
    crc32fast::hash(&bytes).encode(&mut bytes);
    bytes
}

fn decode(bytes: &[u8]) -> Result<Snapshot, String> {
    let (checked, checksum) = bytes.split_last_chunk().ok_or_else(|| damaged("is cut short"))?;
    let mut input =
        Reader::new(checked.strip_prefix(MAGIC).ok_or_else(|| damaged("is not a yfs state file"))?);
    if let Some(version) = input.read::<u32>().ok().filter(|&version| version > VERSION) {
        return Err(format!(
            "its state file has format version {version}, newer than this server's {VERSION}; upgrade the server"
        ));
    }
    if crc32fast::hash(checked) != u32::from_be_bytes(*checksum) {
        return Err(damaged("is damaged (its checksum is wrong)"));
    }
    let (token_ceiling, sessions, pinned): (_, _, Vec<Name>) =
        input.read_last().map_err(|cause| damaged(&format!("is damaged ({cause})")))?;
    Ok(Snapshot { token_ceiling, sessions, pinned: pinned.into_iter().collect() })
}

fn damaged(how: &str) -> String {
    format!(
        "its state file {how}; once every client has stopped or outlived its lease, remove the directory and start again"
    )
}

fn refusal(path: &Path, cause: impl std::fmt::Display) -> Error {
    ErrorKind::Store.because(format!("cannot use the state directory {path:?}: {cause}"))
}
