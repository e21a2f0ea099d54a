//! The server's process, from its start until it leaves.

use std::env;
use std::ffi::{CStr, OsString};
use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use log::LevelFilter;
use rustix::fs::{Mode, OFlags};
use rustix::stdio::{dup2_stderr, dup2_stdout};

use super::folder::{Folder, SOCKET, failure, failure_of, refusal};
use super::rights::FolderRights;
use super::{program, session_files};
use crate::limits::PATH_CHECK_TIME;
use crate::lock::server::Server;
use crate::lock::server::manager::LocalFolder;
use crate::lock::server::store::local::STATE;
use crate::sys::daemon::{self, FolderWatch};
use crate::sys::{Time, logger, shortened};
use crate::{Error, ErrorKind, Result};

/// What `ps` shows, and how `yfs lock` tells a server from the processes of its command.
pub const PROCESS_NAME: &CStr = c"lock_server-dir";

const LOG: &str = "yfs.log";
const GITIGNORE: &str = ".gitignore";
const IGNORED: &str = "# Made by yfs, which keeps locks here.\n/.gitignore\n/yfs.*\n";
/// How the names of the other files that we make begin.
const OWN_FILES: [&str; 6] =
    [SOCKET, LOG, "yfs.state.", "yfs.sessions.", session_files::PREFIX, session_files::DRAFT_PREFIX];
const MAX_LOG_BYTES: u64 = 1 << 20;
/// How often it looks at its sessions, and at a folder that the kernel has not reported on.
const TICK: Duration = Duration::from_millis(250);
/// How long another server may hold the folder's lock without listening, as it starts or leaves.
const TURN_TIME: Duration = Duration::from_secs(8);
const TURN_POLL: Duration = Duration::from_millis(2);

/// The whole of the server's program, given the arguments after [`FLAG`](super::FLAG). The process
/// must exit with the result. Unless it was started detached, it runs its own command line again so.
pub fn serve(arguments: &[OsString]) -> u8 {
    let started = match env::var_os(program::DETACHED) {
        Some(_) => Daemon::start(arguments),
        None => match start_again() {
            Ok(()) => return 0,
            Err(cause) => {
                Err(Error::system("start a local server, which needs /proc and a new process", cause))
            }
        },
    };
    let outcome = started.as_ref().map(drop).map_err(Error::clone);
    let _ = io::stdout().write_all(program::report(&outcome).as_bytes());
    if let Ok(Some(daemon)) = started {
        daemon.run();
    }
    outcome.is_err().into()
}

fn start_again() -> io::Result<()> {
    let (mut command, mut words) = (Command::new("/proc/self/exe"), env::args_os());
    command.arg0(words.next().unwrap_or_default()).args(words).env(program::DETACHED, "1");
    daemon::detach(&mut command)?.spawn().map(drop)
}

struct Daemon {
    /// First, so that it has stopped by the time the folder's lock is free.
    server: Server,
    folder: Arc<Folder>,
    /// The folder's, and the socket's inode, as they were at the start.
    rights: FolderRights,
    socket: u64,
    log: File,
    idle: Duration,
}

impl Daemon {
    /// `None` if another server has the folder.
    fn start(arguments: &[OsString]) -> Result<Option<Self>> {
        let _ = rustix::thread::set_name(PROCESS_NAME);
        let usage =
            || ErrorKind::Invalid.because(format!("{} is only for yfs clients to use", program::FLAG));
        let [path, idle] = arguments else { return Err(usage()) };
        let idle = Duration::from_millis(idle.to_str().and_then(|idle| idle.parse().ok()).ok_or_else(usage)?);
        let folder = Arc::new(Folder::open(Path::new(path))?);
        let earliest = Time::now() + PATH_CHECK_TIME;
        if !take_turn(&folder)? {
            return Ok(None);
        }
        let fail = |cause| failure(folder.path(), cause);
        let rights = FolderRights::of(folder.file()).map_err(fail)?;
        rustix::process::umask(Mode::from_raw_mode(!rights.mode_of_files() & 0o777));
        let _ = fs::remove_file(folder.entry(SOCKET));
        hide_from_git(&folder);
        let log = folder.open_file(LOG, OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE);
        let log = log.map_err(|cause| failure_of(LOG, folder.path(), cause))?;
        // Before anything can fail, or another user's server could not open them.
        share_files(&folder, &rights);
        let level = env::var("YFS_LOG").ok().and_then(|level| level.parse().ok());
        logger::install(
            level.unwrap_or(LevelFilter::Info),
            logger::dated_lines(log.try_clone().map_err(fail)?),
        );
        log::info!("process {} serves {:?}", std::process::id(), folder.path());
        shortened::survive().map_err(|cause| Error::system("handle SIGBUS", cause))?;
        let sessions = session_files::find_sessions(&folder)?;
        let local = LocalFolder { folder: Box::new(folder.clone()), sessions };
        std::thread::sleep(earliest - Time::now());
        let server = Server::listen_local(&folder.entry(""), SOCKET, local).map_err(|error| {
            let cause = error.to_string().replace(&*folder.entry("").to_string_lossy(), "");
            refusal(error.kind(), folder.path(), cause)
        })?;
        share_files(&folder, &rights);
        let socket = fs::symlink_metadata(folder.entry(SOCKET)).map_err(fail)?.ino();
        Ok(Some(Self { server, folder, rights, socket, log, idle }))
    }

    fn run(self) {
        if dup2_stdout(&self.log).and_then(|()| dup2_stderr(&self.log)).is_err() {
            return;
        }
        let watch = FolderWatch::new(self.folder.path(), &self.folder.entry(SOCKET));
        let (mut used_at, mut grants) = (Time::now(), 0);
        loop {
            if let Some(change) = self.change() {
                log::warn!("leaving, since {change}");
                // Told of a stop, clients would start a server at once, under the feet of an `rm -r`.
                return std::mem::forget(self);
            }
            // A session that opens from here on carries on with the next server.
            match self.server.metrics() {
                Ok(now)
                    if now.sessions + now.held_locks + now.waiters + now.watchers > 0
                        || now.grants != grants =>
                {
                    (used_at, grants) = (Time::now(), now.grants);
                }
                Ok(_) if Time::now() - used_at >= self.idle => {
                    log::info!("leaving, since nobody has a session");
                    return drop(self);
                }
                Ok(_) => {}
                Err(error) => {
                    log::error!("leaving, since {error}");
                    return std::mem::forget(self);
                }
            }
            if self.log.metadata().is_ok_and(|log| log.len() > MAX_LOG_BYTES) {
                let _ = self.log.set_len(0);
            }
            watch.sleep(TICK.min(self.idle));
        }
    }

    /// Why this server should make way for another.
    fn change(&self) -> Option<&'static str> {
        // Its clients then look where their paths lead, and those that hold locks start another here.
        if self.folder.has_moved() {
            return Some("the folder was moved or removed");
        }
        if !fs::symlink_metadata(self.folder.entry(SOCKET)).is_ok_and(|now| now.ino() == self.socket) {
            return Some("its socket was removed");
        }
        // The next server writes them again. Without them, one of release 0.1 would start here.
        if STATE.iter().any(|name| self.folder.entry(name).try_exists().is_ok_and(|exists| !exists)) {
            return Some("its state was removed");
        }
        let rights = FolderRights::of(self.folder.file()).ok().filter(|now| *now != self.rights)?;
        share_files(&self.folder, &rights);
        Some("the folder's permissions have changed")
    }
}

/// Takes the folder's own lock, which no removal of a file can undo. False if another server listens.
fn take_turn(folder: &Folder) -> Result<bool> {
    let until = Time::now() + TURN_TIME;
    loop {
        match folder.file().try_lock() {
            Ok(()) => return Ok(true),
            Err(TryLockError::WouldBlock) => {}
            Err(TryLockError::Error(cause)) => return Err(failure(folder.path(), cause)),
        }
        let served = folder.is_served();
        if matches!(served, Ok(true)) {
            return Ok(false);
        }
        if Time::now() >= until {
            served.map_err(|cause| failure(folder.path(), cause))?;
            let cause = "another process holds a flock on the folder itself, and does not serve";
            return Err(refusal(ErrorKind::System, folder.path(), cause));
        }
        std::thread::sleep(TURN_POLL);
    }
}

/// `git clean` would remove our files from under their holders. The top of a work tree is left alone,
/// since a file that ignores itself would be in the way of the project's own.
fn hide_from_git(folder: &Folder) {
    if !folder.entry(".git").exists()
        && let Ok(mut file) = folder.open_file(GITIGNORE, OFlags::WRONLY | OFlags::CREATE)
        && file.metadata().is_ok_and(|facts| facts.len() == 0)
    {
        let _ = file.write_all(IGNORED.as_bytes());
    }
}

/// Only a file's owner can do this, and one that another user made has been shared already.
fn share_files(folder: &Folder, rights: &FolderRights) {
    let names = folder.names().unwrap_or_default();
    let is_our_gitignore = |name: &str| {
        let text = || io::read_to_string(folder.open_file(name, OFlags::RDONLY)?.take(1_024));
        name == GITIGNORE && text().is_ok_and(|text| text == IGNORED)
    };
    for name in names.iter().filter(|name| is_ours(name) || is_our_gitignore(name)) {
        if let Ok(file) = folder.open_file(name, OFlags::PATH)
            && file.metadata().is_ok_and(|facts| !facts.is_symlink() && !facts.is_dir() && facts.nlink() == 1)
        {
            let _ = rights.give_to(&file);
        }
    }
}

fn is_ours(name: &str) -> bool {
    OWN_FILES.iter().any(|own| name.starts_with(own))
}
