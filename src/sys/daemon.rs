//! A background process that keeps nothing of its starter's.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit, setsid};

use super::thread::unblock_signals;

/// The command gets a session of its own, only the standard streams, the usual signal settings, and
/// its hard limits. It must not be made the leader of a process group.
pub fn detach(command: &mut Command) -> io::Result<&mut Command> {
    let open: Vec<i32> = fs::read_dir("/proc/self/fd")?
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .filter(|&fd| fd > 2)
        .collect();
    let last_signal = libc::SIGRTMAX();
    // SAFETY: the closure makes only system calls, and allocates nothing. It closes no descriptor: the
    // exec does, when nothing is left to own them.
    unsafe {
        command.pre_exec(move || {
            for &fd in &open {
                libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC);
            }
            setsid()?;
            for signal in 1..=last_signal {
                let fails_a_write = signal == libc::SIGPIPE || signal == libc::SIGXFSZ;
                libc::signal(signal, if fails_a_write { libc::SIG_IGN } else { libc::SIG_DFL });
            }
            unblock_signals();
            for resource in [Resource::Nofile, Resource::Fsize, Resource::Cpu, Resource::As] {
                let maximum = getrlimit(resource).maximum;
                let _ = setrlimit(resource, Rlimit { current: maximum, maximum });
            }
            Ok(())
        });
    }
    Ok(command.current_dir("/"))
}

/// Whether the orphans below this process become its own children, as those of pid 1 do.
pub fn adopts_orphans() -> bool {
    std::process::id() == 1 || rustix::process::child_subreaper().is_ok_and(|flag| flag.is_some())
}

/// A sleep that ends early when a folder, or one above it, is moved, or when it loses a file.
pub struct FolderWatch(Option<File>);

impl FolderWatch {
    /// A user may have only so many watches. Without one, each sleep runs its full time.
    ///
    /// `file` must be in the folder. Sessions' files come and go, so only the loss of that one counts.
    pub fn new(folder: &Path, file: &Path) -> Self {
        let Ok(events) = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK) else {
            return Self(None);
        };
        for path in folder.ancestors().skip(1) {
            let _ = inotify::add_watch(&events, path, WatchFlags::MOVE_SELF);
        }
        for path in [folder, file] {
            let _ = inotify::add_watch(&events, path, WatchFlags::MOVE_SELF | WatchFlags::ATTRIB);
        }
        Self(Some(events.into()))
    }

    pub fn sleep(&self, time: Duration) {
        let Some(mut events) = self.0.as_ref() else { return std::thread::sleep(time) };
        let _ = poll(&mut [PollFd::new(events, PollFlags::IN)], time.try_into().ok().as_ref());
        let _ = events.read(&mut [0; 4096]);
    }
}
