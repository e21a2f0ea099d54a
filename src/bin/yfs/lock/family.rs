//! Every process descended from this one, including those that fork twice or call `setsid`.

use std::collections::HashMap;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;
use std::time::Duration;
use std::{fs, thread};

use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::{Pid, getpid};
use rustix::process::{WaitOptions, wait};

use crate::failure::{Failure, Status, say};

/// The longest pause between two looks at processes that are slow to die.
const MAX_PAUSE: Duration = Duration::from_millis(100);

pub struct Family {
    /// Children that were here first, such as the `tee` of `yfs lock ... > >(tee log)`.
    strangers: Vec<Pid>,
}

impl Family {
    /// From now on, orphans below this process become its children rather than init's.
    pub fn found() -> Result<Self, Failure> {
        // The /proc of another PID namespace would have us kill the wrong processes.
        if !fs::read_link("/proc/self").is_ok_and(|link| link == Path::new(&getpid().to_string())) {
            return Err(
                Status::System.because("yfs lock needs /proc, to find the command's processes; mount it")
            );
        }
        prctl::set_child_subreaper(true)?;
        let strangers = if has_children() { children_by_parent().remove(&getpid()) } else { None };
        Ok(Self { strangers: strangers.unwrap_or_default() })
    }

    /// Parents come first, so that a shell is stopped before it can react to its child's end.
    fn members(&self) -> Vec<Pid> {
        let mut children = children_by_parent();
        let mut members = children.remove(&getpid()).unwrap_or_default();
        members.retain(|child| !self.strangers.contains(child));
        let mut next = 0;
        while let Some(member) = members.get(next) {
            members.extend(children.remove(member).unwrap_or_default());
            next += 1;
        }
        members
    }

    pub fn ask_to_stop(&self) {
        for member in self.members() {
            let _ = kill(member, Signal::SIGTERM);
        }
    }

    /// Returns only once they are all gone, however long that takes.
    ///
    /// A scan can miss a process that forks meanwhile, but never all of them: each descends
    /// from a child of ours, which stays in /proc until we reap it.
    pub fn kill_all(&self) {
        let mut pause = Duration::from_micros(250);
        let mut warned = false;
        loop {
            let members = self.members();
            if members.is_empty() {
                return;
            }
            let immune: Vec<_> = members
                .iter()
                .filter(|&&member| kill(member, Signal::SIGKILL) == Err(Errno::EPERM))
                .collect();
            if let (Some(pid), MAX_PAUSE, false) = (immune.first(), pause, warned) {
                say(format!("process {pid} runs as another user and cannot be stopped; waiting for it"));
                warned = true;
            }
            thread::sleep(pause);
            pause = MAX_PAUSE.min(pause * 2);
            while next_change().is_some() {}
        }
    }
}

/// Dead children count until they are reaped.
pub fn has_children() -> bool {
    waitid(Id::All, WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT) != Err(Errno::ECHILD)
}

/// The next child that has ended, stopped or resumed. It does not wait.
pub fn next_change() -> Option<(Pid, ExitStatus)> {
    // Not nix's `waitpid`, which loses the status of a child killed by a real-time signal.
    let (pid, status) = wait(WaitOptions::NOHANG | WaitOptions::UNTRACED | WaitOptions::CONTINUED).ok()??;
    Some((Pid::from_raw(pid.as_raw_pid()), ExitStatus::from_raw(status.as_raw())))
}

fn children_by_parent() -> HashMap<Pid, Vec<Pid>> {
    let mut children = HashMap::<_, Vec<_>>::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        // A process that ends during the scan is simply left out.
        if let Some(pid) = entry.file_name().to_str().and_then(|name| name.parse().ok())
            && let Some(parent) = fs::read(entry.path().join("stat")).ok().and_then(|stat| parent_in(&stat))
        {
            children.entry(parent).or_default().push(Pid::from_raw(pid));
        }
    }
    children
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
