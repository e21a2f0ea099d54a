//! Every process descended from this one, including those that fork twice or call `setsid`.
//!
//! Killing them needs no new descriptor. /proc is open already, `waitid` tells which of its
//! processes are our children, and the children of those that die become ours in turn.
//!
//! The server of a `local:` address is nobody's, whoever started it, so it does not count.

use std::collections::HashMap;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;
use std::time::{Duration, Instant};
use std::{fs, thread};

use nix::dir::Dir;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::prctl;
use nix::sys::signal::{Signal, kill};
use nix::sys::stat::Mode;
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::{Pid, getpid};
use rustix::process::{WaitOptions, wait};
use yfs::lock::local;

use crate::failure::{Failure, Status};

/// The pause between two scans, which grows while no process dies.
const MIN_PAUSE: Duration = Duration::from_micros(250);
const MAX_PAUSE: Duration = Duration::from_millis(100);
/// A process that outlives SIGKILL by this long is worth a message.
const SLOW_DEATH: Duration = Duration::from_secs(1);

pub struct Descendants {
    proc: Dir,
    /// Children that were here first, such as the `tee` of `yfs lock ... > >(tee log)`.
    spared: Vec<Pid>,
    /// The last scan found a `local:` server among our children.
    has_server: bool,
}

impl Descendants {
    /// From now on, orphans below this process become its children rather than init's.
    pub fn track() -> Result<Self, Failure> {
        // The /proc of another PID namespace would have us kill the wrong processes.
        if !fs::read_link("/proc/self").is_ok_and(|link| link == Path::new(&getpid().to_string())) {
            return Err(
                Status::System.because("yfs lock needs /proc, to find the command's processes; mount it")
            );
        }
        let mut descendants = Self::track_all()?;
        if has_children() {
            descendants.spared = all_processes(&mut descendants.proc).map_err(unreadable)?;
            descendants.spared.retain(|&pid| is_child(Id::Pid(pid)));
        }
        Ok(descendants)
    }

    /// For a fork of one that tracks its own. The children that it has already count too.
    pub fn track_all() -> Result<Self, Failure> {
        prctl::set_child_subreaper(true)?;
        let proc = Dir::open("/proc", OFlag::O_CLOEXEC, Mode::empty()).map_err(unreadable)?;
        Ok(Self { proc, spared: Vec::new(), has_server: false })
    }

    /// Parents come first, so that a shell is stopped before it can react to its child's end.
    /// A process whose parent cannot be read is left out until it becomes our child.
    fn scan(&mut self) -> nix::Result<Vec<Pid>> {
        let own_pid = getpid();
        let mut children = HashMap::<_, Vec<_>>::new();
        for pid in all_processes(&mut self.proc)? {
            let parent = if is_child(Id::Pid(pid)) { Some(own_pid) } else { read_parent(pid) };
            if let Some(parent) = parent {
                children.entry(parent).or_default().push(pid);
            }
        }
        let mut found = children.remove(&own_pid).unwrap_or_default();
        found.retain(|child| !self.spared.contains(child));
        let count = found.len();
        found.retain(|&child| !is_local_server(child));
        self.has_server = found.len() < count;
        let mut next = 0;
        while let Some(pid) = found.get(next) {
            let below = children.remove(pid).unwrap_or_default();
            found.extend(below.into_iter().filter(|&child| !is_local_server(child)));
            next += 1;
        }
        Ok(found)
    }

    /// Dead ones count until they are reaped.
    pub fn any_left(&mut self) -> bool {
        has_children() && !self.scan().is_ok_and(|found| found.is_empty() && self.spares_any())
    }

    fn spares_any(&self) -> bool {
        self.has_server || !self.spared.is_empty()
    }

    pub fn ask_to_stop(&mut self) {
        for pid in self.scan().unwrap_or_default() {
            let _ = kill(pid, Signal::SIGTERM);
        }
    }

    /// Returns only once they are known to be gone, however long that takes.
    pub fn kill_all(&mut self, warn: impl Fn(String)) {
        let mut warn_at = Some(Instant::now() + SLOW_DEATH);
        let mut pause = MIN_PAUSE;
        while has_children() {
            let obstacle = match self.scan() {
                // Spared children hide the kernel's answer. A scan can miss a process that forks
                // meanwhile, but not the child of ours above it, which stays until we reap it.
                Ok(found) if found.is_empty() && self.spares_any() => return,
                Ok(found) if found.is_empty() => Some("/proc does not show them".into()),
                Ok(found) => kill_each(&found).map(|pid| format!("process {pid} runs as another user")),
                Err(cause) => Some(format!("cannot read /proc: {cause}")),
            };
            if let Some(obstacle) = obstacle
                && warn_at.take_if(|at| *at <= Instant::now()).is_some()
            {
                warn(format!("waiting for processes that cannot be stopped: {obstacle}"));
            }
            thread::sleep(pause);
            pause = MAX_PAUSE.min(pause * 2);
            while let Some((pid, change)) = next_change() {
                if change.code().or(change.signal()).is_some() {
                    self.spared.retain(|&spared| spared != pid);
                    pause = MIN_PAUSE;
                }
            }
        }
    }
}

fn unreadable(cause: Errno) -> Failure {
    Status::System.because(format!("cannot read /proc: {cause}"))
}

/// Returns one of those that we may not signal.
fn kill_each(pids: &[Pid]) -> Option<Pid> {
    let mut forbidden = None;
    for &pid in pids {
        if kill(pid, Signal::SIGKILL) == Err(Errno::EPERM) {
            forbidden = Some(pid);
        }
    }
    forbidden
}

fn has_children() -> bool {
    is_child(Id::All)
}

/// Dead children count until they are reaped.
fn is_child(id: Id<'_>) -> bool {
    waitid(id, WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT) != Err(Errno::ECHILD)
}

/// The next child that has ended, stopped or resumed. It does not wait.
pub fn next_change() -> Option<(Pid, ExitStatus)> {
    // nix's loses the status of a child killed by a real-time signal.
    let (pid, status) = wait(WaitOptions::NOHANG | WaitOptions::UNTRACED | WaitOptions::CONTINUED).ok()??;
    Some((Pid::from_raw(pid.as_raw_pid()), ExitStatus::from_raw(status.as_raw())))
}

fn all_processes(proc: &mut Dir) -> nix::Result<Vec<Pid>> {
    let mut pids = Vec::new();
    for entry in proc.iter() {
        if let Ok(pid) = entry?.file_name().to_string_lossy().parse() {
            pids.push(Pid::from_raw(pid));
        }
    }
    Ok(pids)
}

/// With no descriptor to spare a server is stopped like the rest, and its clients start another.
fn is_local_server(pid: Pid) -> bool {
    let name = fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
    name.trim_ascii_end() == local::PROCESS_NAME.to_bytes()
}

fn read_parent(pid: Pid) -> Option<Pid> {
    parent_in(&fs::read(format!("/proc/{pid}/stat")).ok()?)
}

/// Reads `pid (name) state parent ...`, where the name may be any bytes.
fn parent_in(stat: &[u8]) -> Option<Pid> {
    let after_name = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
    after_name.split_whitespace().nth(1)?.parse().ok().map(Pid::from_raw)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_process_name_hides_its_parent() {
        assert_eq!(parent_in(b"7 (a) S 1 (\xff\n) R 42 7 7 0 -1\n"), Some(Pid::from_raw(42)));
    }
}
