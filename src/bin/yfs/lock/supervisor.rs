//! The process that holds the lock, and lets it go only once the command's processes are gone.
//!
//! While any of them lives, its main thread starts no thread, and never waits on the server or
//! writes a message: those could fail, or block it past the end of the lease.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::panic;
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, Sender, bounded, unbounded};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, dup2_stderr, dup2_stdin, dup2_stdout, getpgid, getpgrp, setsid};
use yfs::ErrorKind;
use yfs::lock::{Loss, LossCause, Token};
use yfs::rpc::Options;

use super::acquire::Request;
use super::background::Background;
use super::descendants::{self, Descendants};
use super::job::Job;
use super::signals::{Received, Signals};
use super::subprocess::{self, Pipes, Role, Subprocess};
use crate::common::start_thread;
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
    Lost(Token, Sender<()>),
}

struct Supervisor {
    request: &'static Request,
    descendants: Descendants,
    background: Background,
    /// The job's process group, which this process has left.
    group: Pid,
    /// The command's process, until it is reaped.
    command: Option<Pid>,
    to_command: File,
    /// Until the wrapper has its answer.
    wrapper: Option<Wrapper>,
    /// The grant under which the command was started.
    token: Option<Token>,
    /// The first outcome stands.
    outcome: Option<Result<u8, Failure>>,
    /// Whether the command was told to end, or was killed.
    aborted: bool,
    kill_at: Option<Instant>,
    losses: Vec<Sender<()>>,
}

/// What it takes to answer the wrapper.
struct Wrapper {
    pipe: File,
    /// Replaces our standard streams if we outlive it.
    null: File,
}

pub fn run(mut job: Job, process: Subprocess) -> Result<u8, Failure> {
    // Operators then see the pid that the shell knows. And since it is not ours, a server on a Unix
    // socket does not free the lock the moment we are killed, ahead of the wrapper's cleaning up.
    Options::append(&mut job.address, "pid", process.wrapper.to_string().as_bytes());
    let Pipes { input: from_wrapper, output: to_wrapper } = process.parent;
    // Never dropped, not even by a panic, since dropping the client would free the lock.
    let request = Box::leak(Box::new(Request::new(job)));
    match Supervisor::new(request, process.wrapper, &to_wrapper, from_wrapper) {
        Ok((mut supervisor, events)) => {
            supervisor.supervise(&events);
            drop(events);
            Ok(supervisor.finish())
        }
        // Unanswered, the wrapper would report a lost lock.
        Err(failure) => {
            let status = failure.report();
            report(to_wrapper, status, false);
            Ok(status)
        }
    }
}

/// Starts a thread for each source of events. The one that asks for the lock comes last.
fn listen(
    signals: Signals,
    mut from_wrapper: File,
    request: &'static Request,
    background: Background,
) -> io::Result<Receiver<Event>> {
    let (sender, events) = unbounded();
    let [signalled, relayed, lost] = [(); 3].map(|()| sender.clone());
    start_thread("signals", move || while signalled.send(Event::Signal(signals.wait())).is_ok() {})?;
    start_thread("wrapper", move || {
        let mut bytes = [0; 2];
        while from_wrapper.read_exact(&mut bytes).is_ok()
            && let Some(received) = Received::from_bytes(bytes)
        {
            let _ = relayed.send(Event::Signal(received));
        }
        let _ = relayed.send(Event::WrapperDied);
    })?;
    let on_loss = move |token| {
        let (hold, let_go) = bounded(0);
        if lost.send(Event::Lost(token, hold)).is_ok() {
            let _ = let_go.recv();
        }
    };
    start_thread("acquire", move || {
        let _ = sender.send(Event::Answer(request.obtain(&background, on_loss)));
    })?;
    Ok(events)
}

impl Supervisor {
    /// Obtains all that stopping the command will need, and only then asks for the lock.
    fn new(
        request: &'static Request,
        wrapper_pid: Pid,
        to_wrapper: &File,
        from_wrapper: File,
    ) -> Result<(Self, Receiver<Event>), Failure> {
        let descendants = Descendants::track()?;
        let signals = Signals::block()?;
        let group = getpgrp();
        let (command, Pipes { output: to_command, .. }) = subprocess::spawn(Role::Command, wrapper_pid)?;
        setsid()?;
        let null = File::options().read(true).write(true).open("/dev/null")?;
        let wrapper = Wrapper { pipe: to_wrapper.try_clone()?, null };

        let background = Background::start()?;
        // The usual hook prints before it unwinds, which would hold up the news of a failed client.
        let printer = background.clone();
        panic::set_hook(Box::new(move |panic| printer.say(panic.to_string())));

        let events = listen(signals, from_wrapper, request, background.clone())?;
        let supervisor = Self {
            request,
            descendants,
            background,
            group,
            command: Some(command),
            to_command,
            wrapper: Some(wrapper),
            token: None,
            outcome: None,
            aborted: false,
            kill_at: None,
            losses: Vec::new(),
        };
        Ok((supervisor, events))
    }

    /// Returns when no process needs the lock any more.
    fn supervise(&mut self, events: &Receiver<Event>) {
        while self.command.is_some() || self.descendants.any_left() {
            if self.command.is_none() && self.kill_at.is_none() {
                if self.aborted {
                    self.stop_within(WIND_DOWN);
                } else if self.request.job().lets_leftovers_go {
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
                None => return self.kill_all(),
            }
        }
    }

    fn kill_all(&mut self) {
        // This one is known even if /proc cannot be read.
        if let Some(command) = self.command {
            let _ = kill(command, Signal::SIGKILL);
        }
        self.descendants.kill_all(&self.background);
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Signal(Received { signal: Signal::SIGCHLD, .. }) => self.reap(),
            Event::Signal(received) => self.pass_on(received),
            Event::WrapperDied if self.wrapper.is_none() => {}
            Event::WrapperDied => self.stop_now(Ok(Status::System as u8)),
            Event::Answer(Ok(Some(token))) => self.start(token),
            Event::Answer(Ok(None)) => self.stop_now(Ok(self.request.job().conflict_status)),
            Event::Answer(Err(failure)) => self.stop_now(Err(failure)),
            Event::Lost(token, hold) if self.token == Some(token) => {
                self.losses.push(hold);
                self.stop_now(Err(self.loss(self.token)));
            }
            // Either a turn that was given up, or a grant that `start` will find to be void.
            Event::Lost(..) => {}
        }
    }

    fn start(&mut self, token: Token) {
        if !self.request.holds_lock() {
            self.stop_now(Err(self.loss(Some(token))));
        } else if self.outcome.is_none() {
            self.token = Some(token);
            let _ = self.to_command.write_all(&super::command::go_ahead(token, &self.request.slots(token)));
        }
    }

    fn reap(&mut self) {
        while let Some((pid, change)) = descendants::next_change() {
            if Some(pid) != self.command {
                continue;
            }
            self.request.set_suspended(change.stopped_signal().is_some());
            let Some(status) = change.code().or(change.signal().map(|signal| 128 + signal)) else { continue };
            self.aborted |= change.signal().is_some();
            self.command = None;
            if self.token.is_some() && !self.request.holds_lock() {
                self.stop_now(Err(self.loss(self.token)));
            }
            self.outcome.get_or_insert(Ok(status as u8));
        }
    }

    fn pass_on(&mut self, Received { signal, typed }: Received) {
        self.aborted |= signal == Signal::SIGTERM;
        let Some(command) = self.command else { return };
        // The terminal has sent it already, unless the command left the group or is too young.
        if !(typed && self.token.is_some() && getpgid(Some(command)) == Ok(self.group)) {
            let _ = kill(command, signal);
        }
    }

    fn stop_now(&mut self, outcome: Result<u8, Failure>) {
        self.outcome.get_or_insert(outcome);
        match self.request.client().filter(|_| self.token.is_some()) {
            Some(client) => self.stop_within(client.loss_margin() / MARGIN_SHARES),
            None => self.kill_at = Some(Instant::now()),
        }
    }

    fn stop_within(&mut self, grace: Duration) {
        let deadline = Instant::now() + grace;
        if self.kill_at.is_none() {
            self.descendants.ask_to_stop();
        }
        self.kill_at = Some(self.kill_at.map_or(deadline, |earlier| earlier.min(deadline)));
    }

    /// As with flock(1), the wrapper returns now and the command's leftovers keep the lock.
    fn stay_behind(&mut self) {
        let Some(Wrapper { pipe, null }) = self.wrapper.take() else { return };
        let status = self.outcome.take().and_then(Result::ok).unwrap_or(Status::System as u8);
        let Job { name, verbose, .. } = self.request.job();
        self.background.run(move || {
            if *verbose || io::stderr().is_terminal() {
                say(format!(
                    "the command's background processes keep {name} until they end; -o would free it"
                ));
            }
            // Whoever reads the job's output must not wait for us.
            let _ = (dup2_stdin(&null), dup2_stdout(&null), dup2_stderr(&null));
            report(pipe, status, true);
        });
    }

    fn finish(mut self) -> u8 {
        self.losses.clear();
        let mut outcome = self.outcome.take().unwrap_or(Ok(Status::System as u8));
        if let Some(client) = self.request.client() {
            let name = &self.request.job().name;
            if self.token.is_some() && outcome.is_ok() {
                match client.release(std::slice::from_ref(name), None) {
                    Ok(()) => {}
                    Err(error) if error.kind() == ErrorKind::Lost => outcome = Err(self.loss(self.token)),
                    Err(error) => {
                        say(format!("{name} stays held until its lease ends: {}", Failure::from(error)))
                    }
                }
            }
        }
        // Telling a server that does not answer would only hold the job up. Its lease is running out there.
        let is_cut_off = self.reason(self.token).is_some_and(|loss| loss.cause() == LossCause::NotRenewed);
        if let Some(client) = self.request.client()
            && !is_cut_off
        {
            client.close();
        }
        let status = outcome.unwrap_or_else(Failure::report);
        match self.wrapper {
            Some(wrapper) => report(wrapper.pipe, status, false),
            None => self.background.wait(),
        }
        if is_cut_off {
            // The library's exit hook would wait for that server too.
            signal_hook::low_level::exit(status.into());
        }
        status
    }

    fn reason(&self, token: Option<Token>) -> Option<Loss> {
        self.request.client()?.loss_reason(&self.request.job().name, token?)
    }

    fn loss(&self, token: Option<Token>) -> Failure {
        let reason = self.reason(token).map(|loss| format!(": {loss}")).unwrap_or_default();
        let name = &self.request.job().name;
        Status::Lost.because(format!("lost {name}{reason}. The command may not have finished"))
    }
}

fn report(mut to_wrapper: File, status: u8, supervisor_stays: bool) {
    let _ = to_wrapper.write_all(&[status, supervisor_stays.into()]);
}
