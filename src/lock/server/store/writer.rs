//! The thread that talks to the store, so that the network thread never waits for a disk.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crossbeam::channel::{Receiver, RecvTimeoutError, Sender, unbounded};

use super::{Change, Snapshot, Store};
use crate::Error;
use crate::rpc::server::Ticker;
use crate::sys::Time;

const RETRY_PAUSE: Duration = Duration::from_millis(200);
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(5);

/// From the store to the server, in order.
pub enum News {
    ServeUntil(Time),
    Leader(Option<String>),
    /// The server ends the term by dropping the sender.
    TermBegan(Snapshot, Sender<Change>),
    /// Before a term: earlier extensions were for another.
    TermOver,
    Stored(usize),
    WriteFailed(Error),
}

/// A store's say over whether the server may serve. Any thread may use it.
#[derive(Clone)]
pub struct Authority {
    news: Sender<News>,
    ticker: Ticker,
    stopping: Arc<AtomicBool>,
}

impl Authority {
    pub fn new(ticker: Ticker) -> (Self, Receiver<News>) {
        let (news, inbox) = unbounded();
        (Self { news, ticker, stopping: Arc::default() }, inbox)
    }

    /// The server grants and renews until this time, by its own clock. Once that has passed the
    /// term is over for good; a time in the past ends it at once.
    pub fn serve_until(&self, deadline: Time) {
        self.tell(News::ServeUntil(deadline));
    }

    /// Sets the address that this server gives to clients while it is a standby.
    #[cfg_attr(not(feature = "etcd"), expect(dead_code))]
    pub fn point_to(&self, leader: Option<String>) {
        self.tell(News::Leader(leader));
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Relaxed)
    }

    pub fn stop(&self) {
        self.stopping.store(true, Ordering::Relaxed);
    }

    pub fn begin(&self, snapshot: Snapshot) -> Receiver<Change> {
        let (sender, changes) = unbounded();
        self.tell(News::TermBegan(snapshot, sender));
        changes
    }

    fn tell(&self, news: News) {
        if self.news.send(news).is_err() {
            // The RPC server was stopped first, so there is nobody to serve for.
            self.stop();
        }
        self.ticker.tick();
    }
}

/// Serves term after term, until the server stops. `first` is a term that has begun already.
pub fn run(mut store: Box<dyn Store>, authority: &Authority, mut first: Option<Receiver<Change>>) {
    let mut last_complaint = None;
    while first.is_some() || !authority.is_stopping() {
        let begin = || store.begin_term(authority).map(|snapshot| authority.begin(snapshot));
        match first.take().map_or_else(begin, Ok) {
            Ok(changes) => {
                last_complaint = None;
                write_for_one_term(&mut *store, authority, &changes);
                store.end_term();
            }
            Err(_) if authority.is_stopping() => {}
            Err(error) => {
                if last_complaint.is_none_or(|at| Time::now() - at >= COMPLAINT_INTERVAL) {
                    last_complaint = Some(Time::now());
                    log::warn!("not serving: {error}");
                }
                std::thread::sleep(RETRY_PAUSE);
            }
        }
        authority.tell(News::TermOver);
    }
}

/// Changes that arrive during one write share the next.
fn write_for_one_term(store: &mut dyn Store, authority: &Authority, changes: &Receiver<Change>) {
    while let Some(first) = next_change(store, changes) {
        let mut batch = vec![first];
        for attempt in 0.. {
            batch.extend(changes.try_iter());
            let Err(error) = store.write(&batch) else { break };
            if attempt == 0 {
                log::error!("{error}; new clients are refused until it can be written");
            }
            authority.tell(News::WriteFailed(error));
            match changes.recv_timeout(RETRY_PAUSE) {
                Err(RecvTimeoutError::Disconnected) => return,
                received => batch.extend(received),
            }
        }
        authority.tell(News::Stored(batch.len()));
    }
}

/// Renews the term while it waits. `None` once the server has ended the term.
fn next_change(store: &mut dyn Store, changes: &Receiver<Change>) -> Option<Change> {
    loop {
        match changes.recv_timeout(store.renewal_due().timeout().unwrap_or(Duration::MAX)) {
            Err(RecvTimeoutError::Timeout) => _ = store.renew().inspect_err(|error| log::error!("{error}")),
            received => return received.ok(),
        }
    }
}
