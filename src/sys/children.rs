//! Child processes that never outlive their parent.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::io::Errno;
use rustix::process::{Pid, Signal, getpid, getppid, kill_process_group, set_parent_process_death_signal};

use super::thread::unblock_signals;

/// A child would inherit a library thread's blocked signals, and a host's ignored SIGCHLD, with
/// which it could not learn how its own children end.
fn reset_signals(command: &mut Command) -> &mut Command {
    // SAFETY: the calls are async-signal-safe.
    unsafe {
        command.pre_exec(|| {
            unblock_signals();
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            Ok(())
        })
    }
}

/// Has the kernel kill this process when the thread that started it ends.
pub(crate) fn die_with_parent() {
    let _ = set_parent_process_death_signal(Some(Signal::KILL));
}

/// Has the kernel kill each child of `command` when the thread that started it ends.
pub(crate) fn make_dependent(command: &mut Command) {
    let parent = getpid();
    // SAFETY: both calls are async-signal-safe and take no pointers.
    unsafe {
        command.pre_exec(move || {
            die_with_parent();
            // The parent may have died before the request took hold.
            if getppid() != Some(parent) {
                return Err(Errno::SRCH.into());
            }
            Ok(())
        });
    }
    reset_signals(command);
}

/// A process group that is killed, grandchildren and all, when this is dropped or this process
/// dies. Its leader is a shell that waits for the end of a pipe which only we hold.
pub(crate) struct ProcessGroup {
    leader: Child,
}

impl ProcessGroup {
    pub fn new() -> io::Result<Self> {
        let leader = Command::new("/bin/sh")
            .args(["-c", "trap '' HUP INT TERM; read _; kill -s KILL 0"])
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        Ok(Self { leader })
    }

    pub fn spawn(&self, command: &mut Command) -> io::Result<Child> {
        reset_signals(command).process_group(self.leader.id() as i32).spawn()
    }

    /// Asks all but the leader to end.
    pub fn terminate(&self) {
        self.signal(Signal::TERM);
    }

    pub fn kill(&self) {
        self.signal(Signal::KILL);
    }

    fn signal(&self, signal: Signal) {
        // The leader is not reaped yet, so the id still names our group.
        let _ = kill_process_group(Pid::from_child(&self.leader), signal);
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        self.kill();
        let _ = self.leader.wait();
    }
}

/// Whether a child can use the locale `name`.
pub(crate) fn has_locale(name: &str) -> bool {
    let Ok(name) = std::ffi::CString::new(name) else { return false };
    // SAFETY: the name outlives the call. The locale is a new one, which no thread uses, and is freed once.
    unsafe {
        let locale = libc::newlocale(libc::LC_CTYPE_MASK, name.as_ptr(), std::ptr::null_mut());
        if !locale.is_null() {
            libc::freelocale(locale);
        }
        !locale.is_null()
    }
}
