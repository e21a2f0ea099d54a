//! What the manager asks of its driver.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::lock::protocol::condition::Condition;
use crate::lock::protocol::leader::Sighting;
use crate::lock::protocol::messages::{Granted, OK, Recalls, SessionId};
use crate::lock::protocol::report::Page;
use crate::lock::protocol::terms::Slot;
use crate::lock::protocol::word::Offer;
use crate::lock::server::store::Change;
use crate::rpc::Encode;
use crate::rpc::server::reply_cache::CallId;
use crate::rpc::transport::stream::Peer;
use crate::{Error, Result};

#[derive(Debug)]
pub enum Effect {
    Reply {
        call: CallId,
        status: i32,
        result: Outcome,
    },
    Fail {
        call: CallId,
        error: Error,
    },
    /// Write these, and report the count with `LockManager::stored`.
    Store(Change),
    /// Call `LockManager::process_died` if this peer's lifeline ends before the session does.
    WatchProcess {
        session: SessionId,
        peer: Arc<Peer>,
    },
    SessionEnded(SessionId),
}

#[derive(Debug)]
pub enum Outcome {
    Nothing,
    /// The lab's `int`.
    Int(u32),
    Number(u64),
    /// To a reclaim: the lease has started again.
    Renewed,
    Granted(Granted),
    /// A grant, with the word by which its client may take it again.
    Lent(Granted, Offer),
    /// A grant, with the slots of each of its locks.
    Slots(Granted, Vec<Vec<Slot>>),
    Recalls(Recalls),
    Page(Page),
    Leader(Option<Sighting>),
    Condition(Box<Condition>),
    /// With the RETRY that ends an acquire: why the server grants nothing, if it does not.
    Outage(Option<String>),
}

impl Encode for Outcome {
    #[inline]
    fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Self::Nothing => {}
            Self::Renewed => true.encode(out),
            Self::Int(int) => int.encode(out),
            Self::Number(number) => number.encode(out),
            Self::Granted(granted) => granted.encode(out),
            Self::Lent(granted, offer) => (granted, offer).encode(out),
            Self::Slots(granted, slots) => (granted, slots).encode(out),
            Self::Leader(leader) => leader.encode(out),
            Self::Recalls(recalls) => recalls.encode(out),
            Self::Page(page) => page.encode(out),
            Self::Condition(condition) => condition.encode(out),
            Self::Outage(outage) => outage.encode(out),
        }
    }
}

#[derive(Default)]
pub struct Effects(VecDeque<Effect>);

impl Effects {
    pub fn push(&mut self, effect: Effect) {
        self.0.push_back(effect);
    }

    pub fn reply(&mut self, call: CallId, status: i32, result: Outcome) {
        self.push(Effect::Reply { call, status, result });
    }

    #[inline]
    pub fn answer(&mut self, call: CallId, result: Result<Outcome>) {
        match result {
            Ok(result) => self.reply(call, OK, result),
            Err(error) => self.fail(call, error),
        }
    }

    pub fn fail(&mut self, call: CallId, error: Error) {
        self.push(Effect::Fail { call, error });
    }

    pub fn pop(&mut self) -> Option<Effect> {
        self.0.pop_front()
    }
}
