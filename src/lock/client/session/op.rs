//! What a request asks for, who is to have its result, and how it is written and answered.

use super::errors;
use super::grant::Grant;
use super::leaders::LeaderWait;
use super::uses::Waiting;
use crate::lock::protocol::messages::{
    self, Granted, Message, Recall, RequestNumber, SessionId, decode_result,
};
use crate::lock::protocol::name::{Grants, Locks, Mode, Name, Token};
use crate::lock::protocol::terms::{Amendment, Attachment, Terms};
use crate::lock::protocol::word::{self, Offer};
use crate::rpc::Encode;
use crate::sys::ThreadId;
use crate::{Error, ErrorKind, Result};

/// Names an acquire begun with [`Client::start`](crate::lock::Client::start).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub(crate) u64);

/// Who is to have an op's result.
pub enum Recipient {
    /// It waits for it.
    Thread(Waiting),
    /// The program collects it.
    Queue,
    /// It is called under the client's mutex, so it must not block or run the program's code.
    Listener(Box<dyn FnOnce(Result<Token>) + Send>),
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
    /// A query's.
    Answer(Box<[u8]>),
}

impl Done {
    /// 0 if it has none.
    pub fn token(self) -> Token {
        if let Self::Token(token) = self { token } else { Token::NONE }
    }
}

pub enum OpKind {
    Acquire(Acquiring),
    Release(Grants),
    Amend(Name, Token, Box<Amendment>),
    Observe(Box<LeaderWait>),
    /// Safe to repeat on another server.
    Query(Box<Message>),
}

impl OpKind {
    /// Calls `send` with its procedure, its arguments, and whether a healthy server answers it at once.
    #[inline]
    pub fn write(&self, session: SessionId, id: RequestId, send: impl FnOnce(u32, &dyn Encode, bool)) {
        let message = match self {
            // These two are written from their own fields, which spares a pair the copies in a `Message`.
            Self::Acquire(acquire) => {
                let (carried, terms) = (acquire.carried(), acquire.terms());
                let head = (session, RequestNumber(id.0), acquire.is_try);
                let write = |out: &mut _| messages::write_acquire(out, carried, head, &acquire.locks, terms);
                return send(messages::acquire_procedure(carried, terms), &Written(write), false);
            }
            Self::Release(grants) => {
                let write = |out: &mut _| messages::write_release(out, session, grants);
                return send(messages::RELEASE, &Written(write), true);
            }
            Self::Amend(name, token, amendment) => &Message::Amend {
                session,
                name: name.clone(),
                token: *token,
                amendment: (**amendment).clone(),
            },
            Self::Observe(wait) => &wait.message(RequestNumber(id.0)),
            Self::Query(message) => &**message,
        };
        send(message.procedure(), message, message.is_prompt());
    }

    /// `None` if the lab's server cannot serve it. That server knows this client as `clt`.
    pub fn classic_message(&self, clt: u32, waits_for_ever: bool) -> Option<Message> {
        match self {
            Self::Acquire(Acquiring { locks, terms: None, .. }) if waits_for_ever => match &locks[..] {
                [(name, Mode::Exclusive)] => Some(Message::ClassicAcquire { clt, lid: name.id()? }),
                _ => None,
            },
            Self::Release(grants) => Some(Message::ClassicRelease { clt, lid: grants[0].0.id()? }),
            Self::Query(message) if matches!(**message, Message::ClassicStat { .. }) => {
                Some((**message).clone())
            }
            _ => None,
        }
    }

    pub fn as_acquire(&self) -> Option<&Acquiring> {
        if let Self::Acquire(acquire) = self { Some(acquire) } else { None }
    }

    pub fn wants(&self, name: &Name) -> bool {
        self.as_acquire().is_some_and(|acquire| acquire.locks.iter().any(|lock| lock.0 == *name))
    }

    /// The grant that it would replace.
    pub fn upgrades(&self) -> Option<Token> {
        self.as_acquire()?.terms()?.upgrades
    }

    pub fn is_release(&self) -> bool {
        match self {
            Self::Release(_) => true,
            Self::Amend(.., amendment) => **amendment == Amendment::Decline,
            _ => false,
        }
    }

    pub fn needs_session(&self) -> bool {
        !matches!(self, Self::Query(_) | Self::Observe(_))
    }

    /// The error for a wait that was ended.
    pub fn gave_up(&self, why: ErrorKind) -> Error {
        match self {
            Self::Acquire(acquire) => errors::gave_up(&acquire.locks, why),
            Self::Observe(wait) => wait.gave_up(why),
            _ => unreachable!("only a wait is given up"),
        }
    }
}

struct Written<F>(F);

impl<F: Fn(&mut Vec<u8>) -> u32> Encode for Written<F> {
    fn encode(&self, out: &mut Vec<u8>) {
        self.0(out);
    }
}

pub struct Acquiring {
    locks: Locks,
    terms: Option<Box<Terms>>,
    is_try: bool,
    /// Boxed, so that an op is small enough to move cheaply.
    in_flight: Option<Box<InFlight>>,
}

/// What went with an acquire when it was last sent, and what has come for it since.
#[derive(Default)]
struct InFlight {
    /// The releases that rode with it.
    carried: Grants,
    /// Recalls of its locks that name no known grant. Most crossed a release, but one may have overtaken its own.
    recalls: Vec<Recall>,
}

/// Empty unless slots were asked for.
type SlotsOfEach = Vec<Vec<u16>>;

impl Acquiring {
    #[inline]
    pub fn new(locks: Locks, terms: Option<Box<Terms>>, is_try: bool) -> Self {
        Self { locks, terms, is_try, in_flight: None }
    }

    pub fn locks(&self) -> &[(Name, Mode)] {
        &self.locks
    }

    pub fn terms(&self) -> Option<&Terms> {
        self.terms.as_deref()
    }

    pub fn is_try(&self) -> bool {
        self.is_try
    }

    pub fn become_try(&mut self) {
        self.is_try = true;
    }

    /// Just before it is sent.
    #[inline]
    pub fn carry(&mut self, releases: Option<Grants>) {
        self.in_flight = releases.map(|carried| Box::new(InFlight { carried, recalls: Vec::new() }));
    }

    fn carried(&self) -> &[(Name, Token)] {
        self.in_flight.as_ref().map_or(&[], |in_flight| &in_flight.carried)
    }

    pub fn take_carried(&mut self) -> Grants {
        self.in_flight.as_mut().map(|in_flight| std::mem::take(&mut in_flight.carried)).unwrap_or_default()
    }

    pub fn note_recall(&mut self, recall: &Recall) {
        self.in_flight.get_or_insert_default().recalls.push(recall.clone());
    }

    /// Those that overtook the grant with this token.
    #[inline]
    pub fn recalls_of(&self, token: Token) -> impl Iterator<Item = &Recall> {
        let recalls = self.in_flight.as_ref().map_or(&[][..], |in_flight| &in_flight.recalls);
        recalls.iter().filter(move |recall| recall.token == token)
    }

    #[inline]
    pub fn decode_grant(&self, body: &[u8]) -> Result<(Granted, Option<Offer>, SlotsOfEach)> {
        let Some(terms) = self.terms().filter(|terms| !terms.slots.is_empty()) else {
            let (granted, offer) = word::decode_grant(body)?;
            return Ok((granted, offer, Vec::new()));
        };
        let (granted, slots): (_, SlotsOfEach) = decode_result(body)?;
        let asked = terms.slots.iter().map(|slots| slots.map_or(0, |slots| slots.take.into()));
        if !slots.iter().map(Vec::len).eq(asked) {
            return Err(ErrorKind::BadReply.because("the server granted other slots than were asked for"));
        }
        Ok((granted, None, slots))
    }

    /// That of one of its locks.
    #[inline(always)]
    pub fn grant(&self, index: usize, token: Token, taker: Option<Waiting>, slots: &[Vec<u16>]) -> Grant {
        let mut grant = Grant::new(token, self.locks[index].1, taker);
        if let Some(terms) = self.terms().filter(|terms| !terms.is_plain()) {
            let attachment = Attachment {
                slot_count: terms.slots_of(index).map_or(0, |slots| slots.count),
                slots: slots.get(index).cloned().unwrap_or_default(),
                value: terms.value.clone(),
                ..Attachment::default()
            };
            grant.attach(attachment, terms.has_time_limit());
        }
        grant
    }
}
