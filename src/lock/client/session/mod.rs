//! The lock client as a state machine: the program's requests, replies and the time go in;
//! outputs come out, to be carried out in order.

mod cache;
mod exchange;
pub mod holds;
#[cfg(test)]
mod inspect;
mod lease;
mod ops;
mod requests;
mod timeouts;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use self::holds::Holds;
use self::lease::Lease;
pub use self::ops::Done;
use self::ops::Op;
pub use self::requests::{Acquired, Release};
use crate::lock::protocol::messages::{
    Greeting, Message, NOENT, OK, OUTAGE_VERSION, Profile, RETRY, SessionId, Term, agree_on_version,
    decode_result,
};
use crate::lock::protocol::name::{Name, Token};
use crate::rpc::client::calls::Tag;
use crate::rpc::protocol::wire::Answer;
use crate::sys::Time;
use crate::{Error, ErrorKind, Map, Result};

pub type OpId = u64;

pub const DEFAULT_LEASE: Duration = Duration::from_secs(10);
/// A connection that stays down this long is more than one lost frame.
const DOWN_TOO_LONG: Duration = Duration::from_millis(50);
const SILENT_TOO_LONG: Duration = Duration::from_secs(1);
const STALLED_TICK: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub enum Output {
    /// Make this call on the present link, and pass its end to [`Session::receive`].
    Call(Tag, Message),
    Finished(OpId, Result<Done>),
    /// Tell the program. If `broken`, then call [`Session::give_back`].
    Lost {
        name: Name,
        token: Token,
        broken: bool,
    },
    /// Let the program flush, then call [`Session::give_back`].
    Returning {
        name: Name,
        token: Token,
    },
}

/// A bound RPC client of an active server, for one term.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binding {
    /// The lab's server, which knows this client as `clt`.
    Classic { clt: u32, stat_procedure: u32 },
    Extended {
        term: Term,
        /// Of the lock protocol, as agreed in hello.
        version: u8,
    },
}

impl Binding {
    /// `None` for a standby.
    pub fn greeted(greeting: &Greeting) -> Result<Option<Self>> {
        let version = agree_on_version(greeting.version)?;
        Ok(greeting.term.map(|term| Self::Extended { term, version }))
    }
}

#[derive(Clone, Copy, Debug)]
enum Purpose {
    Open,
    Reclaim,
    Renew,
    Watch,
    Op(OpId),
    Cancel(OpId),
    /// Made again until a server has answered: a successor would wait out the session's lease.
    Farewell(SessionId),
    /// Its result does not matter.
    Notify,
}

pub struct Session {
    profile: Profile,
    /// How long a request waits for a server, when no lease decides that.
    patience: Duration,
    link: Option<Binding>,
    /// Since when there has been no link, or its connection has been down.
    down_since: Option<Time>,
    lease: Option<Lease>,
    opening: bool,
    /// Sessions that were given up, to close once the program has had its margin.
    farewells: VecDeque<(Time, SessionId)>,
    holds: Holds,
    /// Cached grants, oldest first; some have gone since.
    cache_order: VecDeque<(Name, Token)>,
    caching: bool,
    /// Broken grants, and when they go back even if their callback has not returned.
    breaking: VecDeque<(Time, Name, Token)>,
    ops: Map<OpId, Op>,
    unsent: BTreeSet<OpId>,
    timers: BTreeSet<(Time, OpId)>,
    calls: Map<Tag, Purpose>,
    /// When each call that a healthy server answers at once was sent.
    prompt_calls: BTreeMap<Tag, Time>,
    last_id: u64,
    last_tick: Time,
    closed: bool,
    pub outputs: VecDeque<Output>,
}

impl Session {
    pub fn new(now: Time, profile: Profile, patience: Duration) -> Self {
        Self {
            caching: profile.cache,
            profile,
            patience,
            link: None,
            down_since: Some(now),
            lease: None,
            opening: false,
            farewells: VecDeque::new(),
            holds: Holds::default(),
            cache_order: VecDeque::new(),
            breaking: VecDeque::new(),
            ops: Map::default(),
            unsent: BTreeSet::new(),
            timers: BTreeSet::new(),
            calls: Map::default(),
            prompt_calls: BTreeMap::new(),
            last_id: 0,
            last_tick: now,
            closed: false,
            outputs: VecDeque::new(),
        }
    }

    /// Moves to a new link. While [`is_linked`](Self::is_linked), it must be to another term:
    /// within a term, only the old link can tell how its calls ended.
    pub fn connect(&mut self, now: Time, link: Binding) {
        self.check_lease(now);
        self.disconnect(now);
        (self.link, self.down_since) = (Some(link), None);
        self.begin_reclaim(now);
        self.send_unsent(now);
    }

    pub fn is_linked(&self) -> bool {
        self.link.is_some()
    }

    /// The driver's word on the link's connection.
    pub fn set_down_since(&mut self, since: Option<Time>) {
        if self.link.is_some() {
            self.down_since = since;
        }
    }

    /// Whether the driver should look for another server.
    pub fn wants_server(&self, now: Time) -> bool {
        self.stalled().is_some_and(|(_, overdue_at)| overdue_at <= now)
    }

    pub fn receive(&mut self, now: Time, tag: Tag, answer: Result<Answer<'_>>) {
        // First, so that a grant to a session that has run out finds no call.
        self.check_lease(now);
        let Some(purpose) = self.calls.remove(&tag) else { return };
        let sent_at = self.prompt_calls.remove(&tag).unwrap_or(Time::ZERO);
        match (purpose, answer) {
            (_, Err(error)) if matches!(error.kind(), ErrorKind::ServerRestarted | ErrorKind::Standby) => {
                self.calls.insert(tag, purpose);
                self.disconnect(now)
            }
            (Purpose::Op(id), answer) => self.op_answered(now, id, answer),
            (Purpose::Notify | Purpose::Farewell(_), _) => {}
            (Purpose::Open, answer) => self.opened(now, sent_at, answer.and_then(result_of)),
            (_, Err(error)) => self.lose_session(now, &error),
            (_, Ok(Answer { status: NOENT, .. })) => self.session_refused(now),
            (Purpose::Renew, Ok(Answer { status: RETRY, .. })) => self.renewed(sent_at, false),
            (_, Ok(Answer { status, .. })) if status != OK => self.lose_session(now, &unknown_status(status)),
            (Purpose::Reclaim, Ok(_)) => self.continue_reclaim(now),
            (Purpose::Renew, Ok(_)) => self.renewed(sent_at, true),
            (Purpose::Watch, Ok(answer)) => match result_of(answer) {
                Ok(recalls) => self.recalled(now, recalls),
                Err(error) => self.lose_session(now, &error),
            },
            // The cancel overtook its acquire, or the acquire's reply is still on its way.
            (Purpose::Cancel(id), Ok(_)) => self.send_cancel(now, id),
        }
        self.send_unsent(now);
    }

    pub fn tick(&mut self, now: Time) {
        self.last_tick = now;
        self.check_lease(now);
        self.renew_if_due(now);
        self.return_overdue_breaks(now);
        self.time_out_ops(now);
        self.send_unsent(now);
    }

    pub fn next_deadline(&self) -> Time {
        let stall = self.stalled().map(|(_, overdue_at)| overdue_at.max(self.last_tick + STALLED_TICK));
        let timer = self.timers.first().map(|&(at, _)| at);
        let farewell = self.farewells.front().map(|&(at, _)| at).filter(|_| self.link.is_some());
        let breaking = self.breaking.front().map(|(at, ..)| *at);
        let lease = self.lease.as_ref().map(Lease::next_deadline);
        [stall, timer, farewell, breaking, lease].into_iter().flatten().min().unwrap_or(Time::NEVER)
    }

    /// Gives up every lock and fails every wait. The server knows once [`is_quiet`](Self::is_quiet).
    pub fn close(&mut self, now: Time) {
        self.closed = true;
        self.fail_ops(now, &closed(), |op| !op.is_release());
        if let Some(Binding::Classic { .. }) = self.link {
            let grants: Vec<_> =
                self.holds.grants().map(|(name, grant)| (name.clone(), grant.token)).collect();
            grants.into_iter().for_each(|grant| _ = self.start_release(now, [grant].into()));
        } else {
            // The session's end frees those locks too.
            self.select_ops(Op::is_release)
                .into_iter()
                .for_each(|id| _ = self.end_op(id, Ok(Done::Released)));
        }
        self.holds.lose_all();
        self.end_session(now);
        self.farewells.iter_mut().for_each(|(at, _)| *at = now);
        self.send_unsent(now);
    }

    /// No prompt call is in flight, or waits to be made.
    pub fn is_quiet(&self) -> bool {
        self.prompt_calls.is_empty() && self.farewells.is_empty()
    }

    /// A number that no request has.
    pub fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// `None` without a link, or with a classic one.
    fn term(&self) -> Option<Term> {
        if let Some(Binding::Extended { term, .. }) = self.link { Some(term) } else { None }
    }

    fn names_outages(&self) -> bool {
        matches!(self.link, Some(Binding::Extended { version: OUTAGE_VERSION.., .. }))
    }

    /// Since when a server is needed and not heard from, and when that stops being normal.
    fn stalled(&self) -> Option<(Time, Time)> {
        let needed = !self.ops.is_empty()
            || self.lease.is_some()
            || !self.farewells.is_empty()
            || (self.closed && !self.is_quiet());
        let grace = if self.link.is_some() { DOWN_TOO_LONG } else { Duration::ZERO };
        let down = self.down_since.filter(|_| needed).map(|since| (since, since + grace));
        let silent = self
            .prompt_calls
            .values()
            .next()
            .map(|&since| (since, since + SILENT_TOO_LONG.min(self.margin())));
        match (down, silent) {
            (Some(down), Some(silent)) => Some((down.0.min(silent.0), down.1.min(silent.1))),
            _ => down.or(silent),
        }
    }

    /// The link's server is gone or has stood down. Whatever it granted and we did not hear of
    /// is not reclaimed, and so is free.
    fn disconnect(&mut self, now: Time) {
        let Some(link) = self.link.take() else { return };
        self.down_since = Some(now);
        self.opening = false;
        self.forget_calls();
        if let Binding::Classic { .. } = link {
            self.report_all_lost();
            let error = ErrorKind::ServerRestarted
                .because("the lock server has restarted, and has forgotten its locks");
            self.fail_ops(now, &error, |op| op.was_sent());
        }
        self.lease.iter_mut().for_each(Lease::detach);
        self.unsend_ops(now);
    }

    fn call(&mut self, now: Time, purpose: Purpose, message: Message) -> Tag {
        let tag = self.next_id();
        self.calls.insert(tag, purpose);
        if message.is_prompt() {
            self.prompt_calls.insert(tag, now);
        }
        self.outputs.push_back(Output::Call(tag, message));
        tag
    }

    fn forget_calls(&mut self) {
        for (_, purpose) in self.calls.drain() {
            if let Purpose::Farewell(session) = purpose {
                self.farewells.push_front((Time::ZERO, session));
            }
        }
        self.prompt_calls.clear();
        self.outputs.retain(|output| !matches!(output, Output::Call(..)));
    }
}

fn result_of<T: crate::rpc::Decode>(answer: Answer<'_>) -> Result<T> {
    if answer.status == OK { decode_result(answer.body) } else { Err(unknown_status(answer.status)) }
}

fn unknown_status(status: i32) -> Error {
    ErrorKind::BadReply
        .because(format!("the server answered with status {status}, which has no meaning here"))
}

fn closed() -> Error {
    ErrorKind::Cancelled.because("the client was closed")
}

#[cfg(test)]
mod tests;
