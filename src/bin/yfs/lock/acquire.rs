//! Getting the lock. It runs on a thread of its own, so that the keeper never waits on the server.

use std::io::{self, IsTerminal};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, RecvTimeoutError, bounded};
use yfs::ErrorKind;
use yfs::lock::{Client, Token};

use super::Job;
use crate::failure::{Failure, say};
use crate::{status, text};

/// After this a wait is long enough to explain.
const LONG_WAIT: Duration = Duration::from_secs(1);
const RESUME_POLL: Duration = Duration::from_millis(50);

pub struct Request {
    pub job: Job,
    pub client: OnceLock<Client>,
    /// Set while the job is suspended, as by Ctrl-Z.
    pub suspended: AtomicBool,
}

impl Request {
    pub fn new(job: Job) -> Arc<Self> {
        Arc::new(Self { job, client: OnceLock::new(), suspended: AtomicBool::new(false) })
    }

    /// `None` means that the lock stayed busy.
    pub fn obtain(
        self: &Arc<Self>,
        on_loss: impl Fn() + Send + Sync + 'static,
    ) -> Result<Option<Token>, Failure> {
        let job = &self.job;
        let started = Instant::now();
        let client = Client::connect(&job.address)?;
        let client = self.client.get_or_init(|| client);
        client.on_loss(move |_, _| on_loss())?;

        let (waiting, wait_ended) = bounded(0);
        if job.verbose || io::stderr().is_terminal() {
            let request = self.clone();
            thread::Builder::new().spawn(move || request.explain_long_wait(&wait_ended))?;
        }
        let token = self.wait_for_turn(client, started)?;
        drop(waiting);

        if job.verbose && token.is_some() {
            say(format!("getting lock took {:.6} seconds", started.elapsed().as_secs_f64()));
            say(format!("executing {}", text::inert(job.command[0].as_encoded_bytes())));
        } else if job.verbose {
            let what = if job.patience.is_zero() { "failed" } else { "timeout while waiting" };
            let holders = self.holders().map(|holders| format!(", {holders}")).unwrap_or_default();
            say(format!("{what} to get lock {}{holders}", job.name));
        }
        Ok(token)
    }

    fn wait_for_turn(&self, client: &Client, started: Instant) -> yfs::Result<Option<Token>> {
        let Job { name, mode, patience, .. } = &self.job;
        loop {
            let patience = if *patience == Duration::MAX {
                *patience
            } else {
                patience.saturating_sub(started.elapsed())
            };
            match client.acquire(&[(name.clone(), *mode)], patience) {
                Ok(guard) if !self.suspended.load(Ordering::Relaxed) => return Ok(Some(guard.keep())),
                // A suspended job would keep everyone else waiting, so it gives up its turn.
                Ok(guard) => drop(guard),
                Err(error) if error.kind() == ErrorKind::Retry => return Ok(None),
                // Nothing has run yet, so losing the session costs only the place in line.
                Err(error) if error.kind() == ErrorKind::Lost => {}
                Err(error) => return Err(error),
            }
            while self.suspended.load(Ordering::Relaxed) {
                thread::sleep(RESUME_POLL);
            }
        }
    }

    fn explain_long_wait(&self, wait_ended: &Receiver<()>) {
        while wait_ended.recv_timeout(LONG_WAIT) == Err(RecvTimeoutError::Timeout) {
            if let Some(holders) = self.holders().filter(|_| !self.suspended.load(Ordering::Relaxed)) {
                return say(format!("waiting for {}, {holders}", self.job.name));
            }
        }
    }

    fn holders(&self) -> Option<String> {
        text::held_by(&status::of_lock(self.client.get()?, &self.job.name).ok()??)
    }
}
