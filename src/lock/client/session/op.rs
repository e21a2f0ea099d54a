//! The record of one request, from its start to its end.

use super::errors;
use super::leaders::Observe;
use crate::lock::protocol::messages::{Granted, Message, decode_result};
use crate::lock::protocol::name::{Grants, Locks, Mode, Name, Token};
use crate::lock::protocol::terms::{Amendment, Attachment, Slot, Terms};
use crate::lock::protocol::word::{self, Offer};
use crate::rpc::protocol::wire::printable;
use crate::sys::{ThreadId, Time};
use crate::{Error, ErrorKind, Result};

/// Names an acquire begun with [`Client::start`](crate::lock::Client::start).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub(crate) u64);

/// Takes a result under the client's mutex, so it must not block or run the program's code.
pub type Listener = Box<dyn FnOnce(Result<Token>) + Send>;

/// Who is to have an op's result.
pub enum Recipient {
    /// It waits for it.
    Thread(ThreadId),
    /// The program collects it.
    Queue,
    Listener(Listener),
    /// Nobody asked, or the program has had its result. The op lives on to release, or to undo a grant.
    Nobody,
}

impl Recipient {
    pub fn thread(&self) -> Option<ThreadId> {
        if let Self::Thread(thread) = self { Some(*thread) } else { None }
    }

    pub fn is_nobody(&self) -> bool {
        matches!(self, Self::Nobody)
    }
}

#[derive(Debug)]
pub enum Done {
    /// A grant's, or a leader's.
    Token(Token),
    Released,
    Answer {
        status: i32,
        body: Vec<u8>,
    },
}

impl Done {
    /// 0 if it has none.
    pub fn token(self) -> Token {
        if let Self::Token(token) = self { token } else { Token::NONE }
    }
}

pub struct Op {
    pub id: RequestId,
    pub task: Task,
    pub recipient: Recipient,
    pub stage: Stage,
    pub started: Time,
    pub timer: Time,
    /// Why the server was asked to end it: `Retry` after a timeout, or `Cancelled`.
    pub cancelled: Option<ErrorKind>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// An acquire that waits here, in the line for a cached lock.
    Local,
    Unsent,
    Sent,
}

pub enum Task {
    Acquire(Acquire),
    Release(Grants),
    Amend(Name, Token, Box<Amendment>),
    Observe(Box<Observe>),
    /// Safe to repeat on another server.
    Query(Box<Message>),
}

/// What a grant has if it is not a plain one.
#[derive(Default)]
pub struct Extras {
    pub attachment: Attachment,
    pub has_time_limit: bool,
    /// It was upgraded on its way back, and this token must go back with it.
    pub successor: Option<Token>,
}

pub struct Acquire {
    pub locks: Locks,
    pub terms: Option<Box<Terms>>,
    pub is_try: bool,
    /// It has a place in the line for its one lock.
    pub is_in_line: bool,
    /// The releases that rode with it. Boxed, so that an op is small enough to move cheaply.
    pub carried: Option<Box<Grants>>,
}

impl Op {
    pub fn as_acquire(&self) -> Option<&Acquire> {
        if let Task::Acquire(acquire) = &self.task { Some(acquire) } else { None }
    }

    pub fn wants(&self, name: &Name) -> bool {
        self.as_acquire().is_some_and(|acquire| acquire.locks.iter().any(|lock| lock.0 == *name))
    }

    /// The grant that it would replace.
    pub fn upgrades(&self) -> Option<Token> {
        self.as_acquire()?.terms.as_ref()?.upgrades
    }

    pub fn is_release(&self) -> bool {
        match &self.task {
            Task::Release(_) => true,
            Task::Amend(.., amendment) => **amendment == Amendment::Decline,
            _ => false,
        }
    }

    pub fn needs_session(&self) -> bool {
        !matches!(self.task, Task::Query(_) | Task::Observe(_))
    }

    pub fn was_sent(&self) -> bool {
        self.stage == Stage::Sent
    }

    pub fn can_be_cancelled(&self) -> bool {
        matches!(self.task, Task::Acquire(_) | Task::Observe(_)) && !self.recipient.is_nobody()
    }

    /// An acquire that only a grant or its timeout will end.
    pub fn is_waiting(&self) -> bool {
        self.cancelled.is_none() && self.as_acquire().is_some_and(|acquire| !acquire.is_try)
    }

    pub fn waits_for_ever(&self) -> bool {
        self.is_waiting() && self.timer == Time::NEVER
    }

    /// The error for a wait that was ended.
    pub fn gave_up(&self, why: ErrorKind) -> Error {
        match &self.task {
            Task::Acquire(acquire) => errors::gave_up(&acquire.locks, why),
            Task::Observe(observe) => observe.gave_up(why),
            _ => unreachable!("only a wait is given up"),
        }
    }

    /// The error for an acquire that an extended server answered with RETRY.
    pub fn refusal(&self, body: &[u8]) -> Error {
        let why = self.cancelled.unwrap_or(ErrorKind::Retry);
        match decode_result::<Option<String>>(body) {
            Ok(Some(outage)) if why == ErrorKind::Retry => {
                errors::in_outage(&self.gave_up(why), &printable(outage.as_bytes()))
            }
            Err(error) if why == ErrorKind::Retry => error,
            _ => self.gave_up(why),
        }
    }

    pub fn classic_message(&self, clt: u32) -> Result<Message> {
        match &self.task {
            Task::Acquire(Acquire { locks, terms: None, .. }) => {
                Ok(Message::ClassicAcquire { clt, lid: classic_id(locks, !self.waits_for_ever())? })
            }
            Task::Release(grants) => {
                Ok(Message::ClassicRelease { clt, lid: grants[0].0.id().ok_or_else(errors::classic_server)? })
            }
            Task::Query(message) if matches!(**message, Message::ClassicStat { .. }) => {
                Ok((**message).clone())
            }
            _ => Err(errors::classic_server()),
        }
    }
}

impl Acquire {
    pub fn has_time_limit(&self) -> bool {
        self.terms.as_ref().is_some_and(|terms| terms.has_time_limit())
    }

    /// For the grant of one of its locks, given the slots of each.
    #[inline]
    pub fn extras(&self, index: usize, slots: &[Vec<Slot>]) -> Option<Box<Extras>> {
        let terms = self.terms.as_ref().filter(|terms| !terms.is_plain())?;
        let attachment = Attachment {
            slot_count: terms.slots_of(index).map_or(0, |slots| slots.count),
            slots: slots.get(index).cloned().unwrap_or_default(),
            value: terms.value.clone(),
            ..Attachment::default()
        };
        Some(Box::new(Extras { attachment, has_time_limit: self.has_time_limit(), successor: None }))
    }

    /// With the slots of each lock, if it asked for any.
    #[inline(always)]
    pub fn decode_grant(&self, body: &[u8]) -> Result<(Granted, Option<Offer>, Vec<Vec<Slot>>)> {
        let Some(terms) = self.terms.as_ref().filter(|terms| !terms.slots.is_empty()) else {
            let (granted, offer) = word::decode_grant(body)?;
            return Ok((granted, offer, Vec::new()));
        };
        let (granted, slots): (_, Vec<Vec<Slot>>) = decode_result(body)?;
        let asked = terms.slots.iter().map(|slots| slots.map_or(0, |slots| slots.take.into()));
        if !slots.iter().map(Vec::len).eq(asked) {
            return Err(ErrorKind::BadReply.because("the server granted other slots than were asked for"));
        }
        Ok((granted, None, slots))
    }
}

/// The lock's number, if a classic server can serve such an acquire.
pub fn classic_id(locks: &[(Name, Mode)], may_stop_waiting: bool) -> Result<u64> {
    match locks {
        [(name, Mode::Exclusive)] if !may_stop_waiting => name.id().ok_or_else(errors::classic_server),
        _ => Err(errors::classic_server()),
    }
}
