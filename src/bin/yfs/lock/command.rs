//! The process that becomes the command.
//!
//! It is started before the wait, so Ctrl-C and Ctrl-Z act on it as they will on the command.

use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::{CommandExt, parent_id};
use std::process::Command;

use nix::sys::prctl;
use nix::sys::signal::Signal;
use yfs::lock::Token;

use super::job::Job;
use super::signals;
use super::subprocess::Subprocess;
use crate::failure::{Failure, Status};
use crate::{nesting, text};

pub fn run(job: &Job, mut process: Subprocess) -> Result<u8, Failure> {
    // The last defence, for when the wrapper and the supervisor are killed together.
    let supervisor = parent_id();
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    signals::watched().thread_unblock()?;

    let mut token = [0; size_of::<Token>()];
    if process.parent.input.read_exact(&mut token).is_err() || parent_id() != supervisor {
        return Ok(Status::System as u8);
    }
    let cause = Command::new(&job.command[0])
        .args(&job.command[1..])
        .env("YFS_LOCK_TOKEN", Token::from_ne_bytes(token).to_string())
        .env(nesting::VARIABLE, nesting::variable_under(process.wrapper.as_raw().cast_unsigned()))
        .exec();
    let program = text::inert(job.command[0].as_bytes());
    Err(Status::CannotExecute.because(format!("cannot run {program}: {cause}; for a shell command, use -c")))
}
