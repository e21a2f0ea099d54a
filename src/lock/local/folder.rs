//! The folder, held open so that another at its path is never taken for it.

use std::fmt::Display;
use std::fs::{self, File};
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicUsize;

use rustix::fs::{Access, AtFlags, CWD, Mode, OFlags, Stat, accessat, fstat, openat, statat};
use rustix::io::Errno;
use socket2::{Domain, SockAddr, Socket, Type};

use super::file_system;
use super::rights::FolderRights;
use crate::{Error, ErrorKind, Result, sys};

pub const SOCKET: &str = "yfs.sock";

pub struct Folder {
    /// Where it was when it was opened, with no link in it.
    path: PathBuf,
    file: File,
    identity: Stat,
    /// How many sessions of this client have a file in it.
    pub own_files: AtomicUsize,
}

impl Folder {
    pub fn open(path: &Path) -> Result<Self> {
        Self::check(File::open(path).map_err(|cause| failure(path, cause))?, path)
    }

    /// Refuses one that is not safe to use. Errors call it `shown`.
    pub fn check(file: File, shown: &Path) -> Result<Self> {
        let fail = |cause| failure(shown, cause);
        if let Some(cause) = file_system::why_refused(&file).map_err(fail)? {
            return Err(refusal(ErrorKind::Unsupported, shown, cause));
        }
        if let Some(cause) = FolderRights::of(&file).map_err(fail)?.why_foreign(sys::user(), sys::is_in_group)
        {
            return Err(refusal(ErrorKind::Denied, shown, cause));
        }
        accessat(&file, ".", Access::WRITE_OK | Access::EXEC_OK, AtFlags::EACCESS)
            .map_err(|cause| fail(cause.into()))?;
        let identity = fstat(&file).map_err(|cause| fail(cause.into()))?;
        let mut folder = Self { path: shown.into(), file, identity, own_files: AtomicUsize::new(0) };
        folder.path = folder.path_now()?;
        Ok(folder)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn path_now(&self) -> Result<PathBuf> {
        fs::read_link(sys::path_of(&self.file))
            .map_err(|cause| refusal(ErrorKind::System, &self.path, format_args!("it needs /proc: {cause}")))
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// A short path to a file in this very folder, wherever that has gone.
    pub fn entry(&self, name: &str) -> PathBuf {
        sys::path_of(&self.file).join(name)
    }

    /// It follows no link and waits at no pipe, which another user of the folder could have made.
    pub fn open_file(&self, name: &str, flags: OFlags) -> io::Result<File> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        Ok(openat(&self.file, name, flags, Mode::RUSR | Mode::WUSR)?.into())
    }

    /// A name that is not text is none of ours, and comes out garbled.
    pub fn names(&self) -> io::Result<Vec<String>> {
        let entries = fs::read_dir(self.entry(""))?;
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }

    /// The path that people know, if it still leads here and fits in a socket's address.
    pub fn socket(&self) -> PathBuf {
        let path = self.path.join(SOCKET);
        if SockAddr::unix(&path).is_ok() && !self.has_moved() { path } else { self.entry(SOCKET) }
    }

    pub fn has_moved(&self) -> bool {
        self.is_not_at(CWD, &self.path)
    }

    /// Whether that path is known to lead elsewhere, or nowhere.
    pub fn is_not_at(&self, base: BorrowedFd<'_>, path: &Path) -> bool {
        match statat(base, path, AtFlags::empty()) {
            Ok(there) => (there.st_dev, there.st_ino) != (self.identity.st_dev, self.identity.st_ino),
            Err(cause) => matches!(cause, Errno::NOENT | Errno::NOTDIR),
        }
    }

    pub fn is_removed(&self) -> bool {
        // Not every file system counts a folder's links, but the kernel marks the path of a removed one.
        self.file.metadata().is_ok_and(|facts| facts.nlink() == 0)
            || self.path_now().is_ok_and(|path| {
                self.is_not_at(CWD, &path) && path.to_string_lossy().ends_with(" (deleted)")
            })
    }

    /// Whether a server listens in it.
    pub fn is_served(&self) -> io::Result<bool> {
        let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
        match socket.connect(&SockAddr::unix(self.entry(SOCKET))?) {
            Ok(()) => Ok(true),
            Err(cause) => match cause.kind() {
                io::ErrorKind::WouldBlock => Ok(true),
                io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => Ok(false),
                _ => Err(cause),
            },
        }
    }
}

pub fn refusal(kind: ErrorKind, path: &Path, cause: impl Display) -> Error {
    kind.because(format!("cannot use {path:?} for local locks: {cause}"))
}

pub fn failure(path: &Path, cause: io::Error) -> Error {
    let is_denied = cause.kind() == io::ErrorKind::PermissionDenied;
    refusal(if is_denied { ErrorKind::Denied } else { ErrorKind::System }, path, cause)
}

/// Likewise, for one file in the folder.
pub fn failure_of(name: &str, path: &Path, cause: io::Error) -> Error {
    failure(path, io::Error::new(cause.kind(), format!("{name}: {cause}")))
}
