//! The calls of one client, in the three forms that clients number them in.

use slab::Slab;

use super::ids::CallId;
use super::record::{CallRecord, CallStage, CallVerdict};
use super::saved::SavedReply;
use super::window::Window;
use crate::rpc::protocol::wire::{Lane, RequestHeader};

pub enum ClientCalls {
    /// An extended client's, by lane number.
    Lanes(Vec<CallRecord>),
    /// A classic client's, all on lane 0.
    Window(Window),
    /// Nothing is resent, so only running calls are kept. Xids may repeat, so the index stands in for a lane.
    Anonymous(Slab<CallRecord>),
}

impl ClientCalls {
    pub fn is_extended(&self) -> bool {
        matches!(self, Self::Lanes(_))
    }

    pub fn lane_count(&self) -> usize {
        if let Self::Lanes(lanes) = self { lanes.len() } else { 0 }
    }

    pub fn widen(&mut self, count: usize) {
        if let Self::Lanes(lanes) = self {
            lanes.resize_with(count.max(lanes.len()), CallRecord::default);
        }
    }

    /// Those that are running or done.
    pub fn iter(&self) -> impl Iterator<Item = (Lane, &CallRecord)> {
        let all: Box<dyn Iterator<Item = (usize, &CallRecord)>> = match self {
            Self::Lanes(lanes) => Box::new(lanes.iter().enumerate()),
            Self::Window(window) => Box::new(window.calls().iter().map(|call| (0, call))),
            Self::Anonymous(calls) => Box::new(calls.iter()),
        };
        all.filter(|(_, call)| !matches!(call.stage, CallStage::Forgotten))
            .map(|(lane, call)| (Lane(lane as u32), call))
    }

    /// The calls that the request acknowledges go to `removed`.
    #[inline(always)]
    pub fn check(
        &mut self,
        request: RequestHeader,
        mut removed: impl FnMut(Lane, CallRecord),
    ) -> (Lane, CallVerdict<'_>) {
        let (xid, lane) = (request.xid, if self.is_extended() { request.lane() } else { Lane::FIRST });
        match self {
            Self::Lanes(lanes) => (
                lane,
                lanes[lane.index()].check_and_record(
                    xid,
                    #[inline(always)]
                    |old| removed(lane, old),
                ),
            ),
            Self::Window(window) => {
                (lane, window.check_and_record(xid, request.xid_rep, |old| removed(lane, old)))
            }
            Self::Anonymous(calls) => (Lane(calls.insert(CallRecord::running(xid)) as u32), CallVerdict::New),
        }
    }

    #[inline]
    pub fn get_mut(&mut self, call: CallId) -> Option<&mut CallRecord> {
        let record = match self {
            Self::Lanes(lanes) => lanes.get_mut(call.lane.index()),
            Self::Window(window) => window.get_mut(call.xid),
            Self::Anonymous(calls) => calls.get_mut(call.lane.index()),
        };
        record.filter(|record| record.xid == call.xid)
    }

    /// `None` unless the call is running. A reply that makes room for this one goes to `removed`.
    #[inline]
    pub fn save(
        &mut self,
        call: CallId,
        reply: SavedReply,
        removed: impl FnOnce(CallRecord),
    ) -> Option<&mut SavedReply> {
        match self {
            Self::Window(window) => window.save(call.xid, reply, removed),
            _ => self.get_mut(call)?.save(reply),
        }
    }

    pub fn forget(&mut self, call: CallId) -> Option<CallRecord> {
        match self {
            Self::Lanes(lanes) => lanes.get_mut(call.lane.index())?.forget(call.xid),
            Self::Window(window) => window.forget(call.xid),
            Self::Anonymous(calls) => calls.try_remove(call.lane.index()),
        }
    }
}
