//! The sessions of a term, by their ids.

use super::room::check_limit;
use super::session::Session;
use crate::limits::{MAX_LABEL_BYTES, MAX_LEASE, MAX_SESSIONS, MIN_LEASE};
use crate::lock::protocol::messages::{Profile, SessionId};
use crate::rpc::server::reply_cache::Caller;
use crate::{ErrorKind, Map, Result};

/// About the most memory that one takes, besides its holds and waiters.
const SESSION_BYTES: usize = 4_000;

#[derive(Default)]
pub struct Sessions(Map<SessionId, Box<Session>>);

impl Sessions {
    pub fn check_room(&self, profile: &Profile) -> Result<()> {
        if profile.lease.is_some_and(|lease| !(MIN_LEASE..=MAX_LEASE).contains(&lease)) {
            let cause = format!("a lease must be from {MIN_LEASE:?} to {MAX_LEASE:?}");
            return Err(ErrorKind::Limit.because(cause));
        }
        if profile.label.len().max(profile.host.len()) > MAX_LABEL_BYTES {
            return Err(ErrorKind::Limit.because(format!("a label is at most {MAX_LABEL_BYTES} bytes")));
        }
        check_limit(self.count() + 1, MAX_SESSIONS, "client sessions")
    }

    pub fn insert(&mut self, session: Session) -> &mut Session {
        assert!(self.get(session.id()).is_none(), "a session id was used twice");
        self.0.entry(session.id()).or_insert(Box::new(session))
    }

    pub fn remove(&mut self, id: SessionId) -> Session {
        *self.0.remove(&id).expect("a session is removed once")
    }

    pub fn get(&self, id: SessionId) -> Option<&Session> {
        self.0.get(&id).map(Box::as_ref)
    }

    #[inline]
    pub fn find(&mut self, id: SessionId) -> Result<&mut Session> {
        Ok(self.0.get_mut(&id).ok_or(ErrorKind::NotFound)?)
    }

    /// Unless it has ended.
    pub fn live(&mut self, id: SessionId) -> Option<&mut Session> {
        self.find(id).ok().filter(|session| !session.has_ended())
    }

    /// If the caller may use it now.
    #[inline(always)]
    pub fn active(&mut self, id: SessionId, caller: Caller) -> Result<&mut Session> {
        let session = self.find(id)?;
        session.check_active(caller)?;
        Ok(session)
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn bytes(&self) -> usize {
        self.count() * SESSION_BYTES
    }
}
