//! The server that a session is bound to, and the calls that it has yet to answer.
//!
//! A call has no record here: its [`Tag`] travels with it through the RPC client, and comes back with the reply.

use std::collections::VecDeque;

use super::op::RequestId;
use crate::Result;
use crate::lock::protocol::messages::{Greeting, Message, SessionId, Term, VERSION, check_versions};
use crate::rpc::Encode;
use crate::sys::Time;

/// A bound RPC client of an active server, for one term.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binding {
    /// The lab's server, which knows this client as `clt`.
    Classic {
        clt: u32,
        stat_procedure: u32,
    },
    Extended {
        term: Term,
    },
}

impl Binding {
    /// `None` for a standby.
    pub fn greeted(greeting: &Greeting) -> Result<Option<Self>> {
        check_versions(VERSION, greeting.version)?;
        Ok(greeting.term.map(|term| Self::Extended { term }))
    }

    /// A classic server has none.
    pub fn term(self) -> Option<Term> {
        match self {
            Self::Classic { .. } => None,
            Self::Extended { term } => Some(term),
        }
    }
}

/// What to do with a call's reply.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CallPurpose {
    Op(RequestId),
    /// An op that went to the lab's server.
    Classic(RequestId),
    Cancel(RequestId),
    Lease(LeaseCall),
    #[default]
    Ignore,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LeaseCall {
    Open,
    Reclaim,
    Renew,
    Watch,
    Close(SessionId),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tag {
    number: u64,
    purpose: CallPurpose,
}

/// Makes a call to the bound server, given its procedure and arguments.
pub trait Outlet: FnMut(Tag, u32, &dyn Encode) {}

impl<F: FnMut(Tag, u32, &dyn Encode)> Outlet for F {}

pub struct SessionCalls {
    binding: Option<Binding>,
    /// Since when there has been no binding, or its connection has been down; else `NEVER`.
    down_since: Time,
    last_number: u64,
    /// The answers to these are ignored.
    forgotten_up_to: u64,
    /// The unanswered calls that a healthy server answers at once, with when each was made.
    prompt: VecDeque<(u64, Time)>,
    /// Those that an input has made, until the session advances.
    queued: Vec<(Tag, Message)>,
}

impl SessionCalls {
    pub fn new(now: Time) -> Self {
        Self {
            binding: None,
            down_since: now,
            last_number: 0,
            forgotten_up_to: 0,
            prompt: VecDeque::new(),
            queued: Vec::new(),
        }
    }

    pub fn binding(&self) -> Option<Binding> {
        self.binding
    }

    /// `None` with no server, or a classic one.
    pub fn term(&self) -> Option<Term> {
        self.binding?.term()
    }

    pub fn is_classic(&self) -> bool {
        matches!(self.binding, Some(Binding::Classic { .. }))
    }

    pub fn bind(&mut self, binding: Binding) {
        let is_clear = self.binding.is_none() && self.forgotten_up_to == self.last_number;
        assert!(is_clear, "a call outlived its server");
        (self.binding, self.down_since) = (Some(binding), Time::NEVER);
    }

    pub fn unbind(&mut self, now: Time) -> Option<Binding> {
        let binding = self.binding.take()?;
        self.down_since = now;
        Some(binding)
    }

    pub fn set_down_since(&mut self, since: Option<Time>) {
        if self.binding.is_some() {
            self.down_since = since.unwrap_or(Time::NEVER);
        }
    }

    /// For a call that is made at once, when none is queued.
    #[inline]
    pub fn begin(&mut self, now: Time, purpose: CallPurpose, is_prompt: bool) -> Tag {
        assert!(self.binding.is_some(), "a call was made with no server");
        self.last_number += 1;
        if is_prompt {
            self.prompt.push_back((self.last_number, now));
        }
        Tag { number: self.last_number, purpose }
    }

    #[inline(never)]
    pub fn send(&mut self, now: Time, purpose: CallPurpose, message: &Message, out: &mut impl Outlet) {
        out(self.begin(now, purpose, message.is_prompt()), message.procedure(), message);
    }

    #[inline(never)]
    pub fn queue(&mut self, now: Time, purpose: CallPurpose, message: Message) {
        let tag = self.begin(now, purpose, message.is_prompt());
        self.queued.push((tag, message));
    }

    #[inline]
    pub fn send_queued(&mut self, out: &mut impl Outlet) {
        if !self.queued.is_empty() {
            self.send_each_queued(out);
        }
    }

    #[cold]
    fn send_each_queued(&mut self, out: &mut impl Outlet) {
        for (tag, message) in self.queued.drain(..) {
            out(tag, message.procedure(), &message);
        }
    }

    /// Ends a call, unless it was forgotten. The time is when it was made, if it is a prompt one.
    #[inline]
    pub fn finish(&mut self, Tag { number, purpose }: Tag) -> Option<(CallPurpose, Time)> {
        if number <= self.forgotten_up_to {
            return None;
        }
        let prompt = match self.prompt.front() {
            None => None,
            Some(&(oldest, _)) if oldest == number => self.prompt.pop_front(),
            Some(_) => {
                let index = self.prompt.binary_search_by_key(&number, |&(number, _)| number);
                index.ok().and_then(|index| self.prompt.remove(index))
            }
        };
        Some((purpose, prompt.map_or(Time::ZERO, |(_, made_at)| made_at)))
    }

    pub fn forget_all(&mut self) {
        self.forgotten_up_to = self.last_number;
        self.prompt.clear();
        self.queued.clear();
    }

    /// No prompt call is in flight.
    pub fn is_quiet(&self) -> bool {
        self.prompt.is_empty()
    }

    pub fn down_since(&self) -> Time {
        self.down_since
    }

    /// When the oldest prompt call that is in flight was made; else `NEVER`.
    pub fn silent_since(&self) -> Time {
        self.prompt.front().map_or(Time::NEVER, |&(_, made_at)| made_at)
    }
}
