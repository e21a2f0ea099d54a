//! The server's process, from its fork until it leaves.

use std::ffi::{CStr, OsString};
use std::fs::{self, File, Metadata, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown, lchown};
use std::path::Path;
use std::time::{Duration, SystemTime};

use log::{LevelFilter, Log, Record};

use super::folder::{Folder, SOCKET, failure, is_same_file, refusal};
use super::program;
use crate::lock::server::Server;
use crate::lock::server::store::local::FILES;
use crate::sys::Time;
use crate::sys::daemon::{self, FolderWatch};
use crate::{Error, ErrorKind, Result};

/// What `ps` shows, and how `yfs lock` tells a server from the processes of its command.
pub const PROCESS_NAME: &CStr = c"lock_server-dir";

const LOG: &str = "yfs.log";
const MAX_LOG_BYTES: u64 = 1 << 20;
/// How often it looks at its sessions, and at a folder that the kernel has not reported on.
const TICK: Duration = Duration::from_millis(250);
/// How long another server may hold the folder's lock without listening, as it starts or leaves.
const TURN_TIME: Duration = Duration::from_secs(8);
const TURN_POLL: Duration = Duration::from_millis(2);

/// The whole of the server's program, given the arguments after [`FLAG`](super::FLAG). It forks, so
/// the process must have one thread, and must exit with the result.
pub fn serve(arguments: &[OsString]) -> u8 {
    let started = match daemon::detach(PROCESS_NAME) {
        Ok(false) => return 0,
        Ok(true) => Daemon::start(arguments),
        Err(cause) => Err(Error::system("start a local server, which needs /proc and a new process", cause)),
    };
    let outcome = started.as_ref().map(drop).map_err(Error::clone);
    let _ = io::stdout().write_all(program::report(&outcome).as_bytes());
    if let Ok(Some(daemon)) = started {
        daemon.run();
    }
    outcome.is_err().into()
}

struct Daemon {
    /// First, so that it has stopped by the time the folder's lock is free.
    server: Server,
    folder: Folder,
    /// The folder and the socket, as they were at the start.
    facts: Metadata,
    socket: Metadata,
    log: File,
    idle: Duration,
}

impl Daemon {
    /// `None` if another server has the folder.
    fn start(arguments: &[OsString]) -> Result<Option<Self>> {
        let usage =
            || ErrorKind::Invalid.because(format!("{} is only for yfs clients to use", program::FLAG));
        let [path, idle] = arguments else { return Err(usage()) };
        let idle = Duration::from_millis(idle.to_str().and_then(|idle| idle.parse().ok()).ok_or_else(usage)?);
        let folder = Folder::open(Path::new(path))?;
        if !take_turn(&folder)? {
            return Ok(None);
        }
        let fail = |cause| failure(folder.path(), cause);
        let facts = folder.file().metadata().map_err(fail)?;
        daemon::limit_new_files_to(mode_of_files(&facts));
        let _ = fs::remove_file(folder.entry(SOCKET));
        let log = open(&folder, LOG, true)
            .map_err(|cause| fail(io::Error::new(cause.kind(), format!("cannot open {LOG}: {cause}"))))?;
        if log::set_logger(Box::leak(Box::new(Logger(log.try_clone().map_err(fail)?)))).is_ok() {
            let level = std::env::var("YFS_LOG").ok().and_then(|level| level.parse().ok());
            log::set_max_level(level.unwrap_or(LevelFilter::Info));
        }
        log::info!("process {} serves {:?}", std::process::id(), folder.path());
        let server = Server::listen_local(&folder.entry(""), SOCKET).map_err(|error| {
            let cause = error.to_string().replace(&*folder.entry("").to_string_lossy(), "");
            refusal(error.kind(), folder.path(), cause)
        })?;
        let _ = lchown(folder.entry(SOCKET), None, Some(facts.gid()));
        share_files(&folder, &facts);
        let socket = fs::symlink_metadata(folder.entry(SOCKET)).map_err(fail)?;
        Ok(Some(Self { server, folder, facts, socket, log, idle }))
    }

    fn run(self) {
        if daemon::redirect_output(&self.log).is_err() {
            return;
        }
        let watch = FolderWatch::new(self.folder.path());
        let (mut used_at, mut grants) = (Time::now(), 0);
        loop {
            if let Some(change) = self.change() {
                log::warn!("leaving, since {change}");
                // Told of a stop, clients would start a server at once, under the feet of an `rm -r`.
                return std::mem::forget(self);
            }
            // A session that opens from here on is stored, and carries on with the next server.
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
        if self.folder.is_gone() {
            return Some("the folder was removed or replaced");
        }
        if !fs::symlink_metadata(self.folder.entry(SOCKET)).is_ok_and(|now| is_same_file(&now, &self.socket))
        {
            return Some("its socket was removed");
        }
        let now = self.folder.file().metadata().ok()?;
        if (now.mode(), now.uid(), now.gid()) == (self.facts.mode(), self.facts.uid(), self.facts.gid()) {
            return None;
        }
        share_files(&self.folder, &now);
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

/// Those who may write the folder may use what is in it.
fn mode_of_files(folder: &Metadata) -> u32 {
    let writers = folder.mode() & 0o022;
    0o600 | writers | writers << 1
}

/// Only a file's owner can do this, and one that another user made has been shared already.
fn share_files(folder: &Folder, facts: &Metadata) {
    for name in FILES.into_iter().flatten().chain([LOG]) {
        if let Ok(file) = open(folder, name, false) {
            let _ = fchown(&file, None, Some(facts.gid()));
            let _ = file.set_permissions(Permissions::from_mode(mode_of_files(facts)));
        }
    }
}

/// Follows no link, which another user of the folder could have made.
fn open(folder: &Folder, name: &str, create: bool) -> io::Result<File> {
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    File::options().append(true).create(create).custom_flags(flags).open(folder.entry(name))
}

struct Logger(File);

impl Log for Logger {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        let message = record.args().to_string().replace(char::is_control, "\u{fffd}");
        let time = humantime::format_rfc3339_millis(SystemTime::now());
        let _ = (&self.0).write_all(format!("{time} {:5} {message}\n", record.level()).as_bytes());
    }

    fn flush(&self) {}
}
