//! The state in two files of one folder, written over in turn, so that one is always whole.
//!
//! Both are open from the start, so a save needs no descriptor and makes no file.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::batch::Batch;
use super::format::{self, Unreadable};
use super::state::Snapshot;
use super::writer::Store;
use crate::sys::ReservedStdio;
use crate::{Error, ErrorKind, Result};

pub struct StateFiles {
    folder: PathBuf,
    names: [&'static str; 2],
    copies: [File; 2],
    /// The copy to write first, since the other may be the only whole one.
    next: usize,
    snapshot: Snapshot,
    is_new: bool,
    /// Until the next save, which syncs the files' names too.
    unsynced_folder: Option<File>,
}

impl StateFiles {
    /// The caller holds a lock that keeps other servers out of the folder.
    pub fn open(folder: &Path, names: [&'static str; 2]) -> Result<Self> {
        let fail = |cause| refusal(folder, cause);
        let _stdio = ReservedStdio::new();
        let mut copies = open_both(folder, names).map_err(fail)?;
        let (first, second) = (read(&mut copies[0]).map_err(fail)?, read(&mut copies[1]).map_err(fail)?);
        let (snapshot, next) = match (format::decode_file(&first), format::decode_file(&second)) {
            (Err(newer @ Unreadable::Newer(_)), _) | (_, Err(newer @ Unreadable::Newer(_))) => {
                return Err(refusal(folder, newer));
            }
            (Ok(snapshot), _) => (Some(snapshot), 1),
            (_, Ok(snapshot)) => (Some(snapshot), 0),
            // The first save begins with the second copy, and so was never finished.
            _ if first.is_empty() => (None, 1),
            (Err(damage), _) => return Err(refusal(folder, damage)),
        };
        let is_new = snapshot.is_none();
        let unsynced_folder =
            if first == second && !is_new { None } else { Some(File::open(folder).map_err(fail)?) };
        let snapshot = snapshot.unwrap_or_default();
        Ok(Self { folder: folder.into(), names, copies, next, snapshot, is_new, unsynced_folder })
    }

    /// Whether it found no state.
    pub fn is_new(&self) -> bool {
        self.is_new
    }

    pub fn snapshot(&self) -> &Snapshot {
        &self.snapshot
    }

    /// Whether a server that started now would open these very files. It needs no descriptor.
    pub fn are_in_place(&self) -> bool {
        self.copies.iter().zip(self.names).all(|(copy, name)| is_at(copy, &self.folder.join(name)))
    }

    pub fn save(&mut self, snapshot: Snapshot) -> Result<()> {
        self.snapshot = snapshot;
        self.write_copies().map_err(|cause| refusal(&self.folder, cause))
    }

    fn write_copies(&mut self) -> io::Result<()> {
        let bytes = format::encode_file(&self.snapshot);
        for _ in 0..self.copies.len() {
            let copy = &self.copies[self.next];
            copy.write_all_at(&bytes, 0)?;
            copy.set_len(bytes.len() as u64)?;
            copy.sync_data()?;
            self.next = 1 - self.next;
        }
        if let Some(folder) = &self.unsynced_folder {
            folder.sync_all()?;
            self.unsynced_folder = None;
        }
        Ok(())
    }
}

impl Store for StateFiles {
    fn begin_term(&mut self) -> Result<Snapshot> {
        Ok(self.snapshot.clone())
    }

    fn write(&mut self, batch: &Batch) -> Result<()> {
        for change in batch.changes() {
            self.snapshot.apply(change);
        }
        self.write_copies().map_err(|cause| refusal(&self.folder, cause))
    }
}

fn open_both(folder: &Path, names: [&str; 2]) -> io::Result<[File; 2]> {
    Ok([open_in(folder, names[0])?, open_in(folder, names[1])?])
}

/// Follows no link, which another user of the folder could have made.
fn open_in(folder: &Path, name: &str) -> io::Result<File> {
    let mut options = File::options();
    options.read(true).write(true).create(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
    options.open(folder.join(name)).map_err(|cause| io::Error::new(cause.kind(), format!("{name}: {cause}")))
}

pub(super) fn is_at(file: &File, path: &Path) -> bool {
    match (file.metadata(), fs::symlink_metadata(path)) {
        (Ok(open), Ok(named)) => (open.dev(), open.ino()) == (named.dev(), named.ino()),
        _ => false,
    }
}

fn read(file: &mut File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub(super) fn refusal(folder: &Path, cause: impl std::fmt::Display) -> Error {
    ErrorKind::Store.because(format!("cannot use the state directory {folder:?}: {cause}"))
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;
    use crate::lock::protocol::name::Token;

    const NAMES: [&str; 2] = ["a", "b"];

    fn open(folder: &TempDir) -> Result<StateFiles> {
        StateFiles::open(folder.path(), NAMES)
    }

    /// Each version of the state is shorter than the last, so that an old tail would show.
    fn save(files: &mut StateFiles, version: u64) -> Result<()> {
        let pinned = (version..8).map(Into::into).collect();
        files.save(Snapshot { token_ceiling: Token(version), pinned, ..Snapshot::default() })
    }

    fn stored_version(folder: &TempDir) -> u64 {
        let snapshot = open(folder).unwrap().snapshot;
        assert_eq!(snapshot.pinned.len() as u64, 8 - snapshot.token_ceiling.0);
        snapshot.token_ceiling.0
    }

    fn saved() -> TempDir {
        let folder = TempDir::new().unwrap();
        save(&mut open(&folder).unwrap(), 1).unwrap();
        folder
    }

    /// Saves while one copy takes no write, and leaves that copy as a crash in its write would.
    fn fail_at(folder: &TempDir, files: &mut StateFiles, copy: usize, version: u64) {
        let path = folder.path().join(NAMES[copy]);
        let writable = std::mem::replace(&mut files.copies[copy], File::open(&path).unwrap());
        assert_eq!(save(files, version).unwrap_err().kind(), ErrorKind::Store);
        fs::write(path, "torn").unwrap();
        files.copies[copy] = writable;
    }

    #[test]
    fn any_two_failed_saves_leave_a_whole_state_and_the_next_save_works() {
        for (first, second) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
            for restarts in [false, true] {
                let folder = saved();
                let mut files = open(&folder).unwrap();
                fail_at(&folder, &mut files, first, 2);
                let after_first = stored_version(&folder);
                assert_eq!(after_first, if first == 0 { 2 } else { 1 });
                if restarts {
                    files = open(&folder).unwrap();
                }
                fail_at(&folder, &mut files, second, 3);
                assert_eq!(stored_version(&folder), if first == second { after_first } else { 3 });
                save(&mut files, 4).unwrap();
                assert_eq!(stored_version(&folder), 4);
            }
        }
    }

    #[test]
    fn a_crash_in_the_very_first_save_leaves_a_folder_that_opens() {
        for copy in [0, 1] {
            let folder = TempDir::new().unwrap();
            fail_at(&folder, &mut open(&folder).unwrap(), copy, 1);
            assert_eq!(open(&folder).unwrap().is_new(), copy == 1);
        }
    }

    #[test]
    fn two_torn_copies_are_damage() {
        let folder = saved();
        for name in NAMES {
            fs::write(folder.path().join(name), "torn").unwrap();
        }
        assert!(open(&folder).err().unwrap().to_string().contains("its state file is"));
    }
}
