//! The record of one request, from its start to its end.

use super::errors;
use super::grant::Extras;
use super::leaders::Observe;
use super::uses::Waiting;
use crate::lock::protocol::messages::{Granted, Message, Recall, decode_result};
use crate::lock::protocol::name::{Grants, Locks, Name, Token};
use crate::lock::protocol::terms::{Amendment, Attachment, Slot, Terms};
use crate::lock::protocol::word::{self, Offer};
use crate::rpc::protocol::wire::printable;
use crate::sys::{ThreadId, Time};
use crate::{Error, ErrorKind, Result};

/// Names an acquire begun with [`Client::start`](crate::lock::Client::start).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub(crate) u64);

/// Takes a result under the client's mutex, so it must not block or run the program's code.
pub type OnResult = Box<dyn FnOnce(Result<Token>) + Send>;

/// Who is to have an op's result.
pub enum Recipient {
    /// It waits for it.
    Thread(Waiting),
    /// The program collects it.
    Queue,
    Listener(OnResult),
    /// Nobody asked, or the program has had its result. The op lives on to release, or to undo a grant.
    Nobody,
}

impl Recipient {
    #[inline]
    pub fn waiting(&self) -> Option<Waiting> {
        if let Self::Thread(waiting) = self { Some(*waiting) } else { None }
    }

    pub fn thread(&self) -> Option<ThreadId> {
        self.waiting().map(|waiting| waiting.thread)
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
        body: Box<[u8]>,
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
    pub kind: OpKind,
    pub recipient: Recipient,
    pub stage: OpStage,
    pub started: Time,
    pub timer: Time,
    /// Why the server was asked to end it: `Retry` after a timeout, or `Cancelled`.
    pub cancelled: Option<ErrorKind>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpStage {
    /// An acquire that waits here, in the line for a cached lock.
    InLine,
    Unsent,
    Sent,
}

pub enum OpKind {
    Acquire(Acquiring),
    Release(Grants),
    Amend(Name, Token, Box<Amendment>),
    Observe(Box<Observe>),
    /// Safe to repeat on another server.
    Query(Box<Message>),
}

pub struct Acquiring {
    pub locks: Locks,
    pub terms: Option<Box<Terms>>,
    pub is_try: bool,
    /// It has a place in the line for its one lock.
    pub is_in_line: bool,
    /// Boxed, so that an op is small enough to move cheaply.
    pub in_flight: Option<Box<InFlight>>,
}

/// What went with an acquire when it was last sent, and what has come for it since.
#[derive(Default)]
pub struct InFlight {
    /// The releases that rode with it.
    pub carried: Grants,
    /// Recalls of its locks that name no known grant. Most crossed a release, but one may have overtaken its own.
    pub recalls: Vec<Recall>,
}

impl Op {
    pub fn as_acquire(&self) -> Option<&Acquiring> {
        if let OpKind::Acquire(acquire) = &self.kind { Some(acquire) } else { None }
    }

    pub fn wants(&self, name: &Name) -> bool {
        self.as_acquire().is_some_and(|acquire| acquire.locks.iter().any(|lock| lock.0 == *name))
    }

    /// The grant that it would replace.
    pub fn upgrades(&self) -> Option<Token> {
        self.as_acquire()?.terms.as_ref()?.upgrades
    }

    pub fn is_release(&self) -> bool {
        match &self.kind {
            OpKind::Release(_) => true,
            OpKind::Amend(.., amendment) => **amendment == Amendment::Decline,
            _ => false,
        }
    }

    pub fn needs_session(&self) -> bool {
        !matches!(self.kind, OpKind::Query(_) | OpKind::Observe(_))
    }

    pub fn was_sent(&self) -> bool {
        self.stage == OpStage::Sent
    }

    pub fn can_be_cancelled(&self) -> bool {
        matches!(self.kind, OpKind::Acquire(_) | OpKind::Observe(_)) && !self.recipient.is_nobody()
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
        match &self.kind {
            OpKind::Acquire(acquire) => errors::gave_up(&acquire.locks, why),
            OpKind::Observe(observe) => observe.gave_up(why),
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
}

type SlotsOfEach = Vec<Vec<Slot>>;

impl Acquiring {
    pub fn has_time_limit(&self) -> bool {
        self.terms.as_ref().is_some_and(|terms| terms.has_time_limit())
    }

    /// For the grant of one of its locks, given the slots of each.
    #[inline]
    pub fn extras(&self, index: usize, slots: &Option<SlotsOfEach>) -> Option<Box<Extras>> {
        let terms = self.terms.as_ref().filter(|terms| !terms.is_plain())?;
        let attachment = Attachment {
            slot_count: terms.slots_of(index).map_or(0, |slots| slots.count),
            slots: slots.as_ref().map_or_else(Vec::new, |slots| slots[index].clone()),
            value: terms.value.clone(),
            ..Attachment::default()
        };
        Some(Box::new(Extras { attachment, has_time_limit: self.has_time_limit(), successor: None }))
    }

    /// Those that overtook the grant with this token.
    #[inline]
    pub fn recalls_of(&self, token: Token) -> impl Iterator<Item = &Recall> {
        let recalls = self.in_flight.as_ref().map_or(&[][..], |in_flight| &in_flight.recalls);
        recalls.iter().filter(move |recall| recall.token == token)
    }

    /// With the slots of each lock, if it asked for any.
    #[inline]
    pub fn decode_grant(&self, body: &[u8]) -> Result<(Granted, Option<Offer>, Option<SlotsOfEach>)> {
        let Some(terms) = self.terms.as_ref().filter(|terms| !terms.slots.is_empty()) else {
            let (granted, offer) = word::decode_grant(body)?;
            return Ok((granted, offer, None));
        };
        let (granted, slots): (_, SlotsOfEach) = decode_result(body)?;
        let asked = terms.slots.iter().map(|slots| slots.map_or(0, |slots| slots.take.into()));
        if !slots.iter().map(Vec::len).eq(asked) {
            return Err(ErrorKind::BadReply.because("the server granted other slots than were asked for"));
        }
        Ok((granted, None, Some(slots)))
    }
}
