//! The process that the shell started. It stands for the job, and has one thread.

use std::os::fd::BorrowedFd;

use nix::sys::signal::{SigSet, Signal, kill, raise};
use nix::sys::wait::waitpid;
use nix::unistd::Pid;

use super::descendants::Descendants;
use super::job::LockJob;
use super::signals::{Signals, WaitEnd};
use super::subprocess::ProcessLink;
use super::terminal::SavedModes;
use crate::common::start_thread;
use crate::failure::{Failure, Status, say};

/// The first byte of a message from the supervisor. Its last word also has the exit status.
const LEAVES: u8 = 0;
const STAYS: u8 = 1;
const LIFELINE: u8 = 2;

/// The supervisor's last word.
pub fn report(wrapper: &ProcessLink, status: u8, supervisor_stays: bool) {
    let _ = wrapper.send(&[if supervisor_stays { STAYS } else { LEAVES }, status], None);
}

/// So that the lock outlasts a supervisor that is killed, until the wrapper has stopped the command.
pub fn lend(wrapper: &ProcessLink, lifeline: BorrowedFd<'_>) -> std::io::Result<()> {
    wrapper.send(&[LIFELINE], Some(lifeline))
}

/// All that it needs, which it gets before the supervisor starts.
pub struct Wrapper {
    terminal: Option<SavedModes>,
    descendants: Descendants,
    received: SigSet,
}

impl Wrapper {
    pub fn new() -> Result<Self, Failure> {
        Ok(Self {
            terminal: SavedModes::save(),
            descendants: Descendants::track()?,
            received: SigSet::empty(),
        })
    }

    pub fn run(
        mut self,
        job: &LockJob,
        signals: &Signals,
        supervisor: Pid,
        link: &ProcessLink,
    ) -> Result<u8, Failure> {
        let outcome = self.await_supervisor(job, signals, supervisor, link);
        // A shell does this itself only for a job that died of a signal.
        let was_stopped = outcome.as_ref().ok().is_none_or(|&status| status == Status::Lost as u8);
        if was_stopped && let Some(terminal) = self.terminal {
            terminal.restore();
        }
        let status = outcome?;
        // A shell leaves a loop on Ctrl-C, and systemd counts a stop as clean, only if we die of it.
        for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP] {
            if status == 128 + signal as u8 && self.received.contains(signal) {
                SigSet::from(signal).thread_unblock()?;
                raise(signal)?;
            }
        }
        Ok(status)
    }

    fn await_supervisor(
        &mut self,
        job: &LockJob,
        signals: &Signals,
        supervisor: Pid,
        link: &ProcessLink,
    ) -> Result<u8, Failure> {
        let mut _lifeline = None;
        loop {
            match signals.wait(Some(link), None) {
                // A stopped supervisor would let the lease run out under a running command.
                Some(WaitEnd::Signal(received)) if received.signal == Signal::SIGCHLD => {
                    let _ = kill(supervisor, Signal::SIGCONT);
                }
                Some(WaitEnd::Signal(received)) => {
                    self.received.add(received.signal);
                    let _ = link.send(&received.to_bytes(), None);
                }
                Some(WaitEnd::Message) => {
                    let (message, descriptor) = link.receive();
                    match message[..] {
                        [LIFELINE] => _lifeline = descriptor,
                        [STAYS, status] => return Ok(status),
                        [LEAVES, status] => {
                            let _ = waitpid(supervisor, None);
                            return Ok(status);
                        }
                        _ => return Err(self.stop_command(job, supervisor)),
                    }
                }
                None => {}
            }
        }
    }

    fn stop_command(&mut self, job: &LockJob, supervisor: Pid) -> Failure {
        // A message may block, and the killing must not. Without a thread it goes unsaid.
        self.descendants.kill_all(|warning| _ = start_thread("warning", move || say(warning)));
        let names = job.names_in_words();
        Status::Lost
            .because(format!("process {supervisor}, which kept {names}, has died; the command was stopped"))
    }
}
