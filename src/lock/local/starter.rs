//! The client's part: find the folder by its path, and before each probe see that it has a server.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::path::{self, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use rustix::fs::{CWD, Mode, OFlags};

use super::folder::{Folder, SOCKET, failure, refusal};
use super::program::{self, Environment};
use super::{address, session_files};
use crate::lock::protocol::session_file::{ClientFolder, FileId, SharedFile};
use crate::rpc::transport::address::{Endpoint, Options};
use crate::sys::{ReservedStdio, locked, path_of};
use crate::{ErrorKind, Result};

const DEFAULT_IDLE: Duration = Duration::from_secs(60);
/// A server that left sooner might never see the client that started it.
const MIN_IDLE: Duration = Duration::from_millis(100);

pub struct Starter {
    place: Arc<FolderPath>,
    idle: Duration,
    creates: bool,
    environment: Environment,
    /// The client has been told that the folder is gone.
    told: AtomicBool,
}

/// A client's path, and the folder that it led to.
struct FolderPath {
    path: PathBuf,
    /// The working directory, for a relative path. It may move, and the host may leave it.
    base: Option<OwnedFd>,
    /// The session's thread waits for this, so it is never held for long.
    folder: Mutex<Option<Arc<Folder>>>,
}

impl Starter {
    /// `None` for another kind of address. It makes no file.
    pub fn parse(endpoints: &str, options: &mut Options) -> Result<Option<Self>> {
        let Some(path) = address::folder_of(endpoints, options)? else { return Ok(None) };
        let idle = options.parsed("idle", "a time of 100ms or more", |value| {
            humantime::parse_duration(value).ok().filter(|&idle| idle >= MIN_IDLE)
        })?;
        Ok(Some(Self {
            place: Arc::new(FolderPath::new(path)?),
            idle: idle.unwrap_or(DEFAULT_IDLE),
            creates: options.switch("create")?.unwrap_or(true),
            environment: Environment::read(),
            told: AtomicBool::new(false),
        }))
    }

    /// For the search's list. A probe asks [`Starter::start`] instead.
    pub fn endpoint(&self) -> Endpoint {
        Endpoint::Unix(self.place.path.join(SOCKET))
    }

    pub fn folder(&self) -> Arc<dyn ClientFolder> {
        self.place.clone()
    }

    /// Starts a server if there is none, and returns where it listens.
    ///
    /// [`ErrorKind::Lost`] says, once, that the client must leave its folder. Only one that needs a
    /// server after that opens its path again.
    pub fn start(&self, timeout: Duration) -> Result<Endpoint> {
        let _stdio = ReservedStdio::new();
        let known = self.place.folder().clone().filter(|_| !self.told.load(Ordering::Relaxed));
        let folder = match known {
            Some(folder) => folder,
            None => self.place.open(self.creates)?,
        };
        let is_needed = folder.own_files.load(Ordering::Relaxed) > 0;
        let must_leave = self.place.has_moved() && (folder.is_removed() || !is_needed);
        self.told.store(must_leave, Ordering::Relaxed);
        if must_leave {
            let cause = format!("the folder {:?} was removed or replaced", folder.path());
            return Err(ErrorKind::Lost.because(cause));
        }
        match folder.is_served() {
            Ok(true) => {}
            // The socket may be a dead server's, from before the folder was shared.
            Err(cause) if cause.kind() != io::ErrorKind::PermissionDenied => {
                return Err(failure(folder.path(), cause));
            }
            _ => program::start(&self.environment, &folder.path_now()?, self.idle, timeout)?,
        }
        Ok(Endpoint::Unix(folder.socket()))
    }
}

impl FolderPath {
    fn new(path: PathBuf) -> Result<Self> {
        let mut base = None;
        if path.is_relative() {
            let _stdio = ReservedStdio::new();
            let here = rustix::fs::open(".", OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
            base = Some(here.map_err(|cause| failure(&path, cause.into()))?);
        }
        Ok(Self { path, base, folder: Mutex::default() })
    }

    fn folder(&self) -> MutexGuard<'_, Option<Arc<Folder>>> {
        locked(&self.folder)
    }

    /// Moves to what is at the path now. A folder that it makes is private.
    fn open(&self, creates: bool) -> Result<Arc<Folder>> {
        let shown = &path::absolute(&self.path).unwrap_or_else(|_| self.path.clone());
        let path = match &self.base {
            Some(base) => path_of(base).join(&self.path),
            None => self.path.clone(),
        };
        let open = || rustix::fs::open(&path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
        let mut opened = open().map_err(io::Error::from);
        if creates && opened.as_ref().is_err_and(|cause| cause.kind() == io::ErrorKind::NotFound) {
            opened = DirBuilder::new().recursive(true).mode(0o700).create(&path).and_then(|()| Ok(open()?));
        }
        let file = opened.map_err(|cause| match cause.kind() {
            io::ErrorKind::NotFound if !creates => {
                refusal(ErrorKind::Unreachable, shown, "there is no such folder")
            }
            io::ErrorKind::NotADirectory | io::ErrorKind::AlreadyExists => {
                refusal(ErrorKind::Invalid, shown, "it is not a folder")
            }
            _ => failure(shown, cause),
        })?;
        let folder = Arc::new(Folder::check(File::from(file), shown)?);
        *self.folder() = Some(folder.clone());
        Ok(folder)
    }
}

impl ClientFolder for FolderPath {
    fn create(&self) -> Result<(FileId, Box<dyn SharedFile>)> {
        session_files::create(self.folder().as_ref().expect("a server was found in the folder"))
    }

    fn has_moved(&self) -> bool {
        let base = self.base.as_ref().map_or(CWD, AsFd::as_fd);
        self.folder().as_ref().is_some_and(|folder| folder.is_not_at(base, &self.path))
    }
}
