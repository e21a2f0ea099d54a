//! The process that the shell started. It stands for the job, and holds nothing.

use std::fs::File;
use std::io::{Read, Write};
use std::sync::{Arc, Mutex, PoisonError};

use crossbeam::channel::bounded;
use nix::sys::signal::{SigSet, Signal, kill, raise};
use nix::sys::wait::waitpid;
use nix::unistd::{Pid, getpid};

use super::background::Background;
use super::descendants::Descendants;
use super::job::Job;
use super::signals::Signals;
use super::subprocess::{self, Role};
use super::terminal::SavedModes;
use crate::common::start_thread;
use crate::failure::{Failure, Status};

pub fn run(job: &Job) -> Result<u8, Failure> {
    let terminal = SavedModes::save();
    let outcome = await_supervisor(job);
    // A shell does this itself only for a job that died of a signal.
    let was_stopped = outcome.as_ref().ok().is_none_or(|&status| status == Status::Lost as u8);
    if was_stopped && let Some(terminal) = terminal {
        terminal.restore();
    }
    outcome
}

fn await_supervisor(job: &Job) -> Result<u8, Failure> {
    let mut descendants = Descendants::track()?;
    let signals = Signals::block()?;
    // Nothing may fail once the supervisor runs, so the threads come first.
    let background = Background::start()?;
    let received = Arc::new(Mutex::new(SigSet::empty()));
    let record = received.clone();
    let (announce, announced) = bounded(1);
    start_thread("signals", move || {
        if let Ok((supervisor, to_supervisor)) = announced.recv() {
            pass_on(&signals, supervisor, to_supervisor, &record);
        }
    })?;
    let (supervisor, mut pipes) = subprocess::spawn(Role::Supervisor, getpid())?;
    let _ = announce.send((supervisor, pipes.output));

    let mut report = [0; 2];
    if pipes.input.read_exact(&mut report).is_err() {
        descendants.kill_all(&background);
        let name = &job.name;
        return Err(Status::Lost
            .because(format!("process {supervisor}, which kept {name}, has died; the command was stopped")));
    }
    let [status, supervisor_stays] = report;
    if supervisor_stays == 0 {
        let _ = waitpid(supervisor, None);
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

fn pass_on(signals: &Signals, supervisor: Pid, mut to_supervisor: File, record: &Mutex<SigSet>) {
    loop {
        let received = signals.wait();
        if received.signal == Signal::SIGCHLD {
            // A stopped supervisor would let the lease run out under a running command.
            let _ = kill(supervisor, Signal::SIGCONT);
        } else {
            record.lock().unwrap_or_else(PoisonError::into_inner).add(received.signal);
            let _ = to_supervisor.write_all(&received.to_bytes());
        }
    }
}
