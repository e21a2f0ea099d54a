//! A folder of session files in memory, for tests and the simulation.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};

use super::{ClientFolder, FileId, Found, Ledger, ServerFolder, SharedFile, header};
use crate::lock::protocol::messages::SessionId;
use crate::lock::protocol::word::Memory;
use crate::{ErrorKind, Result};

/// A file that would grow past this finds the disk full.
const MOST_WORDS: usize = 2_048;

struct Inode {
    words: Vec<AtomicU64>,
    size: AtomicUsize,
    process: usize,
    is_locked: AtomicBool,
    has_name: AtomicBool,
}

impl AsRef<[AtomicU64]> for Inode {
    fn as_ref(&self) -> &[AtomicU64] {
        &self.words
    }
}

/// A copy is the same folder.
#[derive(Clone, Default)]
pub struct MemoryFolder {
    files: Arc<Mutex<BTreeMap<FileId, Arc<Inode>>>>,
    /// Whose the files are that this copy makes.
    process: usize,
}

impl MemoryFolder {
    pub fn for_process(&self, process: usize) -> Self {
        Self { process, ..self.clone() }
    }

    pub fn end_process(&self, process: usize) {
        for inode in self.files.lock().unwrap().values().filter(|inode| inode.process == process) {
            inode.is_locked.store(false, Relaxed);
        }
    }

    /// What a new server finds.
    pub fn find_sessions(&self) -> Vec<Found> {
        let files = self.live_files().into_iter();
        files.filter_map(|inode| Ledger::find(Box::new(MemoryFile::new(inode, false))).unwrap()).collect()
    }

    /// The sessions that a new server would take up.
    pub fn sessions(&self) -> Vec<SessionId> {
        let word = |inode: &Inode, index: usize| inode.words[index].load(Relaxed);
        let files = self.live_files().into_iter();
        let open = files.filter(|inode| word(inode, header::MAGIC) != 0 && word(inode, header::ENDED) == 0);
        open.map(|inode| SessionId(word(&inode, header::SESSION))).collect()
    }

    fn live_files(&self) -> Vec<Arc<Inode>> {
        let is_live = |inode: &&Arc<Inode>| inode.has_name.load(Relaxed) && inode.is_locked.load(Relaxed);
        self.files.lock().unwrap().values().filter(is_live).cloned().collect()
    }
}

impl ClientFolder for MemoryFolder {
    fn create(&self) -> Result<(FileId, Box<dyn SharedFile>)> {
        let inode = Arc::new(Inode {
            words: (0..MOST_WORDS).map(|_| AtomicU64::new(0)).collect(),
            size: 0.into(),
            process: self.process,
            is_locked: true.into(),
            has_name: true.into(),
        });
        let mut files = self.files.lock().unwrap();
        let id = FileId(files.len() as u64);
        files.insert(id, inode.clone());
        Ok((id, Box::new(MemoryFile::new(inode, true))))
    }

    fn has_moved(&self) -> bool {
        false
    }
}

impl ServerFolder for MemoryFolder {
    fn open(&self, file: FileId) -> Result<Box<dyn SharedFile>> {
        let inode = self.files.lock().unwrap().get(&file).filter(|it| it.has_name.load(Relaxed)).cloned();
        Ok(Box::new(MemoryFile::new(inode.ok_or(ErrorKind::System)?, false)))
    }
}

struct MemoryFile {
    inode: Arc<Inode>,
    mapped: usize,
    is_clients: bool,
}

impl MemoryFile {
    fn new(inode: Arc<Inode>, is_clients: bool) -> Self {
        Self { inode, mapped: 0, is_clients }
    }
}

impl SharedFile for MemoryFile {
    fn words(&self) -> &[AtomicU64] {
        &self.inode.words[..self.mapped]
    }

    fn memory(&self) -> Memory {
        self.inode.clone()
    }

    fn map(&mut self, at_least: usize) -> io::Result<()> {
        if at_least > MOST_WORDS {
            return Err(io::ErrorKind::StorageFull.into());
        }
        self.mapped = self.inode.size.fetch_max(at_least, Relaxed).max(at_least);
        Ok(())
    }

    fn has_its_length(&self) -> bool {
        true
    }

    fn lengthen(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn is_locked(&self) -> bool {
        self.inode.is_locked.load(Relaxed)
    }

    fn remove(&self) {
        self.inode.has_name.store(false, Relaxed);
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}

impl Drop for MemoryFile {
    fn drop(&mut self) {
        if self.is_clients {
            self.inode.is_locked.store(false, Relaxed);
            self.remove();
        }
    }
}
