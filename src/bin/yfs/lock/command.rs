//! The process that becomes the command.
//!
//! It is started before the wait, so Ctrl-C and Ctrl-Z act on it as they will on the command.

use std::ffi::OsStr;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{env, io};

use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::unistd::{Pid, getppid};
use rustix::io::FdFlags;
use yfs::lock::{Token, local};

use super::job::Job;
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
    let slots = text::slots(slots);
    command.send(
        &[&token.to_ne_bytes(), &(slots.len() as u64).to_ne_bytes(), slots.as_bytes()].concat(),
        lifeline,
    )
}

/// For a command whose process has ended. It says something only if the program could not be run.
pub fn has_run(command: &ProcessLink) -> bool {
    command.receive(&mut [0]).is_err()
}

fn await_go_ahead(supervisor: &ProcessLink) -> io::Result<(Token, String, Option<OwnedFd>)> {
    let mut numbers = [[0; 8]; 2];
    let lifeline = supervisor.receive(numbers.as_flattened_mut())?;
    let [token, length] = numbers.map(u64::from_ne_bytes);
    let mut slots = vec![0; length as usize];
    if length > 0 {
        supervisor.receive(&mut slots)?;
    }
    Ok((token, String::from_utf8_lossy(&slots).into(), lifeline))
}

/// # Safety
///
/// The process has one thread.
#[expect(unsafe_code, reason = "`Command::env` would copy the whole environment while the lock is held")]
pub unsafe fn run(job: &Job, wrapper: Pid, supervisor: Pid, link: &ProcessLink) -> Result<u8, Failure> {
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

    let grant = await_go_ahead(link).ok().filter(|_| getppid() == supervisor);
    let Some((token, slots, lifeline)) = grant else { return Ok(Status::System as u8) };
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
        export("YFS_LOCK_SLOT", &slots);
    }
    export("YFS_LOCK_TOKEN", &token.to_string());
    let cause = command.exec();
    let _ = link.send(&[0], None);
    let program = text::inert(job.command[0].as_bytes());
    Err(Status::CannotExecute.because(format!("cannot run {program}: {cause}; for a shell command, use -c")))
}
