//! Getting the lock. It runs on the background thread, so that the supervisor never waits on the server.

use std::io::{self, IsTerminal};
use std::os::fd::OwnedFd;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, RecvTimeoutError, bounded};
use yfs::ErrorKind;
use yfs::lock::{Client, Name, Token};

use super::job::LockJob;
use crate::common::start_thread;
use crate::failure::{Failure, say};
use crate::{connection, text};

/// After this a wait is long enough to explain.
const LONG_WAIT: Duration = Duration::from_secs(1);
const RESUME_POLL: Duration = Duration::from_millis(50);
/// How often `-n` tries again while the server can grant nothing.
const OUTAGE_POLL: Duration = Duration::from_millis(100);

pub struct Obtained {
    pub token: Token,
    /// On one host, the session lives for as long as any process has this open.
    pub lifeline: Option<OwnedFd>,
}

pub struct Acquisition {
    job: LockJob,
    client: OnceLock<Client>,
    /// Set while the job is suspended, as by Ctrl-Z.
    suspended: AtomicBool,
}

impl Acquisition {
    pub fn new(job: LockJob) -> Self {
        Self { job, client: OnceLock::new(), suspended: AtomicBool::new(false) }
    }

    pub fn job(&self) -> &LockJob {
        &self.job
    }

    /// `None` until it has connected.
    pub fn client(&self) -> Option<&Client> {
        self.client.get()
    }

    pub fn set_suspended(&self, suspended: bool) {
        self.suspended.store(suspended, Ordering::Relaxed);
    }

    fn is_suspended(&self) -> bool {
        self.suspended.load(Ordering::Relaxed)
    }

    /// One of the locks that is not held, if there is one.
    pub fn missing_lock(&self) -> Option<&Name> {
        // A classic server gives no token, and never takes a lock back.
        let is_held = |client: &Client, name| {
            client.token(name).err().is_none_or(|it| it.kind() == ErrorKind::Unsupported)
        };
        self.job.names.iter().find(|name| !self.client().is_some_and(|client| is_held(client, name)))
    }

    /// None if the lock is lost.
    pub fn slots(&self, token: Token) -> Vec<u32> {
        self.client().and_then(|client| client.slots(&self.job.names[0], token).ok()).unwrap_or_default()
    }

    /// `None` means that the lock stayed busy.
    pub fn obtain(
        &'static self,
        on_loss: impl Fn(&Name, Token) + Send + Sync + 'static,
    ) -> Result<Option<Obtained>, Failure> {
        let job = &self.job;
        let started = Instant::now();
        let client = Client::connect(&job.address)?;
        let client = self.client.get_or_init(|| client);
        client.on_loss(on_loss)?;

        let (waiting, wait_ended) = bounded(0);
        if job.verbose || io::stderr().is_terminal() {
            start_thread("explain", move || self.explain_long_wait(client, &wait_ended))?;
        }
        let token = self.wait_for_turn(client, started)?;
        drop(waiting);

        if job.verbose && token.is_some() {
            say(format!("getting lock took {:.6} seconds", started.elapsed().as_secs_f64()));
            say(format!("executing {}", text::inert(job.command[0].as_encoded_bytes())));
        } else if job.verbose {
            let what = if job.max_wait.is_zero() { "failed" } else { "timeout while waiting" };
            say(format!(
                "{what} to get lock {}",
                self.obstacle(client).unwrap_or_else(|| job.names_in_words())
            ));
        }
        let Some(token) = token else { return Ok(None) };
        Ok(Some(Obtained { token, lifeline: client.lifeline()? }))
    }

    fn wait_for_turn(&self, client: &Client, started: Instant) -> yfs::Result<Option<Token>> {
        let LockJob { names, request, max_wait, .. } = &self.job;
        loop {
            let time_left = match *max_wait {
                Duration::MAX => Duration::MAX,
                _ => max_wait.saturating_sub(started.elapsed()),
            };
            match client.request(&request.clone().timeout(time_left)) {
                Ok(guard) if !self.is_suspended() => return Ok(Some(guard.keep())),
                // A suspended job would keep everyone else waiting, so it gives up its turn.
                Ok(guard) => _ = client.decline(names, guard.keep()),
                // Whether the lock is busy is not known, so this is never a conflict.
                Err(error) if error.is_outage() => {
                    if !max_wait.is_zero() || started.elapsed() >= client.timeout() {
                        return Err(error);
                    }
                    thread::sleep(OUTAGE_POLL);
                }
                Err(error) if error.kind() == ErrorKind::Retry => return Ok(None),
                // Nothing has run yet, so losing the session costs only the place in line.
                Err(error) if error.kind() == ErrorKind::Lost => {}
                Err(error) => return Err(error),
            }
            while self.is_suspended() {
                thread::sleep(RESUME_POLL);
            }
        }
    }

    /// Tells of an outage once, and ends when it has named the holders.
    fn explain_long_wait(&self, client: &Client, wait_ended: &Receiver<()>) {
        let name = self.job.names_in_words();
        let mut told_of_outage = false;
        while wait_ended.recv_timeout(LONG_WAIT) == Err(RecvTimeoutError::Timeout) {
            if self.is_suspended() {
                continue;
            }
            if !told_of_outage
                && let Ok(condition) = connection::condition(client)
                && condition != Default::default()
            {
                say(format!("waiting for {name}: {condition}"));
                told_of_outage = true;
            }
            if let Some(obstacle) = self.obstacle(client) {
                return say(format!("waiting for {obstacle}"));
            }
        }
    }

    /// The first of the locks that has holders, and who they are.
    fn obstacle(&self, client: &Client) -> Option<String> {
        self.job
            .names
            .iter()
            .find_map(|name| Some(format!("{name}, {}", connection::held_by(client, name).ok()??)))
    }
}
