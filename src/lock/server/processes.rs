//! The processes of local clients, watched so that a dead holder's locks pass on at once.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};

use crate::limits::MAX_UNCONNECTED_WATCHES;
use crate::lock::protocol::messages::SessionId;
use crate::rpc::server::service::Context;
use crate::sys;

/// A session that is not watched is still covered by its lease.
#[derive(Default)]
pub struct Processes(BTreeMap<SessionId, OwnedFd>);

impl Processes {
    /// The service's `ready` gets the session as its key.
    pub fn watch(&mut self, context: &mut Context, session: SessionId, pid: u32) {
        if self.0.len() >= context.connection_count() + MAX_UNCONNECTED_WATCHES {
            return;
        }
        if let Ok(process) = sys::watch_process(pid)
            && context.watch(process.as_fd(), session as usize).is_ok()
        {
            self.0.insert(session, process);
        }
    }

    pub fn contains(&self, session: SessionId) -> bool {
        self.0.contains_key(&session)
    }

    pub fn unwatch(&mut self, context: &mut Context, session: SessionId) {
        if let Some(process) = self.0.remove(&session) {
            context.unwatch(process.as_fd());
        }
    }

    /// False if there was none left.
    pub fn unwatch_one(&mut self, context: &mut Context) -> bool {
        let Some((_, process)) = self.0.pop_first() else { return false };
        context.unwatch(process.as_fd());
        true
    }
}
