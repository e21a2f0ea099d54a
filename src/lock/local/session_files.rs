//! The sessions' files on disk: a client makes and locks one, and the server opens it by its name.

use std::fs::{File, TryLockError};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rustix::fs::{AtFlags, OFlags, renameat, unlinkat};

use super::folder::{Folder, failure, failure_of};
use super::rights::FolderRights;
use crate::Result;
use crate::lock::protocol::session_file::{FileId, Found, Ledger, ServerFolder, SharedFile};
use crate::lock::protocol::word::Memory;
use crate::sys::{self, Mapping, ReservedStdio, UnforkedFile};

pub const PREFIX: &str = "yfs.client.";
/// A file has this name until it is locked and the server may open it.
pub const DRAFT_PREFIX: &str = "yfs.draft.";
/// A draft of this age is a dead client's.
const DRAFT_LIFE: Duration = Duration::from_secs(60);

struct SessionFile {
    folder: Arc<Folder>,
    name: String,
    mapping: Option<Arc<Mapping>>,
    file: File,
    /// The client's. It is open only for reading, since a command may inherit it.
    lock: Option<UnforkedFile>,
}

impl SessionFile {
    fn open(folder: &Arc<Folder>, name: String, flags: OFlags) -> io::Result<Self> {
        let _stdio = ReservedStdio::new();
        let file = folder.open_file(&name, OFlags::RDWR | flags)?;
        Ok(Self { folder: folder.clone(), name, mapping: None, file, lock: None })
    }

    fn length(&self) -> io::Result<usize> {
        usize::try_from(self.file.metadata()?.len()).map_err(io::Error::other)
    }

    fn grow_and_map(&mut self, length: usize, size: usize) -> io::Result<()> {
        // Written, and not only promised, since a full disk at the first touch would be a SIGBUS.
        // After a failure some of it may be there, which does no harm.
        self.file.write_all_at(&vec![0; size - length], length as u64)?;
        self.mapping = Some(Arc::new(Mapping::of_unsealed(&self.file, size)?));
        Ok(())
    }
}

impl SharedFile for SessionFile {
    #[inline]
    fn words(&self) -> &[AtomicU64] {
        self.mapping.as_deref().map_or(&[], Mapping::words)
    }

    fn memory(&self) -> Memory {
        self.mapping.clone().expect("a session's file is mapped from its start")
    }

    fn map(&mut self, at_least: usize) -> io::Result<()> {
        let (length, mapped) = (self.length()?, size_of_val(self.words()));
        if length < mapped {
            return Err(io::Error::other("it has been shortened"));
        }
        let size = length.max(at_least * size_of::<u64>());
        if size > mapped {
            self.grow_and_map(length, size)?;
        }
        Ok(())
    }

    fn has_its_length(&self) -> bool {
        !self.length().is_ok_and(|length| length < size_of_val(self.words()))
    }

    fn lengthen(&mut self) -> io::Result<()> {
        let size = size_of_val(self.words());
        self.grow_and_map(self.length()?.min(size), size)
    }

    fn is_locked(&self) -> bool {
        // No client locks its file a second time, so ours can stay until the file is closed.
        matches!(self.file.try_lock_shared(), Err(TryLockError::WouldBlock | TryLockError::Error(_)))
    }

    fn remove(&self) {
        let _ = unlinkat(self.folder.file(), &self.name, AtFlags::empty());
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.lock.as_ref()?.as_fd())
    }
}

impl Drop for SessionFile {
    fn drop(&mut self) {
        if let Some(lock) = self.lock.as_ref().filter(|lock| lock.is_open()) {
            // Closing alone would leave it locked while another process has a copy.
            let _ = lock.unlock();
            self.remove();
            self.folder.own_files.fetch_sub(1, Ordering::Relaxed);
        }
    }
}

pub fn create(folder: &Arc<Folder>) -> Result<(FileId, Box<dyn SharedFile>)> {
    let id = FileId(sys::random_u64());
    let create = || {
        let mut draft = SessionFile::open(folder, name(DRAFT_PREFIX, id), OFlags::CREATE | OFlags::EXCL)?;
        let _stdio = ReservedStdio::new();
        let lock = draft.lock.insert(UnforkedFile::new(|| folder.open_file(&draft.name, OFlags::RDONLY))?);
        folder.own_files.fetch_add(1, Ordering::Relaxed);
        lock.try_lock()?;
        FolderRights::of(folder.file())?.give_to(&draft.file)?;
        renameat(folder.file(), &draft.name, folder.file(), name(PREFIX, id))?;
        draft.name = name(PREFIX, id);
        Ok(draft)
    };
    Ok((id, Box::new(create().map_err(|cause| failure(folder.path(), cause))?)))
}

impl ServerFolder for Arc<Folder> {
    fn open(&self, id: FileId) -> Result<Box<dyn SharedFile>> {
        match SessionFile::open(self, name(PREFIX, id), OFlags::empty()) {
            Ok(file) => Ok(Box::new(file)),
            Err(cause) => Err(failure_of(&name(PREFIX, id), self.path(), cause)),
        }
    }
}

/// The sessions whose clients live, for a new server. It removes the files of the others.
///
/// A file that cannot be read may list any lock, so that is an error.
pub fn find_sessions(folder: &Arc<Folder>) -> Result<Vec<Found>> {
    let mut sessions = Vec::new();
    for name in folder.names().map_err(|cause| failure(folder.path(), cause))? {
        if name.starts_with(PREFIX) {
            match find_session(folder, name.clone()) {
                Ok(found) => sessions.extend(found),
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
                Err(cause) => {
                    let advice = "it may list any lock, so remove it only once its process has ended";
                    let cause = io::Error::new(cause.kind(), format!("{cause}; {advice}"));
                    return Err(failure_of(&name, folder.path(), cause));
                }
            }
        } else if name.starts_with(DRAFT_PREFIX)
            && let Ok(made) = folder.entry(&name).symlink_metadata().and_then(|draft| draft.modified())
            && made.elapsed().is_ok_and(|age| age > DRAFT_LIFE)
        {
            let _ = unlinkat(folder.file(), &name, AtFlags::empty());
        }
    }
    Ok(sessions)
}

fn find_session(folder: &Arc<Folder>, name: String) -> io::Result<Option<Found>> {
    let file = SessionFile::open(folder, name, OFlags::empty())?;
    if !file.is_locked() {
        file.remove();
        return Ok(None);
    }
    Ledger::find(Box::new(file))
}

fn name(prefix: &str, id: FileId) -> String {
    format!("{prefix}{:016x}", id.0)
}
