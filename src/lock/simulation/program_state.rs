//! Where a client's program has got to.

use std::time::Duration;

use super::event::Micros;
use super::promises::Share;
use crate::lock::client::session::{RequestId, Watch};
use crate::lock::protocol::name::{Grants, Locks, Name, Token};

/// One acquire that has not been released.
#[derive(Clone, Debug)]
pub struct Use {
    pub locks: Locks,
    pub token: Token,
    /// The same, except for a classic client, which is told none.
    pub true_token: Token,
    /// For each lock.
    pub shares: Vec<Share>,
}

#[derive(Debug)]
pub enum ProgramThread {
    Resting,
    Acquiring { op: RequestId, locks: Locks, timeout: Duration, started: Micros, cancelled: bool },
    Holding(Use),
    Amending(RequestId, Use),
    Flushing(Grants),
    Releasing(RequestId),
    Breaking(RequestId, Option<Name>),
    Finished,
}

#[derive(Default)]
pub struct LockProgram {
    pub threads: Vec<ProgramThread>,
    /// Threads whose acquire has just succeeded.
    pub granted: Vec<usize>,
    /// It gave up on a classic acquire.
    pub careless: bool,
    pub closing: bool,
    pub closed: bool,
    /// A bit for each thread that has been granted a lock since the faults were healed.
    pub proven: u8,
    pub callbacks: usize,
    /// The lock that it last released by its word.
    pub put_back: Option<Locks>,
    /// It was failed in a deadlock, and has yet to release everything.
    pub backs_off: bool,
    pub watch: Option<RequestId>,
    pub watched: Option<Watch>,
}

impl ProgramThread {
    pub fn op(&self) -> Option<RequestId> {
        match *self {
            Self::Acquiring { op, .. }
            | Self::Amending(op, _)
            | Self::Releasing(op)
            | Self::Breaking(op, _) => Some(op),
            _ => None,
        }
    }
}
