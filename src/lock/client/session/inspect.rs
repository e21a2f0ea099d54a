//! What the simulation needs to see of a session.

use super::Session;
use super::holds::{Entry, Fate};
use crate::lock::protocol::messages::SessionId;
use crate::lock::protocol::name::{Name, Token};
use crate::sys::Time;

impl Session {
    pub fn id(&self) -> Option<SessionId> {
        self.lease.as_ref().map(|lease| lease.id)
    }

    pub fn has_valid_lease(&self, now: Time) -> bool {
        self.lease.as_ref().is_some_and(|lease| now < lease.valid_until)
    }

    pub fn has_grant(&self, name: &Name, token: Token) -> bool {
        self.holds.grants().any(|(held, grant)| (held, grant.token) == (name, token))
    }

    /// It remembers nothing but idle cached locks.
    pub fn is_at_rest(&self) -> bool {
        let is_cached = |entry: &Entry| {
            !entry.grants.is_empty()
                && entry.grants.iter().all(|grant| grant.fate == Fate::Cached && grant.users.is_empty())
                && entry.lost.len() + entry.queue.len() + entry.asking as usize == 0
        };
        self.ops.len() + self.unsent.len() + self.timers.len() == 0
            && self.holds.grant_count == self.holds.grants().count()
            && self.holds.entries.values().all(is_cached)
    }
}
