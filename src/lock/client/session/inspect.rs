//! What the simulation needs to see of a session.

use std::time::Duration;

use super::Session;
use super::output::Output;
use super::postponed::Postponed;
use crate::lock::protocol::messages::SessionId;
use crate::lock::protocol::name::{Name, Token};
use crate::lock::protocol::terms::Attachment;
use crate::sys::Time;

impl Session {
    pub fn id(&self) -> Option<SessionId> {
        self.lease.id()
    }

    pub fn has_valid_lease(&self, now: Time) -> bool {
        self.lease.is_open() && !self.lease.has_run_out(now)
    }

    pub fn has_grant(&self, name: &Name, token: Token) -> bool {
        self.holds.grants().any(|(held, grant)| (held, grant.token()) == (name, token))
    }

    /// It leaves a cached grant on the shelf.
    pub fn attachment(&self, name: &Name, token: Token) -> Attachment {
        let grant = self.holds.grants().find(|(held, grant)| (*held, grant.token()) == (name, token));
        grant.and_then(|(_, grant)| grant.attachment().cloned()).unwrap_or_default()
    }

    pub fn has_loss_to_report(&self) -> bool {
        self.news.iter().any(|news| matches!(news, Output::Lost { .. }))
    }

    /// It remembers nothing but idle cached locks.
    pub fn is_at_rest(&self) -> bool {
        self.ops.is_empty() && self.postponed.is_empty() && self.holds.is_at_rest()
    }

    pub fn postpone_at_the_pace_of(&mut self, pace: Duration) {
        self.postponed = Postponed::slowed_to(pace);
    }
}
