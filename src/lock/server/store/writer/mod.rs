//! The thread that talks to the store, so that the network thread never waits for a disk.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::JoinHandle;
use std::time::Duration;

use super::batch::Batch;
use super::link::{ChangeReceiver, Reporter, StoreEvent};
use super::state::Snapshot;
use crate::sys::{self, Time, log_later};
use crate::{Error, ErrorKind, Result};

const RETRY_PAUSE: Duration = Duration::from_millis(200);
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(5);

/// A place for the state. Its methods run on a thread of their own, and may block.
pub trait Store: Send {
    /// Waits until this server is the only one that may serve, and reads the state. No earlier server may
    /// grant or renew anything after it returns. It gives up with an error once the server is stopping.
    fn begin_term(&mut self) -> Result<Snapshot>;

    /// Until when this server may serve, unless a later [`StoreEvent::ServeUntil`] says otherwise. A store
    /// that no other server shares has no such time, and so begins a term at once.
    fn serve_until(&self) -> Time {
        Time::NEVER
    }

    /// Makes the changes durable, in order. After an error it is called again, with any later
    /// changes merged in, for as long as the term lasts.
    fn write(&mut self, batch: &Batch) -> Result<()>;

    /// When to call [`Store::renew`], unless there is something to write first.
    fn renewal_due(&self) -> Time {
        Time::NEVER
    }

    /// Extends the term, if this server still has it, or looks whether the state is still there.
    fn renew(&mut self) -> Result<()> {
        Ok(())
    }

    /// The server has stopped granting and renewing, or could not begin, so another may begin at once.
    fn end_term(&mut self) -> Result<()> {
        Ok(())
    }
}

/// The thread serves term after term, until the server stops.
pub fn start(store: Box<dyn Store>, reporter: &Reporter) -> Result<JoinHandle<()>> {
    let mut writer = Writer { store, reporter: reporter.clone(), complain_at: Time::ZERO };
    // Begun here if it can be, so that the first client does not meet a standby.
    let first = if writer.store.serve_until() == Time::NEVER { Some(writer.begin_term()?) } else { None };
    let run = move || {
        if let Some(changes) = first {
            writer.serve(changes);
        }
        while !writer.reporter.is_stopping() {
            writer.try_to_serve();
        }
    };
    sys::spawn("yfs-store", run).map_err(|cause| Error::system("start a thread", cause))
}

struct Writer {
    store: Box<dyn Store>,
    reporter: Reporter,
    complain_at: Time,
}

impl Writer {
    fn begin_term(&mut self) -> Result<ChangeReceiver> {
        let snapshot = contain_panic(|| self.store.begin_term())?;
        self.complain_at = Time::ZERO;
        self.reporter.report(StoreEvent::ServeUntil(self.store.serve_until()));
        Ok(self.reporter.term_began(snapshot))
    }

    fn try_to_serve(&mut self) {
        match self.begin_term() {
            Ok(changes) => self.serve(changes),
            Err(error) => {
                // Another server may be able to read what this one cannot.
                self.end_term();
                // Losing the race to another standby is no failure of the store.
                if self.reporter.is_stopping() || error.kind() == ErrorKind::Standby {
                    return;
                }
                if self.may_complain() {
                    log_later!(Warn, "not serving: {error}");
                }
                self.reporter.report(StoreEvent::StandingBy(Err(error)));
                std::thread::sleep(RETRY_PAUSE);
            }
        }
    }

    /// Changes that arrive during one write share the next.
    fn serve(&mut self, changes: ChangeReceiver) {
        loop {
            let goes_on = changes.wait(self.store.renewal_due());
            if !self.write(&changes) || !goes_on {
                return self.end_term();
            }
            // By the clock, since changes that cancel out wake this thread and write nothing.
            if self.store.renewal_due() <= Time::now()
                && let Err(error) = contain_panic(|| self.store.renew())
            {
                if self.may_complain() {
                    log_later!(Error, "{error}");
                }
                std::thread::sleep(RETRY_PAUSE);
            }
        }
    }

    /// Tries until what is queued has been stored. False if the term ended first.
    fn write(&mut self, changes: &ChangeReceiver) -> bool {
        let (mut batch, mut failed) = (changes.take(), false);
        while batch.changes().len() > 0
            && let Err(error) = contain_panic(|| self.store.write(&batch))
        {
            if !failed {
                failed = true;
                log_later!(Error, "{error}; new clients are refused until it can be written");
            }
            self.reporter.report(StoreEvent::Wrote(Err(error)));
            let retry_at = Time::now() + RETRY_PAUSE;
            while Time::now() < retry_at {
                if !changes.wait(retry_at) {
                    return false;
                }
            }
            batch.merge(changes.take());
        }
        if batch.pushed() > 0 {
            self.reporter.report(StoreEvent::Wrote(Ok(batch.pushed())));
        }
        if failed {
            log_later!(Warn, "the state store can be written again");
        }
        true
    }

    fn may_complain(&mut self) -> bool {
        let is_due = self.complain_at <= Time::now();
        if is_due {
            self.complain_at = Time::now() + COMPLAINT_INTERVAL;
        }
        is_due
    }

    fn end_term(&mut self) {
        if let Err(error) = contain_panic(|| self.store.end_term()) {
            log_later!(Warn, "cannot hand over at once: {error}");
        }
        self.reporter.report(StoreEvent::ServeUntil(Time::ZERO));
    }
}

/// A panic counts as a failure like any other. If the thread died, no lock would pass on again.
fn contain_panic<T>(call: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(call))
        .unwrap_or_else(|_| Err(ErrorKind::Store.because("the state store met an internal error")))
}

#[cfg(test)]
mod tests;
