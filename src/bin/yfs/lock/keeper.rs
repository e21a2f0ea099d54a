//! The process that holds the lock, and lets it go only once the command's processes are gone.
//!
//! While any of them lives, its main thread never waits on the server or writes to the terminal:
//! either could block it past the end of the lease.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::{Builder, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, Sender, bounded, unbounded};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, dup2_stderr, dup2_stdin, dup2_stdout, getpgid, getpgrp, setsid};
use yfs::ErrorKind;
use yfs::lock::{Client, Token};

use super::Job;
use super::acquire::Request;
use super::family::{self, Family};
use super::link::{self, Helper, Link, Role};
use super::signals::{Received, Signals};
use crate::common;
use crate::failure::{Failure, Status, say};

/// From SIGTERM to SIGKILL for what an aborted command leaves behind, while the lock is safe.
const WIND_DOWN: Duration = Duration::from_secs(5);
/// When the lock is at stake they get a quarter of its margin; the rest is for a busy machine.
const MARGIN_SHARES: u32 = 4;

enum Event {
    Signal(Received),
    WrapperDied,
    Answer(Result<Option<Token>, Failure>),
    /// The library holds the lock back for as long as it can, until this is dropped.
    Lost(Sender<()>),
}

struct Keeper {
    request: Arc<Request>,
    family: Family,
    /// The job's process group, which this process has left.
    group: Pid,
    /// The starter and then the command, until it is reaped.
    command: Option<Pid>,
    to_starter: File,
    /// Until the wrapper has its answer.
    to_wrapper: Option<File>,
    /// The thread that answers the wrapper early, when this process stays behind.
    farewell: Option<JoinHandle<()>>,
    started: bool,
    /// The first outcome stands.
    outcome: Option<Result<u8, Failure>>,
    /// Whether the command was told to end, or was killed.
    aborted: bool,
    kill_at: Option<Instant>,
    losses: Vec<Sender<()>>,
}

pub fn run(mut job: Job, helper: Helper) -> Result<u8, Failure> {
    // Operators then see the pid that the shell knows. And since it is not ours, a server on a Unix
    // socket does not free the lock the moment we are killed, ahead of the wrapper's cleaning up.
    common::add_option(&mut job.address, "pid", helper.wrapper.to_string().as_bytes());
    let family = Family::found()?;
    let signals = Signals::block()?;
    let group = getpgrp();
    let (starter, Link { output: to_starter, .. }) = link::spawn(Role::Starter, helper.wrapper)?;
    setsid()?;

    let request = Request::new(job);
    let events = listen(signals, helper.parent.input, request.clone())?;
    let mut keeper = Keeper {
        request,
        family,
        group,
        command: Some(starter),
        to_starter,
        to_wrapper: Some(helper.parent.output),
        farewell: None,
        started: false,
        outcome: None,
        aborted: false,
        kill_at: None,
        losses: Vec::new(),
    };
    keeper.supervise(&events);
    drop(events);
    Ok(keeper.finish())
}

/// Starts a thread for each source of events.
fn listen(signals: Signals, mut from_wrapper: File, request: Arc<Request>) -> io::Result<Receiver<Event>> {
    let (sender, events) = unbounded();
    let [signalled, relayed, lost] = [(); 3].map(|()| sender.clone());
    Builder::new().spawn(move || while signalled.send(Event::Signal(signals.wait())).is_ok() {})?;
    Builder::new().spawn(move || {
        let mut bytes = [0; 2];
        while let Some(received) = from_wrapper.read_exact(&mut bytes).ok().and(Received::from_bytes(bytes)) {
            let _ = relayed.send(Event::Signal(received));
        }
        let _ = relayed.send(Event::WrapperDied);
    })?;
    let on_loss = move || {
        let (hold, let_go) = bounded(0);
        if lost.send(Event::Lost(hold)).is_ok() {
            let _ = let_go.recv();
        }
    };
    Builder::new().spawn(move || drop(sender.send(Event::Answer(request.obtain(on_loss)))))?;
    Ok(events)
}

impl Keeper {
    /// Returns when no process needs the lock any more.
    fn supervise(&mut self, events: &Receiver<Event>) {
        while family::has_children() {
            if self.command.is_none() && self.kill_at.is_none() {
                if self.aborted {
                    self.stop_within(WIND_DOWN);
                } else if self.request.job.lets_leftovers_go {
                    return;
                } else {
                    self.stay_behind();
                }
            }
            let event = match self.kill_at {
                Some(deadline) if deadline <= Instant::now() => None,
                Some(deadline) => events.recv_deadline(deadline).ok(),
                None => events.recv().ok(),
            };
            match event {
                Some(event) => self.handle(event),
                None => return self.family.kill_all(),
            }
        }
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Signal(Received { signal: Signal::SIGCHLD, .. }) => self.reap(),
            Event::Signal(received) => self.pass_on(received),
            Event::WrapperDied if self.to_wrapper.is_none() => {}
            Event::WrapperDied => self.stop_now(Ok(Status::System as u8)),
            Event::Answer(Ok(Some(token))) => self.start(token),
            Event::Answer(Ok(None)) => self.stop_now(Ok(self.request.job.conflict_status)),
            Event::Answer(Err(failure)) => self.stop_now(Err(failure)),
            // Either a turn that was given up, or a grant that `start` will find to be void.
            Event::Lost(_) if !self.started => {}
            Event::Lost(hold) => {
                self.losses.push(hold);
                if !self.holds_lock() {
                    self.stop_now(Err(self.loss()));
                }
            }
        }
    }

    fn start(&mut self, token: Token) {
        if !self.holds_lock() {
            self.stop_now(Err(self.loss()));
        } else if self.outcome.is_none() {
            self.started = true;
            let _ = self.to_starter.write_all(&token.to_ne_bytes());
        }
    }

    fn reap(&mut self) {
        while let Some((pid, change)) = family::next_change() {
            if Some(pid) != self.command {
                continue;
            }
            self.request.suspended.store(change.stopped_signal().is_some(), Ordering::Relaxed);
            let Some(status) = change.code().or(change.signal().map(|signal| 128 + signal)) else { continue };
            self.aborted |= change.signal().is_some();
            self.command = None;
            if self.started && !self.holds_lock() {
                self.stop_now(Err(self.loss()));
            }
            self.outcome.get_or_insert(Ok(status as u8));
        }
    }

    fn pass_on(&mut self, Received { signal, typed }: Received) {
        self.aborted |= signal == Signal::SIGTERM;
        let Some(command) = self.command else { return };
        // The terminal has sent it already, unless the command left the group or is too young.
        if !(typed && self.started && getpgid(Some(command)) == Ok(self.group)) {
            let _ = kill(command, signal);
        }
    }

    fn stop_now(&mut self, outcome: Result<u8, Failure>) {
        self.outcome.get_or_insert(outcome);
        match self.client().filter(|_| self.started) {
            Some(client) => self.stop_within(client.loss_margin() / MARGIN_SHARES),
            None => self.kill_at = Some(Instant::now()),
        }
    }

    fn stop_within(&mut self, grace: Duration) {
        let deadline = Instant::now() + grace;
        if self.kill_at.is_none() {
            self.family.ask_to_stop();
        }
        self.kill_at = Some(self.kill_at.map_or(deadline, |earlier| earlier.min(deadline)));
    }

    /// As with flock(1), the wrapper returns now and the command's leftovers keep the lock.
    fn stay_behind(&mut self) {
        let Some(to_wrapper) = self.to_wrapper.take() else { return };
        let status = self.outcome.take().and_then(Result::ok).unwrap_or(Status::System as u8);
        let request = self.request.clone();
        let farewell = Builder::new().spawn(move || {
            if request.job.verbose || io::stderr().is_terminal() {
                let name = &request.job.name;
                say(format!(
                    "the command's background processes keep {name} until they end; -o would free it"
                ));
            }
            // Whoever reads the job's output must not wait for us.
            if let Ok(null) = File::options().read(true).write(true).open("/dev/null") {
                let _ = (dup2_stdin(&null), dup2_stdout(&null), dup2_stderr(&null));
            }
            report(to_wrapper, status, true);
        });
        self.farewell = farewell.ok();
    }

    fn finish(mut self) -> u8 {
        self.losses.clear();
        let mut outcome = self.outcome.take().unwrap_or(Ok(Status::System as u8));
        if let Some(client) = self.client() {
            let name = &self.request.job.name;
            if self.started && outcome.is_ok() {
                match client.release(std::slice::from_ref(name), None) {
                    Ok(()) => {}
                    Err(error) if error.kind() == ErrorKind::Lost => outcome = Err(self.loss()),
                    Err(error) => {
                        say(format!("{name} stays held until its lease ends: {}", Failure::from(error)))
                    }
                }
            }
            client.close();
        }
        let status = outcome.unwrap_or_else(Failure::report);
        if let Some(to_wrapper) = self.to_wrapper {
            report(to_wrapper, status, false);
        }
        let _ = self.farewell.map(JoinHandle::join);
        status
    }

    fn client(&self) -> Option<&Client> {
        self.request.client.get()
    }

    fn holds_lock(&self) -> bool {
        // A classic server gives no token, and never takes a lock back.
        let token =
            self.client().map(|client| client.token(&self.request.job.name).map_err(|error| error.kind()));
        matches!(token, Some(Ok(_) | Err(ErrorKind::Unsupported)))
    }

    fn loss(&self) -> Failure {
        Status::Lost.because(format!(
            "lost {}: it was broken, or its lease could not be renewed. The command may not have finished",
            self.request.job.name
        ))
    }
}

fn report(mut to_wrapper: File, status: u8, keeper_stays: bool) {
    let _ = to_wrapper.write_all(&[status, keeper_stays.into()]);
}
