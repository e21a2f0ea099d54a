//! The sliding reply window: the one place that decides whether a request may run.

use std::collections::VecDeque;

use smallvec::SmallVec;

use crate::limits::{MAX_CALLS_PER_CLIENT, MAX_SAVED_PER_WINDOW};
use crate::rpc::protocol::wire::Xid;
use crate::sys::Time;

/// A lock reply fits without an allocation.
pub type Body = SmallVec<[u8; 16]>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SavedReply {
    pub status: i32,
    pub body: Body,
    pub saved_at: Time,
}

impl SavedReply {
    /// What it counts for against the memory limit.
    pub fn cost(&self) -> usize {
        size_of::<Entry>() + self.body.len()
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict<'a> {
    New,
    InProgress,
    Done(&'a SavedReply),
    Forgotten,
}

/// A call that is running, or with a reply, done.
#[derive(Debug)]
pub struct Entry {
    pub xid: Xid,
    pub reply: Option<SavedReply>,
}

#[derive(Debug, Default)]
pub struct Window {
    /// An xid at or below this that has no entry is forgotten. It only rises.
    floor: Xid,
    /// In xid order.
    entries: VecDeque<Entry>,
    saved: u32,
}

impl Window {
    /// The lab's `checkduplicate_and_update`. Entries that leave the window go to `removed`.
    pub fn check_and_record(&mut self, xid: Xid, xid_rep: Xid, removed: impl FnMut(Entry)) -> Verdict<'_> {
        self.acknowledge(xid_rep, removed);
        match self.position(xid) {
            Ok(index) => self.entries[index].reply.as_ref().map_or(Verdict::InProgress, Verdict::Done),
            Err(_) if xid <= self.floor => Verdict::Forgotten,
            Err(_) if self.entries.len() >= MAX_CALLS_PER_CLIENT + MAX_SAVED_PER_WINDOW => {
                self.floor = xid;
                Verdict::Forgotten
            }
            Err(index) => {
                // An extended client's lane never holds a second entry.
                if self.entries.capacity() == 0 {
                    self.entries.reserve_exact(1);
                }
                self.entries.insert(index, Entry { xid, reply: None });
                Verdict::New
            }
        }
    }

    /// The client is finished with every call up to and including `xid_rep`.
    pub fn acknowledge(&mut self, xid_rep: Xid, mut removed: impl FnMut(Entry)) {
        self.floor = self.floor.max(xid_rep);
        while self.entries.front().is_some_and(|entry| entry.xid <= xid_rep) {
            removed(self.remove_at(0));
        }
    }

    /// Saves the reply to a running call, unless the client has given up on it.
    pub fn save(&mut self, xid: Xid, reply: SavedReply, removed: impl FnOnce(Entry)) -> Option<&SavedReply> {
        if self.saved as usize >= MAX_SAVED_PER_WINDOW {
            // Entries below the floor are long calls that finished lately, so they are spared.
            let first = self.entries.partition_point(|entry| entry.xid <= self.floor);
            let oldest = self.entries.range(first..).find(|entry| entry.reply.is_some());
            if let Some(entry) = oldest.map(|entry| entry.xid).and_then(|xid| self.forget(xid)) {
                removed(entry);
            }
        }
        let index = self.position(xid).ok()?;
        let slot = &mut self.entries[index].reply;
        if slot.is_some() {
            return None;
        }
        self.saved += 1;
        Some(slot.insert(reply))
    }

    /// Drops one entry. The floor rises over it, so a retry is refused and never run.
    pub fn forget(&mut self, xid: Xid) -> Option<Entry> {
        self.floor = self.floor.max(xid);
        let entry = self.remove_at(self.position(xid).ok()?);
        if self.entries.is_empty() {
            self.entries.shrink_to_fit();
        }
        Some(entry)
    }

    pub fn first_running(&self) -> Option<Xid> {
        self.entries.iter().find(|entry| entry.reply.is_none()).map(|entry| entry.xid)
    }

    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter()
    }

    fn position(&self, xid: Xid) -> Result<usize, usize> {
        self.entries.binary_search_by_key(&xid, |entry| entry.xid)
    }

    fn remove_at(&mut self, index: usize) -> Entry {
        let entry = self.entries.remove(index).expect("the index was found just now");
        assert!(entry.xid <= self.floor, "a call that left the window could run again");
        self.saved -= u32::from(entry.reply.is_some());
        entry
    }
}

#[cfg(test)]
mod tests;
