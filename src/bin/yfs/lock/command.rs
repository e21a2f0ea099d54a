//! The process that becomes the command.
//!
//! It is started before the wait, so Ctrl-C and Ctrl-Z act on it as they will on the command.

use std::io::{self, Read};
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

/// What the supervisor sends once it holds the lock. It fits the smallest pipe, so the write cannot block.
pub fn go_ahead(token: Token, slots: &[u32]) -> Vec<u8> {
    let numbers = [slots.len() as u32].into_iter().chain(slots.iter().copied());
    token.to_ne_bytes().into_iter().chain(numbers.flat_map(|number| (number as u16).to_ne_bytes())).collect()
}

fn await_go_ahead(input: &mut impl Read) -> io::Result<(Token, Vec<u32>)> {
    let (mut token, mut number) = ([0; size_of::<Token>()], [0; size_of::<u16>()]);
    input.read_exact(&mut token)?;
    let mut read = || input.read_exact(&mut number).map(|()| u32::from(u16::from_ne_bytes(number)));
    let slots = (0..read()?).map(|_| read()).collect::<io::Result<_>>()?;
    Ok((Token::from_ne_bytes(token), slots))
}

pub fn run(job: &Job, mut process: Subprocess) -> Result<u8, Failure> {
    // The last defence, for when the wrapper and the supervisor are killed together.
    let supervisor = parent_id();
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    signals::watched().thread_unblock()?;

    let grant = await_go_ahead(&mut process.parent.input).ok().filter(|_| parent_id() == supervisor);
    let Some((token, slots)) = grant else { return Ok(Status::System as u8) };
    if job.has_slots && slots.is_empty() {
        return Ok(Status::Lost as u8);
    }
    // A plain lock inside another's command leaves that one's slots in view.
    let cause = Command::new(&job.command[0])
        .envs(job.has_slots.then(|| ("YFS_LOCK_SLOT", text::slots(&slots))))
        .args(&job.command[1..])
        .env("YFS_LOCK_TOKEN", token.to_string())
        .env(nesting::VARIABLE, nesting::variable_under(process.wrapper.as_raw().cast_unsigned()))
        .exec();
    let program = text::inert(job.command[0].as_bytes());
    Err(Status::CannotExecute.because(format!("cannot run {program}: {cause}; for a shell command, use -c")))
}
