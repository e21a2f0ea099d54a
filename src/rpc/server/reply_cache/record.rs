//! One call as the server remembers it. This is all that a lane is.
//!
//! ```text
//!    its request          the reply          acknowledged, or dropped to bound memory
//!   ------------> Running ---------> Done ------------------------------------------> Forgotten
//!                    |                    the client gives up                            ^
//!                    +-------------------------------------------------------------------+
//! ```
//!
//! No arrow leads back, and a lane's xid only rises. So no call runs twice.

use std::mem;
use std::sync::Arc;

use super::ids::Ticket;
use super::saved::SavedReply;
use crate::rpc::protocol::wire::Xid;

#[derive(Debug, Default)]
pub struct CallRecord {
    pub xid: Xid,
    pub stage: Stage,
}

#[derive(Debug, Default)]
pub enum Stage {
    /// A handler has a weak reference to this, and so sees when nobody wants its reply any more.
    Running(Option<Arc<()>>),
    /// Running too, but in the service.
    InService(Ticket),
    Done(SavedReply),
    #[default]
    Forgotten,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict<'a> {
    New,
    InProgress,
    Done(&'a SavedReply),
    Forgotten,
}

impl CallRecord {
    pub fn running(xid: Xid) -> Self {
        Self { xid, stage: Stage::Running(None) }
    }

    pub fn is_running(&self) -> bool {
        matches!(self.stage, Stage::Running(_) | Stage::InService(_))
    }

    /// For a copy of its request.
    pub fn verdict(&self) -> Verdict<'_> {
        match &self.stage {
            Stage::Running(_) | Stage::InService(_) => Verdict::InProgress,
            Stage::Done(reply) => Verdict::Done(reply),
            Stage::Forgotten => Verdict::Forgotten,
        }
    }

    /// For a request on this lane, which acknowledges the lane's earlier calls.
    #[inline(always)]
    pub fn check_and_record(&mut self, xid: Xid, removed: impl FnOnce(Self)) -> Verdict<'_> {
        if xid > self.xid {
            removed(mem::replace(self, Self::running(xid)));
            return Verdict::New;
        }
        if xid == self.xid { self.verdict() } else { Verdict::Forgotten }
    }

    /// The lane's calls up to this one never run from now on, even if their requests are yet to come.
    pub fn forget(&mut self, xid: Xid) -> Option<Self> {
        if xid < self.xid {
            return None;
        }
        Some(mem::replace(self, Self { xid, stage: Stage::Forgotten }))
    }

    /// `None` unless this is that call, and it is running.
    #[inline]
    pub fn save(&mut self, xid: Xid, reply: SavedReply) -> Option<&mut SavedReply> {
        if self.xid != xid || !self.is_running() {
            return None;
        }
        self.stage = Stage::Done(reply);
        let Stage::Done(saved) = &mut self.stage else { unreachable!() };
        Some(saved)
    }
}
