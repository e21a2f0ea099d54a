//! The server that a session is bound to, and how long it has left calls unanswered.
//!
//! A call has no record here: its [`CallTag`] travels with it through the RPC client, and comes back with the reply.

use std::collections::VecDeque;

use super::errors;
use super::lease::LeaseCall;
use super::op::RequestId;
use crate::Result;
use crate::lock::protocol::messages::{Message, Term};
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CallTag {
    pub purpose: CallPurpose,
    /// For a *prompt* call, which a healthy server answers at once; else `NEVER`.
    pub made_at: Time,
    epoch: u32,
}

/// Makes a call to the bound server, given its procedure and arguments.
pub trait Outlet: FnMut(CallTag, u32, &dyn Encode) {}

impl<F: FnMut(CallTag, u32, &dyn Encode)> Outlet for F {}

#[derive(Default)]
pub struct BoundServer {
    binding: Option<Binding>,
    /// The answers to calls of an earlier one are ignored.
    epoch: u32,
    /// When each unanswered prompt call was made.
    prompt: VecDeque<Time>,
}

impl BoundServer {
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

    pub fn check_extended(&self) -> Result<()> {
        if self.is_classic() { Err(errors::unsupported()) } else { Ok(()) }
    }

    /// Every call is forgotten, also if the binding is the same.
    pub fn set_binding(&mut self, binding: Option<Binding>) {
        *self = Self { binding, epoch: self.epoch.wrapping_add(1), prompt: VecDeque::new() };
    }

    #[inline]
    pub fn begin_call(&mut self, now: Time, purpose: CallPurpose, is_prompt: bool) -> CallTag {
        assert!(self.binding.is_some(), "a call was made with no server");
        if is_prompt {
            self.prompt.push_back(now);
        }
        CallTag { purpose, made_at: if is_prompt { now } else { Time::NEVER }, epoch: self.epoch }
    }

    #[inline(never)]
    pub fn send(&mut self, now: Time, purpose: CallPurpose, message: &Message, out: &mut impl Outlet) {
        out(self.begin_call(now, purpose, message.is_prompt()), message.procedure(), message);
    }

    /// False if the call was forgotten.
    #[inline]
    pub fn end_call(&mut self, tag: CallTag) -> bool {
        if tag.epoch != self.epoch {
            return false;
        }
        if self.prompt.front() == Some(&tag.made_at) {
            self.prompt.pop_front();
        } else if tag.made_at != Time::NEVER
            && let Some(index) = self.prompt.iter().position(|&made_at| made_at == tag.made_at)
        {
            self.prompt.remove(index);
        }
        true
    }

    /// No prompt call is in flight.
    pub fn is_quiet(&self) -> bool {
        self.prompt.is_empty()
    }

    /// When the oldest prompt call that is in flight was made; else `NEVER`.
    pub fn silent_since(&self) -> Time {
        self.prompt.front().copied().unwrap_or(Time::NEVER)
    }
}
