//! The state store in a directory: one file, replaced whole.
//!
//! `state.new` is written and renamed to `state`, so a crash leaves the old file or the new one, and
//! any flaw in it is damage. When no descriptor can be had, the draft is instead a hard link to one of
//! two spare files that have been open since the start. They are not used always, since some file
//! systems have no links, and since a reader of `state` could see a spare being written again.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::batch::Batch;
use super::events::{Reporter, StoreEvent};
use super::state::Snapshot;
use super::state_file::{self, MAGIC, damaged};
use super::writer::Store;
use crate::sys::{ReservedStdio, Time};
use crate::{Error, ErrorKind, Result};

const STATE: &str = "state";
const DRAFT: &str = "state.new";
const SPARES: [&str; 2] = ["spare.0", "spare.1"];

pub struct Directory {
    path: PathBuf,
    snapshot: Snapshot,
    /// Locked for as long as the server runs. It stays empty until there is a state file.
    lock: File,
    directory: File,
    /// There are two, since `state` may be one of them.
    spares: [File; 2],
}

impl Directory {
    /// Also writes once, so that a full or read-only disk is reported at the start.
    pub fn open(path: &Path) -> Result<Self> {
        let fail = |cause: io::Error| refusal(path, cause);
        // The host may change its working directory.
        let path = &std::path::absolute(path).map_err(fail)?;
        fs::create_dir_all(path).map_err(fail)?;
        let _stdio = ReservedStdio::new();
        let lock = File::options().create(true).append(true).open(path.join("lock")).map_err(fail)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => refusal(path, "another lock server is using it"),
            TryLockError::Error(cause) => fail(cause),
        })?;
        let is_new = lock.metadata().map_err(fail)?.len() == 0;
        let snapshot = match fs::read(path.join(STATE)) {
            Ok(bytes) => state_file::decode(&bytes).map_err(|cause| refusal(path, cause))?,
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => return Err(fail(cause)),
            Err(_) if is_new => Snapshot::default(),
            Err(_) => return Err(refusal(path, damaged("is missing"))),
        };
        // Made anew, since `state` or a backup may be a link to an old one.
        let [first, second] = SPARES.map(|name| {
            remove_if_present(&path.join(name))?;
            File::create_new(path.join(name))
        });
        let spares = [first.map_err(fail)?, second.map_err(fail)?];
        let directory = File::open(path).map_err(fail)?;
        let mut store = Self { path: path.clone(), snapshot, lock, directory, spares };
        store.save().map_err(fail)?;
        if is_new {
            store.lock.write_all(MAGIC).map_err(fail)?;
            // The directory's own name must survive a power cut too.
            File::open(path.join("..")).and_then(|parent| parent.sync_all()).map_err(fail)?;
        }
        Ok(store)
    }

    fn save(&self) -> io::Result<()> {
        let (bytes, draft) = (state_file::encode(&self.snapshot), self.path.join(DRAFT));
        let created = step(|| {
            let _stdio = ReservedStdio::new();
            File::create(&draft)
        });
        match created {
            Ok(mut file) => {
                step(|| file.write_all(&bytes))?;
                step(|| file.sync_all())?;
            }
            Err(cause) if matches!(cause.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                // Only at the very first start, when the shortage is the thing to report.
                if !self.path.join(STATE).exists() {
                    return Err(cause);
                }
                self.draft_in_spare(&bytes, &draft)?;
            }
            Err(cause) => return Err(cause),
        }
        step(|| fs::rename(&draft, self.path.join(STATE)))?;
        step(|| self.directory.sync_all())
    }

    /// Opens nothing.
    fn draft_in_spare(&self, bytes: &[u8], draft: &Path) -> io::Result<()> {
        // If the last save failed at its end, the disk may still know the idle spare as `state`.
        step(|| self.directory.sync_all())?;
        let state = step(|| fs::metadata(self.path.join(STATE)))?;
        let idle = usize::from(step(|| self.spares[0].metadata())?.ino() == state.ino());
        let spare = &self.spares[idle];
        step(|| spare.write_all_at(bytes, 0))?;
        step(|| spare.set_len(bytes.len() as u64))?;
        step(|| remove_if_present(draft))?;
        step(|| fs::hard_link(self.path.join(SPARES[idle]), draft))?;
        step(|| spare.sync_all())
    }
}

impl Store for Directory {
    fn begin_term(&mut self, reporter: &Reporter) -> Result<Snapshot> {
        reporter.report(StoreEvent::ServeUntil(Time::NEVER));
        Ok(self.snapshot.clone())
    }

    fn is_unshared(&self) -> bool {
        true
    }

    fn write(&mut self, batch: &Batch) -> Result<()> {
        for change in batch.changes() {
            self.snapshot.apply(change);
        }
        self.save().map_err(|cause| refusal(&self.path, cause))
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        // Closing alone would leave it locked while a forked child has the descriptor.
        let _ = self.lock.unlock();
    }
}

/// One system call of a save. Tests make each fail in turn.
fn step<T>(call: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    #[cfg(test)]
    tests::injected_failure()?;
    call()
}

fn remove_if_present(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

fn refusal(path: &Path, cause: impl std::fmt::Display) -> Error {
    ErrorKind::Store.because(format!("cannot use the state directory {path:?}: {cause}"))
}

#[cfg(test)]
mod tests;
