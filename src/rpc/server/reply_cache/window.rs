//! The lab's sliding reply window, which a classic client has in place of lanes.

use std::collections::VecDeque;

use super::record::{CallRecord, CallVerdict};
use super::saved::SavedReply;
use crate::limits::{MAX_CALLS_PER_CLIENT, MAX_SAVED_PER_WINDOW};
use crate::rpc::protocol::wire::Xid;

#[derive(Debug, Default)]
pub struct Window {
    /// An xid at or below this that has no record is forgotten. It only rises.
    floor: Xid,
    /// Running or done, in xid order.
    calls: VecDeque<CallRecord>,
    saved: u32,
}

impl Window {
    /// The lab's `checkduplicate_and_update`: the client is finished with every call up to and
    /// including `xid_rep`. Calls that leave the window go to `removed`.
    pub fn check_and_record(
        &mut self,
        xid: Xid,
        xid_rep: Xid,
        mut removed: impl FnMut(CallRecord),
    ) -> CallVerdict<'_> {
        self.floor = self.floor.max(xid_rep);
        while self.calls.front().is_some_and(|call| call.xid <= xid_rep) {
            removed(self.remove_at(0));
        }
        match self.position(xid) {
            Ok(index) => self.calls[index].verdict(),
            Err(_) if xid <= self.floor => CallVerdict::Forgotten,
            Err(_) if self.calls.len() >= MAX_CALLS_PER_CLIENT + MAX_SAVED_PER_WINDOW => {
                self.floor = xid;
                CallVerdict::Forgotten
            }
            Err(index) => {
                self.calls.insert(index, CallRecord::running(xid));
                CallVerdict::New
            }
        }
    }

    /// Saves the reply to a running call, unless the client has given up on it.
    pub fn save(
        &mut self,
        xid: Xid,
        reply: SavedReply,
        removed: impl FnOnce(CallRecord),
    ) -> Option<&mut SavedReply> {
        if self.saved as usize >= MAX_SAVED_PER_WINDOW {
            // Calls below the floor are long ones that finished lately, so they are spared.
            let first = self.calls.partition_point(|call| call.xid <= self.floor);
            let oldest = self.calls.range(first..).find(|call| !call.is_running());
            if let Some(call) = oldest.map(|call| call.xid).and_then(|xid| self.forget(xid)) {
                removed(call);
            }
        }
        let index = self.position(xid).ok()?;
        let saved = self.calls[index].save(reply)?;
        self.saved += 1;
        Some(saved)
    }

    /// Drops one call. The floor rises over it, so a retry is refused and never run.
    pub fn forget(&mut self, xid: Xid) -> Option<CallRecord> {
        self.floor = self.floor.max(xid);
        let call = self.remove_at(self.position(xid).ok()?);
        if self.calls.is_empty() {
            self.calls.shrink_to_fit();
        }
        Some(call)
    }

    pub fn get_mut(&mut self, xid: Xid) -> Option<&mut CallRecord> {
        let index = self.position(xid).ok()?;
        self.calls.get_mut(index)
    }

    pub fn calls(&self) -> &VecDeque<CallRecord> {
        &self.calls
    }

    fn position(&self, xid: Xid) -> Result<usize, usize> {
        self.calls.binary_search_by_key(&xid, |call| call.xid)
    }

    fn remove_at(&mut self, index: usize) -> CallRecord {
        let call = self.calls.remove(index).expect("the index was found just now");
        assert!(call.xid <= self.floor, "a call that left the window could run again");
        self.saved -= u32::from(!call.is_running());
        call
    }
}

#[cfg(test)]
mod tests;
