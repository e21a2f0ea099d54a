//! The process that becomes the command.
//!
//! It is started before the wait, so Ctrl-C and Ctrl-Z act on it as they will on the command.

use std::ffi::OsStr;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{env, io};

use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::unistd::{Pid, getppid};
use rustix::io::FdFlags;
use yfs::lock::{Token, local};

use super::job::LockJob;
use super::signals;
use super::subprocess::ProcessLink;
use crate::failure::{Failure, Status};
use crate::{connection, nesting, text};

/// A shell's redirections name 0 to 9.
const FIRST_FREE_FD: i32 = 10;

/// What the supervisor does once it holds the lock. The command inherits `lifeline`.
pub fn go_ahead(
    command: &ProcessLink,
    token: Token,
    slots: &[u32],
    lifeline: Option<BorrowedFd<'_>>,
) -> io::Result<()> {
    command.send(&[&token.to_ne_bytes(), text::list(slots).as_bytes()].concat(), lifeline)
}

/// For a command whose process has ended. It says something only if the program could not be run.
pub fn has_run(command: &ProcessLink) -> bool {
    command.receive().0.is_empty()
}

/// # Safety
///
/// The process has one thread.
#[expect(unsafe_code, reason = "`Command::env` would copy the whole environment while the lock is held")]
pub unsafe fn run(job: &LockJob, wrapper: Pid, supervisor: Pid, link: &ProcessLink) -> Result<u8, Failure> {
    // SAFETY: no other thread can be reading the environment.
    let export = |name: &str, value: &dyn AsRef<OsStr>| unsafe { env::set_var(name, value) };

    // The last defence, for when the wrapper and the supervisor are killed together.
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    signals::watched().thread_unblock()?;

    let mut command = Command::new(&job.command[0]);
    command.args(&job.command[1..]);
    export(nesting::VARIABLE, &nesting::variable_under(wrapper.as_raw().cast_unsigned()));
    // After a `cd`, the same words would name another folder, where the lock is free.
    if let Some(address) = env::var(connection::VARIABLE).ok().and_then(|it| local::resolve(&it)) {
        export(connection::VARIABLE, &address);
    }

    let (go_ahead, lifeline) = link.receive();
    let Some((&token, slots)) = go_ahead.split_first_chunk().filter(|_| getppid() == supervisor) else {
        return Ok(Status::System as u8);
    };
    // Out of the way of a script's own numbers, if the limit on descriptors allows.
    let lifeline = lifeline.map(|low| rustix::io::fcntl_dupfd_cloexec(&low, FIRST_FREE_FD).unwrap_or(low));
    if let Some(lifeline) = &lifeline {
        rustix::io::fcntl_setfd(lifeline, FdFlags::empty()).map_err(io::Error::from)?;
    }
    // A plain lock inside another's command leaves that one's slots in view.
    if job.has_slots {
        if slots.is_empty() {
            return Ok(Status::Lost as u8);
        }
        export("YFS_LOCK_SLOT", &OsStr::from_bytes(slots));
    }
    export("YFS_LOCK_TOKEN", &Token::from_ne_bytes(token).to_string());
    let cause = command.exec();
    let _ = link.send(&[0], None);
    let program = text::inert(job.command[0].as_bytes());
    Err(Status::CannotExecute.because(format!("cannot run {program}: {cause}; for a shell command, use -c")))
}
