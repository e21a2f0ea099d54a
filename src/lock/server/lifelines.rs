//! The lifelines of clients on a Unix socket. They are watched, so that a dead holder's locks pass on at
//! once, and the memory for words is sent down them.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use crate::Map;
use crate::limits::MAX_UNCONNECTED_WATCHES;
use crate::lock::protocol::messages::SessionId;
use crate::lock::protocol::word::{Memory, POOL_BYTES};
use crate::rpc::server::service::Context;
use crate::rpc::transport::lifeline;
use crate::rpc::transport::stream::Peer;
use crate::sys::{Mapping, ReservedStdio, log_later};

/// A session that is not watched is still covered by its lease.
#[derive(Default)]
pub struct Lifelines {
    watched: Map<SessionId, OwnedFd>,
    warned: bool,
}

impl Lifelines {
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

/// Without it, the client's every call is a message.
pub fn send_pool(peer: &Peer) -> Option<Memory> {
    let lifeline = peer.lifeline()?;
    let (memory, file) = Mapping::create(POOL_BYTES).ok()?;
    lifeline::send(lifeline, file.as_fd()).ok()?;
    Some(Arc::new(memory))
}
