//! What the manager asks of its driver.

use std::sync::Arc;

use crate::Error;
use crate::lock::protocol::condition::Condition;
use crate::lock::protocol::leader::Sighting;
use crate::lock::protocol::messages::{Granted, Recalls, SessionId};
use crate::lock::protocol::report::StatusPage;
use crate::lock::protocol::word::Offer;
use crate::lock::server::store::Change;
use crate::rpc::Encode;
use crate::rpc::server::reply_cache::CallId;
use crate::rpc::transport::stream::Peer;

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
    /// Write these, and report each write with `LockManager::end_write`.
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
    Slots(Granted, Vec<Vec<u16>>),
    Recalls(Recalls),
    Page(StatusPage),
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
