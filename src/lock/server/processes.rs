//! The lifelines of clients on a Unix socket, watched so that a dead holder's locks pass on at once.

use std::os::fd::{AsFd, OwnedFd};

use crate::Map;
use crate::limits::MAX_UNCONNECTED_WATCHES;
use crate::lock::protocol::messages::SessionId;
use crate::rpc::server::service::Context;
use crate::rpc::transport::lifeline;
use crate::rpc::transport::stream::Peer;
use crate::sys::{ReservedStdio, log_later};

/// A session that is not watched is still covered by its lease.
#[derive(Default)]
pub struct Processes {
    watched: Map<SessionId, OwnedFd>,
    warned: bool,
}

impl Processes {
    /// The service's `ready` gets the session as its key.
    pub fn watch(&mut self, context: &mut Context, session: SessionId, peer: &Peer) {
        let Some(lifeline) = peer.lifeline() else { return };
        // A copy, since the poll takes each descriptor once, and a client may have several sessions.
        let _stdio = ReservedStdio::new();
        if self.watched.len() < context.connection_count() + MAX_UNCONNECTED_WATCHES
            && let Ok(process) = lifeline.try_clone_to_owned()
            && context.watch(process.as_fd(), session.0 as usize).is_ok()
        {
            self.watched.insert(session, process);
            self.warned = false;
        } else if !self.warned {
            log_later!(Warn, "cannot watch a client, so if it dies its locks wait out its lease");
            self.warned = true;
        }
    }

    pub fn has_died(&self, session: SessionId) -> bool {
        self.watched.get(&session).is_some_and(|watched| lifeline::has_ended(watched.as_fd()))
    }

    pub fn unwatch(&mut self, context: &mut Context, session: SessionId) {
        if let Some(process) = self.watched.remove(&session) {
            context.unwatch(process.as_fd());
        }
    }
}
