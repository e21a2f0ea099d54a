//! The folder, held open so that another at its path is never taken for it.

use std::fmt::Display;
use std::fs::{self, DirBuilder, File, Metadata};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use socket2::{Domain, SockAddr, Socket, Type};

use crate::sys::folder as sys;
use crate::{Error, ErrorKind, Result};

pub const SOCKET: &str = "yfs.sock";

/// Each host would start a server of its own in these, and both would grant the same lock.
const SHARED_FILE_SYSTEMS: [(u32, &str); 15] = [
    (0x0000_6969, "NFS"),
    (0x0000_517b, "SMB"),
    (0xff53_4d42, "SMB"),
    (0xfe53_4d42, "SMB"),
    (0x0102_1997, "9P"),
    (0x5346_414f, "AFS"),
    (0x6b41_4653, "AFS"),
    (0x1983_0326, "BeeGFS"),
    (0x00c3_6400, "Ceph"),
    (0x7375_7245, "Coda"),
    (0x6573_5546, "FUSE"),
    (0x0116_1970, "GFS2"),
    (0x4750_4653, "GPFS"),
    (0x0bd0_0bd0, "Lustre"),
    (0x7461_636f, "OCFS2"),
];

pub struct Folder {
    /// With no link in it.
    path: PathBuf,
    file: File,
}

impl Folder {
    /// Makes a private one if there is none.
    pub fn create(path: &Path) -> Result<Self> {
        match DirBuilder::new().recursive(true).mode(0o700).create(path) {
            Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => {
                Err(refusal(ErrorKind::Invalid, path, "it is not a folder"))
            }
            Err(cause) => Err(failure(path, cause)),
            Ok(()) => Self::open(path),
        }
    }

    pub fn open(path: &Path) -> Result<Self> {
        let fail = |cause| failure(path, cause);
        let path = fs::canonicalize(path).map_err(fail)?;
        let file = File::open(&path).map_err(fail)?;
        let facts = file.metadata().map_err(fail)?;
        if let Some(cause) = why_shared(sys::file_system(&file).map_err(fail)?) {
            return Err(refusal(ErrorKind::Unsupported, &path, cause));
        }
        if let Some(cause) =
            why_foreign(facts.mode(), facts.uid(), sys::user(), sys::is_in_group(facts.gid()))
        {
            return Err(refusal(ErrorKind::Denied, &path, cause));
        }
        sys::check_writable(&file).map_err(fail)?;
        Ok(Self { path, file })
    }

    /// Moves to what is at its path now. Paths from [`Folder::entry`] move with it.
    pub fn create_again(&mut self) -> Result<()> {
        let new = Self::create(&self.path)?;
        sys::reopen_as(&mut self.file, &new.file).map_err(|cause| failure(&self.path, cause))?;
        self.path = new.path;
        Ok(())
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// A short path to a file in this very folder, wherever that has gone.
    pub fn entry(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.file.as_raw_fd()).into()
    }

    /// The path that people know, if it fits in a socket's address.
    pub fn socket(&self) -> PathBuf {
        let path = self.path.join(SOCKET);
        if SockAddr::unix(&path).is_ok() { path } else { self.entry(SOCKET) }
    }

    /// Whether its path is known to lead elsewhere, or nowhere.
    pub fn is_gone(&self) -> bool {
        match (fs::metadata(&self.path), self.file.metadata()) {
            (Ok(named), Ok(own)) => !is_same_file(&named, &own),
            (Err(cause), _) => matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory),
            (_, Err(_)) => false,
        }
    }

    /// Whether a server listens in it.
    pub fn is_served(&self) -> io::Result<bool> {
        let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
        match socket.connect(&SockAddr::unix(self.socket())?) {
            Ok(()) => Ok(true),
            Err(cause) => match cause.kind() {
                io::ErrorKind::WouldBlock => Ok(true),
                io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => Ok(false),
                _ => Err(cause),
            },
        }
    }
}

pub fn is_same_file(a: &Metadata, b: &Metadata) -> bool {
    (a.dev(), a.ino()) == (b.dev(), b.ino())
}

fn why_shared(file_system: u32) -> Option<String> {
    let (_, name) = SHARED_FILE_SYSTEMS.iter().find(|(magic, _)| *magic == file_system)?;
    Some(format!(
        "it is on {name}, which may be a network file system, and local locks exclude only one host's \
         processes; use a folder on a local disk, or run a lock_server"
    ))
}

/// Whoever can write the folder can pose as its server. Its owner chooses who that is, so a stranger's
/// is taken only if it is shared with a group of ours, and not with everyone.
fn why_foreign(mode: u32, owner: u32, user: u32, is_in_group: bool) -> Option<String> {
    if mode & libc::S_ISVTX != 0 && mode & 0o022 != 0 {
        return Some("others can put files in it that only they can remove; name a folder inside it".into());
    }
    if owner == user || owner == 0 || (is_in_group && mode & 0o022 == 0o020) {
        return None;
    }
    Some(format!("user {owner} controls it; use a folder of your own, of root's, or of a group of yours"))
}

pub fn refusal(kind: ErrorKind, path: &Path, cause: impl Display) -> Error {
    kind.because(format!("cannot use {path:?} for local locks: {cause}"))
}

pub fn failure(path: &Path, cause: io::Error) -> Error {
    let is_denied = cause.kind() == io::ErrorKind::PermissionDenied;
    refusal(if is_denied { ErrorKind::Denied } else { ErrorKind::System }, path, cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_network_file_system_is_refused_by_name() {
        assert!(why_shared(libc::NFS_SUPER_MAGIC as u32).unwrap().contains("NFS"));
        for local in [libc::EXT4_SUPER_MAGIC, libc::TMPFS_MAGIC, libc::OVERLAYFS_SUPER_MAGIC] {
            assert_eq!(why_shared(local as u32), None);
        }
    }

    #[test]
    fn a_folder_is_ours_roots_or_our_groups() {
        let (us, stranger) = (1000, 1001);
        for (mode, owner, is_in_group, is_taken) in [
            (0o700, us, false, true),
            (0o777, us, false, true),
            (0o777, 0, false, true),
            (0o2770, stranger, true, true),
            (0o1777, 0, false, false),
            (0o770, stranger, false, false),
            (0o750, stranger, true, false),
            (0o777, stranger, true, false),
        ] {
            assert_eq!(why_foreign(mode, owner, us, is_in_group).is_none(), is_taken, "{mode:o} of {owner}");
        }
    }
}
