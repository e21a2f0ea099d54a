//! A state directory: the state's two files, and a lock that keeps a second server out.
//!
//! The next server will come by the path. So if the folder is deleted, moved or replaced while this one
//! runs, the state is written to that path again, and no write counts until it is there.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::batch::Batch;
use super::files::{StateFiles, is_at, refusal};
use super::format::{MAGIC, Unreadable};
use super::state::Snapshot;
use super::writer::Store;
use crate::Result;
use crate::sys::{ReservedStdio, Time, log_later};

/// Earlier releases had only the first, and refuse what is written there now.
const COPIES: [&str; 2] = ["state", "state.copy"];
const LOCK: &str = "lock";
/// A quiet server writes nothing, and so would not notice that its folder has gone.
const LOOK_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ChosenBy {
    Operator,
    /// It may lie in a checkout, or where other users can write.
    Default,
}

pub struct Directory {
    path: PathBuf,
    chosen_by: ChosenBy,
    files: StateFiles,
    lock: LockFile,
    look_at: Time,
}

impl Directory {
    /// `path` is absolute. A new one starts with `first_state`. It writes once, so that a full or
    /// read-only disk is reported at the start.
    pub fn open(path: &Path, chosen_by: ChosenBy, first_state: Snapshot) -> Result<Self> {
        let mut lock = LockFile::take(path, chosen_by)?;
        let mut files = StateFiles::open(path, COPIES)?;
        if files.is_new() && lock.is_marked {
            return Err(refusal(path, Unreadable::Damaged("is missing".into())));
        }
        files.save(if files.is_new() { first_state } else { files.snapshot().clone() })?;
        lock.mark(path).map_err(|cause| refusal(path, cause))?;
        Ok(Self { path: path.into(), chosen_by, files, lock, look_at: Time::ZERO })
    }

    /// Whether it found no state.
    pub fn is_new(&self) -> bool {
        self.files.is_new()
    }

    fn keep_in_place(&mut self) -> Result<()> {
        self.look_at = Time::now() + LOOK_INTERVAL;
        let has_lock = is_at(&self.lock.file, &self.path.join(LOCK));
        if has_lock && self.lock.is_marked && self.files.are_in_place() {
            return Ok(());
        }
        if !has_lock {
            self.lock = LockFile::take(&self.path, self.chosen_by)?;
        }
        let mut files = StateFiles::open(&self.path, COPIES)?;
        let state = self.files.snapshot();
        if files.snapshot().token_ceiling > state.token_ceiling {
            return Err(refusal(&self.path, "another lock server has used it since this one did"));
        }
        files.save(state.clone())?;
        self.files = files;
        self.lock.mark(&self.path).map_err(|cause| refusal(&self.path, cause))?;
        log_later!(Warn, "the state in {:?} was deleted or replaced, and has been written again", self.path);
        Ok(())
    }
}

impl Store for Directory {
    fn begin_term(&mut self) -> Result<Snapshot> {
        self.files.begin_term()
    }

    fn write(&mut self, batch: &Batch) -> Result<()> {
        self.files.write(batch)?;
        self.keep_in_place()
    }

    fn renewal_due(&self) -> Time {
        self.look_at
    }

    fn renew(&mut self) -> Result<()> {
        self.keep_in_place()
    }
}

/// Held for as long as the server runs.
struct LockFile {
    file: File,
    /// The file stays empty until there is a state, so a state that has gone missing shows.
    is_marked: bool,
}

impl LockFile {
    /// Makes the folder too, if there is none.
    fn take(folder: &Path, chosen_by: ChosenBy) -> Result<Self> {
        let fail = |cause: io::Error| refusal(folder, cause);
        let _stdio = ReservedStdio::new();
        let mode = if chosen_by == ChosenBy::Default { 0o700 } else { 0o777 };
        DirBuilder::new().recursive(true).mode(mode).create(folder).map_err(fail)?;
        let user = rustix::process::geteuid().as_raw();
        if chosen_by == ChosenBy::Default && fs::symlink_metadata(folder).map_err(fail)?.uid() != user {
            return Err(refusal(folder, "it belongs to another user"));
        }
        let file =
            File::options().create(true).append(true).custom_flags(libc::O_NOFOLLOW).open(folder.join(LOCK));
        let file = file.map_err(fail)?;
        file.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => refusal(folder, "another lock server is using it"),
            TryLockError::Error(cause) => fail(cause),
        })?;
        let is_marked = file.metadata().map_err(fail)?.len() > 0;
        if chosen_by == ChosenBy::Default && !is_marked {
            // Or `git clean` would delete it.
            fs::write(folder.join(".gitignore"), "*\n").map_err(fail)?;
        }
        Ok(Self { file, is_marked })
    }

    fn mark(&mut self, folder: &Path) -> io::Result<()> {
        if !self.is_marked {
            let _stdio = ReservedStdio::new();
            // The folder's own name must survive a power cut too.
            File::open(folder.join(".."))?.sync_all()?;
            self.file.write_all(MAGIC)?;
            self.is_marked = true;
        }
        Ok(())
    }
}

impl Drop for LockFile {
    fn drop(&mut self) {
        // Closing alone would leave it locked while a forked child has the descriptor.
        let _ = self.file.unlock();
    }
}
