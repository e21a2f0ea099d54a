//! The hidden folder beside the output, where a job's files wait until all of it has succeeded.
//!
//! ```text
//! .NAME.yfs-mr/
//!   lock       held by the coordinator
//!   manifest   the format's version, and a hash of all that decides the output
//!   pipes/     copies of the inputs that can be read only once
//!   attempts/  a private file for each attempt, and its notes
//!   counters/  those of accepted attempts
//!   maps/      accepted map outputs
//!   output/    accepted output files; renaming this folder publishes them
//! ```
//!
//! Only the coordinator renames, and a file that it has accepted is never written again.

use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::mapreduce::errors::cannot;
use crate::mapreduce::job::output_number;
use crate::{ErrorKind, Result, sys};

/// The whole path of an output that may be written.
pub fn destination(output: &Path, overwrite: bool) -> Result<PathBuf> {
    // Resolving links puts the work folder on the output's own file system.
    let path = output.canonicalize().or_else(|_| std::path::absolute(output));
    let path: PathBuf = path.map_err(cannot("write", output))?.components().collect();
    if path.file_name().is_none() {
        return Err(ErrorKind::Invalid.because(format!("the output {output:?} needs a name of its own")));
    }
    is_occupied(&path, overwrite)?;
    Ok(path)
}

/// Whether there is an old output to replace. Anything else in the way is an error.
fn is_occupied(path: &Path, overwrite: bool) -> Result<bool> {
    let refuse = |reason| Err(ErrorKind::Invalid.because(format!("the output {path:?} {reason}")));
    match path.symlink_metadata() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
        found => found.map_err(cannot("write", path))?,
    };
    if !overwrite {
        return refuse("exists already; --overwrite replaces it".to_owned());
    }
    for entry in fs::read_dir(path).map_err(cannot("replace", path))? {
        let entry = entry.map_err(cannot("replace", path))?;
        let name = entry.file_name();
        if output_number(&name).is_none() || entry.path().is_dir() {
            return refuse(format!("holds {name:?}, which no job wrote, so it is not replaced"));
        }
    }
    Ok(true)
}

pub struct Workspace {
    root: PathBuf,
    destination: PathBuf,
    overwrite: bool,
    _lock: File,
}

impl Workspace {
    pub fn lock(destination: PathBuf, overwrite: bool) -> Result<Self> {
        let name = destination.file_name().unwrap_or_default();
        let root = destination.with_file_name(OsString::from_iter([".".as_ref(), name, ".yfs-mr".as_ref()]));
        Ok(Self { _lock: lock(&root, &destination)?, root, destination, overwrite })
    }

    /// That of an earlier run.
    pub fn manifest(&self) -> Option<String> {
        fs::read_to_string(self.root.join("manifest")).ok()
    }

    /// Makes the folders, in which an earlier run's accepted files stay only if asked to `keep` them.
    pub fn prepare(&self, keep: bool) -> Result<()> {
        if !keep {
            self.clear()?;
        }
        for folder in [self.attempts(), self.counters(), self.maps(), self.output()] {
            fs::create_dir_all(&folder).map_err(cannot("create", &folder))?;
        }
        Ok(())
    }

    /// Vouches for the accepted files, so it comes once they are right.
    pub fn write_manifest(&self, line: &str) -> Result<()> {
        let path = self.root.join("manifest");
        if self.manifest().as_deref() == Some(line) {
            return Ok(());
        }
        fs::write(&path, line).map_err(cannot("write", &path))
    }

    pub fn pipes(&self) -> PathBuf {
        self.root.join("pipes")
    }

    pub fn counters(&self) -> PathBuf {
        self.root.join("counters")
    }

    pub fn attempts(&self) -> PathBuf {
        self.root.join("attempts")
    }

    pub fn maps(&self) -> PathBuf {
        self.root.join("maps")
    }

    pub fn output(&self) -> PathBuf {
        self.root.join("output")
    }

    /// Removes all but the lock and the copies of pipes.
    fn clear(&self) -> Result<()> {
        // The manifest goes first, so that a crash here leaves nothing to resume from.
        let _ = fs::remove_file(self.root.join("manifest"));
        for name in ["maps", "output", "publishing", "replaced", "attempts", "counters"] {
            let folder = self.root.join(name);
            match fs::remove_dir_all(&folder) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                removed => removed.map_err(cannot("remove", &folder))?,
            }
        }
        Ok(())
    }

    /// Makes the output appear, all at once.
    pub fn publish(&self) -> Result<()> {
        let target = &self.destination;
        let sync = |folder: &Path| File::open(folder)?.sync_all();
        let occupied = is_occupied(target, self.overwrite)?;
        sync(&self.output()).map_err(cannot("publish", target))?;
        let moved = if occupied { self.replace(target) } else { fs::rename(self.output(), target) };
        moved.map_err(cannot("publish", target))?;
        // The output is in place, so the job can no longer be said to have failed.
        if let Err(error) = sync(target.parent().unwrap_or(target)) {
            log::warn!("{}", cannot("sync the folder of", target)(error));
        }
        Ok(())
    }

    fn replace(&self, target: &Path) -> io::Result<()> {
        // Swapped into `output`, the old files would pass for finished tasks after a crash.
        let fresh = self.root.join("publishing");
        fs::rename(self.output(), &fresh)?;
        match sys::files::exchange(&fresh, target) {
            // NFS cannot swap, so there the output is missing for an instant.
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
                let old = self.root.join("replaced");
                fs::rename(target, &old)?;
                let moved = fs::rename(&fresh, target);
                if moved.is_err() {
                    let _ = fs::rename(&old, target);
                }
                moved
            }
            exchanged => exchanged,
        }
    }
}

impl Drop for Workspace {
    /// Leaves only what a later run could resume from.
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(self.pipes());
        let holds_files = |folder: PathBuf| fs::read_dir(folder).is_ok_and(|mut d| d.next().is_some());
        if self.output().exists() && (holds_files(self.maps()) || holds_files(self.output())) {
            let _ = fs::remove_dir_all(self.attempts());
            log::warn!("finished tasks are kept in {:?} for --resume", self.root);
        } else if let Err(error) = self.clear() {
            log::warn!("{error}");
        } else {
            let _ = fs::remove_file(self.root.join("lock"));
            let _ = fs::remove_dir(&self.root);
        }
    }
}

fn lock(root: &Path, output: &Path) -> Result<File> {
    fs::create_dir_all(root).map_err(cannot("create", root))?;
    let path = root.join("lock");
    let file = File::create(&path).map_err(cannot("create", &path))?;
    // A job that has just ended removes the file, and a lock on a removed file excludes nobody.
    let is_current = || Some(file.metadata().ok()?.ino() == path.metadata().ok()?.ino());
    match file.try_lock() {
        Ok(()) if is_current() == Some(true) => Ok(file),
        Err(TryLockError::Error(error)) => Err(cannot("lock", &path)(error)),
        _ => Err(ErrorKind::Invalid.because(format!("another job is writing {output:?}"))),
    }
}
