//! The process that the shell started. It stands for the job, and holds nothing.

use std::fs::File;
use std::io::{Read, Write};
use std::sync::{Arc, Mutex};
use std::thread;

use nix::sys::signal::{SigSet, Signal, kill, raise};
use nix::sys::wait::waitpid;
use nix::unistd::{Pid, getpid};

use super::Job;
use super::family::Family;
use super::link::{self, Role};
use super::signals::Signals;
use super::terminal::SavedModes;
use crate::failure::{Failure, Status};

pub fn run(job: &Job) -> Result<u8, Failure> {
    let terminal = SavedModes::save();
    let outcome = await_keeper(job);
    // A shell does this itself only for a job that died of a signal.
    let was_stopped = outcome.as_ref().ok().is_none_or(|&status| status == Status::Lost as u8);
    if let Some(terminal) = terminal.filter(|_| was_stopped) {
        terminal.restore();
    }
    outcome
}

fn await_keeper(job: &Job) -> Result<u8, Failure> {
    let family = Family::found()?;
    let signals = Signals::block()?;
    let (keeper, mut link) = link::spawn(Role::Keeper, getpid())?;
    let received = Arc::new(Mutex::new(SigSet::empty()));
    let record = received.clone();
    thread::Builder::new().spawn(move || pass_on(&signals, keeper, link.output, &record))?;

    let mut report = [0; 2];
    if link.input.read_exact(&mut report).is_err() {
        family.kill_all();
        let message = format!("process {keeper}, which kept {}, has died; the command was stopped", job.name);
        return Err(Status::Lost.because(message));
    }
    let [status, keeper_stays] = report;
    if keeper_stays == 0 {
        let _ = waitpid(keeper, None);
    }
    // A shell leaves a loop on Ctrl-C, and systemd counts a stop as clean, only if we die of it.
    for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP] {
        if status == 128 + signal as u8 && received.lock().is_ok_and(|received| received.contains(signal)) {
            SigSet::from(signal).thread_unblock()?;
            raise(signal)?;
        }
    }
    Ok(status)
}

fn pass_on(signals: &Signals, keeper: Pid, mut to_keeper: File, record: &Mutex<SigSet>) {
    loop {
        let received = signals.wait();
        if received.signal == Signal::SIGCHLD {
            // A stopped keeper would let the lease run out under a running command.
            let _ = kill(keeper, Signal::SIGCONT);
        } else {
            let _ = record.lock().map(|mut record| record.add(received.signal));
            let _ = to_keeper.write_all(&received.to_bytes());
        }
    }
}
