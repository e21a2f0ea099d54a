//! The grants that each session is asked to give back, and the watch call that carries the news.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::limits::{MAX_LOCKS_PER_CLIENT, MAX_NAMES_PER_MESSAGE};
use crate::lock::protocol::messages::{self, Recall, SessionId};
use crate::lock::protocol::name::{Name, Token};
use crate::lock::server::work::{RoundRobin, pieces};
use crate::rpc::server::reply_cache::CallId;

/// For each grant, who broke it, if it is broken.
type Untold = BTreeMap<(Token, Name), Option<Arc<str>>>;

#[derive(Default)]
pub struct Recalls {
    watches: BTreeMap<SessionId, CallId>,
    untold: BTreeMap<SessionId, Untold>,
    due: RoundRobin<SessionId>,
}

impl Recalls {
    /// Returns the watch that it replaces.
    pub fn watch(&mut self, id: SessionId, call: CallId) -> Option<CallId> {
        if self.untold.contains_key(&id) {
            self.due.add(id);
        }
        self.watches.insert(id, call)
    }

    pub fn take_watch(&mut self, id: SessionId) -> Option<CallId> {
        self.watches.remove(&id)
    }

    pub fn add(&mut self, id: SessionId, name: Name, token: Token, breaker: Option<Arc<str>>) {
        let untold = self.untold.entry(id).or_default();
        // A client that never watches must not make the list grow for ever.
        if untold.len() < MAX_LOCKS_PER_CLIENT {
            let known = untold.entry((token, name)).or_default();
            *known = known.take().or(breaker);
        }
        self.due.add(id);
    }

    /// A session whose watch may be due its answer.
    pub fn take_turn(&mut self) -> Option<SessionId> {
        self.due.take()
    }

    pub fn answer(&mut self, id: SessionId) -> Option<(CallId, messages::Recalls)> {
        if !self.untold.contains_key(&id) {
            return None;
        }
        let call = self.watches.remove(&id)?;
        let mut recalls = messages::Recalls::default();
        for (recall, breaker) in std::iter::from_fn(|| self.take_oldest(id)).take(MAX_NAMES_PER_MESSAGE) {
            recalls.grants.push(recall);
            recalls.breakers.extend(breaker.as_deref().map(String::from));
        }
        Some((call, recalls))
    }

    pub fn take_oldest(&mut self, id: SessionId) -> Option<(Recall, Option<Arc<str>>)> {
        let untold = self.untold.get_mut(&id)?;
        let ((token, name), breaker) = untold.pop_first().expect("an empty list is removed");
        if untold.is_empty() {
            self.untold.remove(&id);
        }
        Some((Recall { name, token, broken: breaker.is_some() }, breaker))
    }

    pub fn into_parts(self) -> (impl Iterator<Item = CallId>, impl Iterator<Item = ()>) {
        (self.watches.into_values(), self.untold.into_values().flat_map(pieces))
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.watches.is_empty() && self.untold.is_empty()
    }
}
