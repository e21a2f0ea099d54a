//! Waiting for a lock's leader to change. It needs no session, and is asked again of each new server.

use std::sync::{Arc, Mutex};

use super::errors;
use crate::lock::protocol::leader::{Leader, Seen, Sighting};
use crate::lock::protocol::messages::{Message, OK, RequestNumber, decode_result};
use crate::lock::protocol::name::{Name, Token};
use crate::rpc::protocol::wire::Answer;
use crate::sys::locked;
use crate::{Error, ErrorKind, Result};

/// Where the news for a watch is left: a leader, or that there is none.
type NewsSlot = Arc<Mutex<Option<Option<Sighting>>>>;

/// What a program has seen of one lock's leader. It never goes back to an older one.
///
/// Nothing is queued for it: each wait brings the present state, if that differs from the one seen.
#[derive(Debug)]
pub struct Watch {
    name: Name,
    seen: Option<Seen>,
    leader: Option<Leader>,
    /// Shared with the client while a wait is under way.
    inbox: NewsSlot,
}

impl Watch {
    /// Its first wait ends as soon as the server knows the leader, or that there is none.
    pub fn new(name: impl Into<Name>) -> Self {
        Self { name: name.into(), seen: None, leader: None, inbox: NewsSlot::default() }
    }

    /// What the last wait brought. From here on that counts as seen.
    pub fn leader(&mut self) -> Option<Leader> {
        if let Some(news) = self.take_news() {
            self.seen = Some(Seen::after(self.seen, news.as_ref()));
            self.leader = news.map(Leader::from);
        }
        self.leader.clone()
    }

    pub(super) fn next_wait(&self) -> Result<LeaderWait> {
        self.name.check()?;
        // Two waits could end out of order.
        if Arc::strong_count(&self.inbox) > 1 {
            return Err(
                ErrorKind::Invalid.because(format!("this watch of lock {} is waiting already", self.name))
            );
        }
        self.take_news();
        Ok(LeaderWait { name: self.name.clone(), seen: self.seen, inbox: self.inbox.clone() })
    }

    fn take_news(&self) -> Option<Option<Sighting>> {
        locked(&self.inbox).take()
    }

    #[cfg(test)]
    pub(in crate::lock) fn seen(&self) -> Option<Seen> {
        self.seen
    }
}

/// One wait of a [`Watch`].
pub struct LeaderWait {
    name: Name,
    seen: Option<Seen>,
    inbox: NewsSlot,
}

impl LeaderWait {
    pub fn message(&self, request: RequestNumber) -> Message {
        Message::Observe { request, name: self.name.clone(), seen: self.seen }
    }

    /// Once a watch has seen anything, it waits through any outage.
    pub fn outlasts_outages(&self) -> bool {
        self.seen.is_some()
    }

    /// Leaves the news for the watch, and returns the leader's token, or 0.
    pub fn answered(&self, Answer { status, body }: Answer<'_>) -> Result<Token> {
        if status != OK {
            return Err(errors::unknown_status(status));
        }
        let leader: Option<Sighting> = decode_result(body)?;
        let token = leader.as_ref().map_or(Token::NONE, |leader| leader.stamp.0);
        *locked(&self.inbox) = Some(leader);
        Ok(token)
    }

    /// The watch is then free to wait again.
    pub fn forget_inbox(&mut self) {
        self.inbox = NewsSlot::default();
    }

    pub fn gave_up(&self, why: ErrorKind) -> Error {
        why.because(match why {
            ErrorKind::Cancelled => format!("cancelled the watch of lock {}", self.name),
            _ => format!("no news of lock {}'s leader in time", self.name),
        })
    }
}
