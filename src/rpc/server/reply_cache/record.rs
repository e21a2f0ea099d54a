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

use super::ids::ServiceTicket;
use super::saved::SavedReply;
use crate::rpc::protocol::wire::Xid;

#[derive(Debug, Default)]
pub struct CallRecord {
    pub xid: Xid,
    pub stage: CallStage,
}

#[derive(Debug, Default)]
pub enum CallStage {
    /// A handler has a weak reference to this, and so sees when nobody wants its reply any more.
    Running(Option<Arc<()>>),
    /// Running too, but in the service.
    InService(ServiceTicket),
    Done(SavedReply),
    #[default]
    Forgotten,
}

#[derive(Debug, PartialEq, Eq)]
pub enum CallVerdict<'a> {
    New,
    InProgress,
    Done(&'a SavedReply),
    Forgotten,
}

impl CallRecord {
    pub fn running(xid: Xid) -> Self {
        Self { xid, stage: CallStage::Running(None) }
    }

    pub fn is_running(&self) -> bool {
        matches!(self.stage, CallStage::Running(_) | CallStage::InService(_))
    }

    /// For a copy of its request.
    pub fn verdict(&self) -> CallVerdict<'_> {
        match &self.stage {
            CallStage::Running(_) | CallStage::InService(_) => CallVerdict::InProgress,
            CallStage::Done(reply) => CallVerdict::Done(reply),
            CallStage::Forgotten => CallVerdict::Forgotten,
        }
    }

    /// For a request on this lane, which acknowledges the lane's earlier calls.
    #[inline(always)]
    pub fn check_and_record(&mut self, xid: Xid, removed: impl FnOnce(Self)) -> CallVerdict<'_> {
        if xid > self.xid {
            removed(mem::replace(self, Self::running(xid)));
            return CallVerdict::New;
        }
        if xid == self.xid { self.verdict() } else { CallVerdict::Forgotten }
    }

    /// The lane's calls up to this one never run from now on, even if their requests are yet to come.
    pub fn forget(&mut self, xid: Xid) -> Option<Self> {
        if xid < self.xid {
            return None;
        }
        Some(mem::replace(self, Self { xid, stage: CallStage::Forgotten }))
    }

    /// `None` unless it is running.
    #[inline]
    pub fn save(&mut self, reply: SavedReply) -> Option<&mut SavedReply> {
        if !self.is_running() {
            return None;
        }
        self.stage = CallStage::Done(reply);
        let CallStage::Done(saved) = &mut self.stage else { unreachable!() };
        Some(saved)
    }
}
