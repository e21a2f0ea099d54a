//! The process that the shell started. It stands for the job, and has one thread.

use std::os::fd::BorrowedFd;

use nix::sys::signal::{SigSet, Signal, kill, raise};
use nix::sys::wait::waitpid;
use nix::unistd::Pid;
use rustix::event::{PollFd, PollFlags, poll};

use super::descendants::Descendants;
use super::job::Job;
use super::signals::Signals;
use super::subprocess::ProcessLink;
use super::terminal::SavedModes;
use crate::common::start_thread;
use crate::failure::{Failure, Status, say};

/// The second byte of a message from the supervisor. The first is the exit status.
const LEAVES: u8 = 0;
const STAYS: u8 = 1;
const LIFELINE: u8 = 2;

/// The supervisor's last word.
pub fn report(wrapper: &ProcessLink, status: u8, supervisor_stays: bool) {
    let _ = wrapper.send(&[status, if supervisor_stays { STAYS } else { LEAVES }], None);
}

/// So that the lock outlasts a supervisor that is killed, until the wrapper has stopped the command.
pub fn lend(wrapper: &ProcessLink, lifeline: BorrowedFd<'_>) -> std::io::Result<()> {
    wrapper.send(&[0, LIFELINE], Some(lifeline))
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
        job: &Job,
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
        job: &Job,
        signals: &Signals,
        supervisor: Pid,
        link: &ProcessLink,
    ) -> Result<u8, Failure> {
        let mut _lifeline = None;
        loop {
            let mut sources = [PollFd::new(signals, PollFlags::IN), PollFd::new(link, PollFlags::IN)];
            let _ = poll(&mut sources, None);
            let [has_signal, has_message] = sources.map(|source| !source.revents().is_empty());
            if has_signal {
                let received = signals.wait();
                if received.signal == Signal::SIGCHLD {
                    // A stopped supervisor would let the lease run out under a running command.
                    let _ = kill(supervisor, Signal::SIGCONT);
                } else {
                    self.received.add(received.signal);
                    let _ = link.send(&received.to_bytes(), None);
                }
            } else if has_message {
                let mut message = [0; 2];
                match (link.receive(&mut message), message) {
                    (Ok(lifeline), [_, LIFELINE]) => _lifeline = lifeline,
                    (Ok(_), [status, STAYS]) => return Ok(status),
                    (Ok(_), [status, _]) => {
                        let _ = waitpid(supervisor, None);
                        return Ok(status);
                    }
                    (Err(_), _) => return Err(self.stop_command(job, supervisor)),
                }
            }
        }
    }

    fn stop_command(&mut self, job: &Job, supervisor: Pid) -> Failure {
        // A message may block, and the killing must not. Without a thread it goes unsaid.
        self.descendants.kill_all(|warning| _ = start_thread("warning", move || say(warning)));
        let names = job.names_in_words();
        Status::Lost
            .because(format!("process {supervisor}, which kept {names}, has died; the command was stopped"))
    }
}
