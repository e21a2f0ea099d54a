//! The process that holds the lock, and lets it go only once the command's processes are gone.
//!
//! While any of them lives, its main thread starts no thread, and never waits on the server or
//! writes a message: those could fail, or block it past the end of the lease.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::panic;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam::channel::{Sender, bounded, unbounded};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, dup2_stderr, dup2_stdin, dup2_stdout, getpgid, getpgrp, getpid, setsid};
use yfs::ErrorKind;
use yfs::lock::{Client, Loss, LossCause, Name, Token};

use super::acquire::{Acquisition, Obtained};
use super::background::Background;
use super::descendants::{self, Descendants};
use super::job::LockJob;
use super::signals::{Received, Signals, WaitEnd};
use super::subprocess::ProcessLink;
use super::{command, wrapper};
use crate::failure::{Failure, Status, say};

/// From SIGTERM to SIGKILL for what an aborted command leaves behind, while the lock is safe.
const WIND_DOWN: Duration = Duration::from_secs(5);
/// When the lock is at stake they get a quarter of its margin; the rest is for a busy machine.
const MARGIN_SHARES: u32 = 4;

/// From the client's threads.
enum News {
    /// `None` means that the lock stayed busy.
    Answer(Result<Option<Obtained>, Failure>),
    /// The library holds the lock back for as long as it can, until the sender is dropped.
    Lost(Name, Token, Sender<()>),
}

struct Supervisor {
    request: &'static Acquisition,
    descendants: Descendants,
    background: Background,
    signals: Signals,
    /// The job's process group, which this process has left.
    group: Pid,
    /// The command's process, until it is reaped.
    command: Option<Pid>,
    to_command: ProcessLink,
    to_wrapper: Arc<ProcessLink>,
    wrapper_has_ended: bool,
    /// Replaces our standard streams if we stay behind. Until then the wrapper awaits its answer.
    null: Option<File>,
    /// The grant under which the command was started.
    token: Option<Token>,
    /// The first outcome stands.
    outcome: Option<Result<u8, Failure>>,
    /// Whether the command was told to end, or was killed.
    aborted: bool,
    kill_at: Option<Instant>,
    losses: Vec<Sender<()>>,
}

/// The command's process is this one's child already, and waits for the go-ahead.
pub fn run(
    job: LockJob,
    signals: Signals,
    wrapper: ProcessLink,
    command: Result<(Pid, ProcessLink), Failure>,
) -> u8 {
    // Never dropped, not even by a panic, since dropping the client would free the lock.
    let (request, wrapper) = (Box::leak(Box::new(Acquisition::new(job))), Arc::new(wrapper));
    match command.and_then(|command| Supervisor::new(request, signals, wrapper.clone(), command)) {
        Ok(mut supervisor) => {
            supervisor.supervise();
            supervisor.finish()
        }
        // Unanswered, the wrapper would report a lost lock.
        Err(failure) => {
            let status = failure.report();
            wrapper::report(&wrapper, status, false);
            status
        }
    }
}

fn ask_for_lock(request: &'static Acquisition, sender: Sender<News>) {
    let tell = move |news| {
        let _ = sender.send(news);
        // It ends the main thread's wait, and does no harm if no child has changed.
        let _ = kill(getpid(), Signal::SIGCHLD);
    };
    let tell_of_loss = tell.clone();
    tell(News::Answer(request.obtain(move |name, token| {
        let (hold, let_go) = bounded(0);
        tell_of_loss(News::Lost(name.clone(), token, hold));
        let _ = let_go.recv();
    })));
}

impl Supervisor {
    /// Obtains all that stopping the command will need.
    fn new(
        request: &'static Acquisition,
        signals: Signals,
        to_wrapper: Arc<ProcessLink>,
        (command, to_command): (Pid, ProcessLink),
    ) -> Result<Self, Failure> {
        let descendants = Descendants::track_all()?;
        let group = getpgrp();
        setsid()?;
        let null = File::options().read(true).write(true).open("/dev/null")?;

        let background = Background::start()?;
        // The usual hook prints before it unwinds, which would hold up the news of a failed client.
        let printer = background.clone();
        panic::set_hook(Box::new(move |panic| printer.say(panic.to_string())));

        Ok(Self {
            request,
            descendants,
            background,
            signals,
            group,
            command: Some(command),
            to_command,
            to_wrapper,
            wrapper_has_ended: false,
            null: Some(null),
            token: None,
            outcome: None,
            aborted: false,
            kill_at: None,
            losses: Vec::new(),
        })
    }

    /// Asks for the lock, and returns when no process needs it any more.
    fn supervise(&mut self) {
        // The receiver ends here, since closing the client would wait for a loss that lay unread.
        let (request, (sender, news)) = (self.request, unbounded());
        self.background.run(move || ask_for_lock(request, sender));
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
            if self.kill_at.is_some_and(|at| at <= Instant::now()) {
                return self.kill_all();
            }
            match news.try_recv() {
                Ok(news) => self.handle(news),
                Err(_) => self.wait(),
            }
        }
    }

    fn wait(&mut self) {
        let wrapper = Some(&*self.to_wrapper).filter(|_| !self.wrapper_has_ended);
        match self.signals.wait(wrapper, self.kill_at) {
            Some(WaitEnd::Signal(Received { signal: Signal::SIGCHLD, .. })) => self.reap(),
            Some(WaitEnd::Signal(received)) => self.pass_on(received),
            Some(WaitEnd::Message) => {
                if let Some(received) = Received::from_bytes(&self.to_wrapper.receive().0) {
                    return self.pass_on(received);
                }
                self.wrapper_has_ended = true;
                if !self.stays_behind() {
                    self.stop_now(Ok(Status::System as u8));
                }
            }
            None => {}
        }
    }

    fn kill_all(&mut self) {
        // This one is known even if /proc cannot be read.
        if let Some(command) = self.command {
            let _ = kill(command, Signal::SIGKILL);
        }
        self.descendants.kill_all(|warning| self.background.say(warning));
    }

    fn handle(&mut self, news: News) {
        match news {
            News::Answer(Ok(Some(grant))) => self.start(grant),
            News::Answer(Ok(None)) => self.stop_now(Ok(self.request.job().conflict_status)),
            News::Answer(Err(failure)) => self.stop_now(Err(failure)),
            News::Lost(name, token, hold) if self.token == Some(token) => {
                self.losses.push(hold);
                self.stop_now(Err(self.loss(&name, token)));
            }
            // Either a turn that was given up, or a grant that `start` will find to be void.
            News::Lost(..) => {}
        }
    }

    fn start(&mut self, Obtained { token, lifeline }: Obtained) {
        if let Some(name) = self.request.missing_lock() {
            return self.stop_now(Err(self.loss(name, token)));
        }
        if self.outcome.is_some() || self.stays_behind() {
            return;
        }
        let lifeline = lifeline.as_ref().map(AsFd::as_fd);
        let inherited = lifeline.filter(|_| !self.request.job().lets_leftovers_go);
        let sent = lifeline.map_or(Ok(()), |lifeline| wrapper::lend(&self.to_wrapper, lifeline));
        match sent
            .and_then(|()| command::go_ahead(&self.to_command, token, &self.request.slots(token), inherited))
        {
            Ok(()) => self.token = Some(token),
            // One of them has died, which the next wait will show.
            Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => {}
            Err(cause) => self.stop_now(Err(cause.into())),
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
            if let Some(token) = self.token
                && let Some(name) = self.request.missing_lock()
            {
                self.stop_now(Err(self.loss(name, token)));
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
        let Some(null) = self.null.take() else { return };
        let status = self.outcome.take().and_then(Result::ok).unwrap_or(Status::System as u8);
        let (job, link) = (self.request.job(), self.to_wrapper.clone());
        self.background.run(move || {
            if job.verbose || io::stderr().is_terminal() {
                let name = job.names_in_words();
                say(format!(
                    "the command's background processes keep {name} until they end; -o would free it"
                ));
            }
            // Whoever reads the job's output must not wait for us.
            let _ = (dup2_stdin(&null), dup2_stdout(&null), dup2_stderr(&null));
            wrapper::report(&link, status, true);
        });
    }

    fn stays_behind(&self) -> bool {
        self.null.is_none()
    }

    fn finish(mut self) -> u8 {
        self.losses.clear();
        let mut outcome = self.outcome.take().unwrap_or(Ok(Status::System as u8));
        let (job, mut is_released) = (self.request.job(), false);
        if let Some(client) = self.request.client() {
            match self.token.filter(|_| command::has_run(&self.to_command)) {
                Some(token) if outcome.is_ok() => match self.release(client, token) {
                    Ok(succeeded) => is_released = succeeded,
                    Err(loss) => outcome = Err(loss),
                },
                Some(_) => {}
                // A minimum hold would have the next jobs skipped for one that never ran.
                None => _ = client.token(&job.names[0]).and_then(|token| client.decline(&job.names, token)),
            }
        }
        let lost = self.token.and_then(|token| self.reason(&job.names[0], token));
        // Telling a server that does not answer would only hold the job up. Its lease is running out there.
        let is_cut_off = lost.is_some_and(|loss| loss.cause() == LossCause::NotRenewed);
        // After a release the library's exit hook ends the session, and does not stop to join threads.
        if let Some(client) = self.request.client()
            && !is_cut_off
            && !is_released
        {
            client.close();
        }
        let status = outcome.unwrap_or_else(Failure::report);
        if self.stays_behind() {
            self.background.wait();
        } else {
            wrapper::report(&self.to_wrapper, status, false);
        }
        if is_cut_off {
            // The library's exit hook would wait for that server too.
            signal_hook::low_level::exit(status.into());
        }
        status
    }

    /// It fails if a lock was lost first. False if the server could not be told.
    fn release(&self, client: &Client, token: Token) -> Result<bool, Failure> {
        let job = self.request.job();
        match client.release(&job.names, None) {
            Ok(()) => Ok(true),
            Err(error) if error.kind() == ErrorKind::Lost => {
                let name = job.names.iter().find(|name| self.reason(name, token).is_some());
                Err(self.loss(name.unwrap_or(&job.names[0]), token))
            }
            Err(error) => {
                let (names, cause) = (job.names_in_words(), Failure::from(error));
                say(format!("{names} may stay held until its lease ends: {cause}"));
                Ok(false)
            }
        }
    }

    fn reason(&self, name: &Name, token: Token) -> Option<Loss> {
        self.request.client()?.loss_reason(name, token)
    }

    fn loss(&self, name: &Name, token: Token) -> Failure {
        let reason = self.reason(name, token).map(|loss| format!(": {loss}")).unwrap_or_default();
        Status::Lost.because(format!("lost {name}{reason}. The command may not have finished"))
    }
}
