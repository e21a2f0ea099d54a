//! Carries out the session's outputs, on whichever thread produced them.

use std::collections::{BTreeSet, VecDeque};
use std::sync::{Arc, Weak};

use super::session::{Done, OpId, Output, Session};
use super::settings::Settings;
use super::{Finished, RequestId};
use crate::limits::{MAX_CALLBACK_THREADS, MAX_LOCKS_PER_CLIENT};
use crate::lock::protocol::messages::Term;
use crate::lock::protocol::name::{Name, Token};
use crate::rpc::client::calls::Tag;
use crate::rpc::client::shared_connection::{
    Connection, Key, Locked, Receiver, Role, SharedConnection, State,
};
use crate::rpc::pool::Pool;
use crate::rpc::protocol::wire::Answer;
use crate::sys::{Event, RoughClock, ThreadId, Time};
use crate::{ErrorKind, Map, Result};

/// Above every op's id, so a caller that waits is asked to read before the lease thread is.
pub const LEASE_THREAD: Key = Key::MAX;

pub type Callback = Arc<dyn Fn(&Name, Token) + Send + Sync>;

/// What a client's threads share.
pub struct Shared {
    pub board: SharedConnection<Driver>,
    pub settings: Settings,
    /// Readable while `Driver::finished` is not empty.
    pub ready: once_cell::race::OnceBox<Event>,
}

impl Shared {
    /// A flush that waited its turn must not start once its lock is lost.
    pub fn holds(&self, name: &Name, token: Token) -> bool {
        let check =
            |session: &mut Session| session.token(Time::now(), name, Some(token), ThreadId::current());
        self.board.lock().is_ok_and(|mut state| state.drive(check).is_ok())
    }
}

pub struct Driver {
    pub session: Session,
    pub shared: Weak<Shared>,
    pub term: Option<Term>,
    pub clock: RoughClock,
    /// Run the program's callbacks: none can hold up a renewal, and no flush the news of a loss.
    pub losses: Pool,
    pub flushes: Pool,
    pub on_loss: Option<Callback>,
    pub on_return: Option<Callback>,
    /// Ops that a thread waits for, and their results.
    pub awaited: Map<OpId, Option<Result<Done>>>,
    /// Non-blocking acquires: those under way, and those whose result is not yet collected.
    pub started: BTreeSet<OpId>,
    pub finished: VecDeque<Finished>,
    /// Counts callers' waits, so that the lease thread can tell whether to leave the reading to them.
    pub caller_waits: u64,
    pub lease_thread_due: Time,
    /// The lease thread reads only because no caller did, and steps back when one comes.
    pub lease_thread_yields: bool,
    pub searching: bool,
    pub search_failure: Option<String>,
    /// Threads that wait for the session to go quiet.
    pub closers: Vec<Key>,
    /// The program's threads that are inside the return callback.
    pub flushing: Vec<ThreadId>,
    /// Once a close has begun: the grants that were in use, which it flushes and then frees.
    pub closing: Option<BTreeSet<(Name, Token)>>,
    pub stopped: bool,
}

impl Receiver for Driver {
    fn receive(&mut self, connection: &mut Connection, tag: Tag, answer: Result<Answer<'_>>) {
        self.session.receive(Time::now(), tag, answer);
        self.pump(connection);
    }

    fn connection_down(&mut self, connection: &mut Connection) {
        self.pump(connection);
    }
}

impl Driver {
    pub fn new(session: Session, term: Option<Term>) -> Self {
        Self {
            session,
            shared: Weak::new(),
            term,
            clock: RoughClock::default(),
            losses: Pool::new("yfs-loss", MAX_CALLBACK_THREADS, MAX_LOCKS_PER_CLIENT),
            flushes: Pool::new("yfs-flush", MAX_CALLBACK_THREADS, MAX_LOCKS_PER_CLIENT),
            on_loss: None,
            on_return: None,
            awaited: Map::default(),
            started: BTreeSet::new(),
            finished: VecDeque::new(),
            caller_waits: 0,
            lease_thread_due: Time::ZERO,
            lease_thread_yields: false,
            searching: false,
            search_failure: None,
            closers: Vec::new(),
            flushing: Vec::new(),
            closing: None,
            stopped: false,
        }
    }

    pub fn pump(&mut self, connection: &mut Connection) {
        while let Some(output) = self.session.outputs.pop_front() {
            match output {
                Output::Call(tag, message) => {
                    if let Err(error) = connection.channel.begin(tag, message.procedure(), &message) {
                        self.session.receive(Time::now(), tag, Err(error));
                    }
                }
                Output::Finished(id, result) => self.deliver(connection, id, result),
                Output::Lost { name, token, broken } => {
                    self.call_back(&self.losses.clone(), self.on_loss.clone(), name, token, broken);
                }
                Output::Returning { name, token } => {
                    let shared = self.shared.clone();
                    let flush = self.on_return.clone().map(|flush| -> Callback {
                        Arc::new(move |name, token| {
                            if shared.upgrade().is_some_and(|shared| shared.holds(name, token)) {
                                flush(name, token);
                            }
                        })
                    });
                    self.call_back(&self.flushes.clone(), flush, name, token, true);
                }
            }
        }
        self.session.set_down_since(connection.channel.trouble().map(|trouble| trouble.since));
        if self.session.next_deadline() < self.lease_thread_due {
            self.lease_thread_due = Time::ZERO;
            connection.wake(LEASE_THREAD);
        }
        self.closers.iter().for_each(|&closer| connection.wake(closer));
    }

    pub fn deliver(&mut self, connection: &mut Connection, id: OpId, mut result: Result<Done>) {
        if let Err(error) = &mut result
            && matches!(error.kind(), ErrorKind::Timeout | ErrorKind::Unreachable)
        {
            let trouble = connection.channel.trouble().map(|trouble| &trouble.cause);
            let cause = self
                .search_failure
                .as_ref()
                .or(trouble)
                .map_or(connection.channel.endpoint().to_string(), String::clone);
            *error = error.kind().because(format!("{error}: {cause}"));
        }
        if let Some(slot) = self.awaited.get_mut(&id) {
            *slot = Some(result);
            connection.wake(id);
        } else if self.started.remove(&id) {
            self.finished.push_back(Finished { request: RequestId(id), result: result.map(Done::token) });
            self.shared.upgrade().inspect(|shared| shared.ready.get().into_iter().for_each(Event::set));
        }
    }

    /// Runs the program's callback on a pool, and may then give the grant back.
    fn call_back(
        &mut self,
        pool: &Pool,
        callback: Option<Callback>,
        name: Name,
        token: Token,
        give_back: bool,
    ) {
        let Some(callback) = callback else {
            give_back.then(|| self.session.give_back(Time::now(), [(name, token)].into()));
            return;
        };
        let shared = self.shared.clone();
        let queued = pool.run(0, move || {
            // Also after a panic in the callback, which would otherwise strand the lock.
            let _then = give_back.then(|| GiveBack { shared, name: name.clone(), token });
            callback(&name, token);
        });
        queued.unwrap_or_else(|error| log::error!("a lock callback could not run: {error}"));
    }
}

struct GiveBack {
    shared: Weak<Shared>,
    name: Name,
    token: Token,
}

impl Drop for GiveBack {
    fn drop(&mut self) {
        let Some(shared) = self.shared.upgrade() else { return };
        if let Ok(mut state) = shared.board.lock() {
            state.drive(|session| session.give_back(Time::now(), [(self.name.clone(), self.token)].into()));
        }
    }
}

impl Locked<'_, Driver> {
    /// Gives the session an input, and carries out what follows.
    pub fn drive<T>(&mut self, input: impl FnOnce(&mut Session) -> T) -> T {
        let result = input(&mut self.user.session);
        self.pump();
        result
    }

    pub fn pump(&mut self) {
        let State { connection, user } = &mut **self;
        user.pump(connection);
    }

    /// Waits for an op that the session has just begun, and whose outputs are still to be pumped.
    pub fn await_op(&mut self, id: OpId) -> Result<Done> {
        self.user.awaited.insert(id, None);
        self.user.caller_waits += 1;
        self.pump();
        if std::mem::take(&mut self.user.lease_thread_yields) {
            self.connection.wake(LEASE_THREAD);
        }
        loop {
            if let Some(result) = self.user.awaited.get_mut(&id).and_then(Option::take) {
                self.user.awaited.remove(&id);
                return result;
            }
            if self.user.stopped {
                return Err(ErrorKind::Cancelled.because("the client was closed"));
            }
            self.wait(id, Role::Caller, Time::NEVER)?;
        }
    }

    /// False if the time ran out first.
    pub fn await_until(&mut self, until: Time, done: impl Fn(&Driver) -> bool) -> Result<bool> {
        let key = self.user.session.next_id();
        self.user.closers.push(key);
        while !done(&self.user) && Time::now() < until {
            self.wait(key, Role::Listener, until)?;
        }
        self.user.closers.retain(|&other| other != key);
        Ok(done(&self.user))
    }
}

impl Done {
    pub fn token(self) -> Token {
        match self {
            Self::Token(token) => token,
            _ => unreachable!("an acquire ends with a token"),
        }
    }
}
