//! The calls of one client, in the three forms that clients number them in.

use slab::Slab;

use super::ids::CallId;
use super::record::{CallRecord, Stage};
use super::window::Window;
use crate::rpc::protocol::wire::Lane;

pub enum Calls {
    /// An extended client's, by lane number.
    Lanes(Vec<CallRecord>),
    /// A classic client's, all on lane 0.
    Window(Window),
    /// Nothing is resent, so only running calls are kept. Xids may repeat, so the index stands in for a lane.
    Anonymous(Slab<CallRecord>),
}

impl Calls {
    pub fn lanes(&self) -> &[CallRecord] {
        if let Self::Lanes(lanes) = self { lanes } else { &[] }
    }

    /// Those that are running or done.
    pub fn iter(&self) -> impl Iterator<Item = (Lane, &CallRecord)> {
        let window = if let Self::Window(window) = self { Some(window.calls()) } else { None };
        let lanes =
            (0..).map(Lane).zip(self.lanes()).filter(|(_, call)| !matches!(call.stage, Stage::Forgotten));
        let anonymous = if let Self::Anonymous(calls) = self { Some(calls) } else { None };
        lanes
            .chain(window.into_iter().flatten().map(|call| (Lane::FIRST, call)))
            .chain(anonymous.into_iter().flatten().map(|(index, call)| (Lane(index as u32), call)))
    }

    #[inline]
    pub fn running(&mut self, call: CallId) -> Option<&mut CallRecord> {
        let record = match self {
            Self::Lanes(lanes) => lanes.get_mut(call.lane.index()),
            Self::Window(window) => window.get_mut(call.xid),
            Self::Anonymous(calls) => calls.get_mut(call.lane.index()),
        };
        record.filter(|record| record.xid == call.xid && record.is_running())
    }

    pub fn forget(&mut self, call: CallId) -> Option<CallRecord> {
        match self {
            Self::Lanes(lanes) => lanes.get_mut(call.lane.index())?.forget(call.xid),
            Self::Window(window) => window.forget(call.xid),
            Self::Anonymous(_) => None,
        }
    }

    /// Forgets the next call of a series that drops them all. `step` counts from zero.
    pub fn forget_next(&mut self, step: u32) -> Option<(Lane, CallRecord)> {
        match self {
            Self::Lanes(lanes) => {
                let lane = lanes.get_mut(step as usize)?;
                Some((Lane(step), lane.forget(lane.xid)?))
            }
            Self::Window(window) => Some((Lane::FIRST, window.forget(window.calls().front()?.xid)?)),
            Self::Anonymous(_) => None,
        }
    }
}
