//! One term of serving: its manager, and what carries out that manager's effects.

use std::os::fd::AsFd;
use std::sync::Arc;

use super::manager::{Beginning, Effect, LockManager};
use super::processes::Processes;
use super::store::{ChangeQueue, Date};
use crate::lock::protocol::messages::{SessionId, Term};
use crate::lock::protocol::name::Token;
use crate::lock::protocol::word::{Memory, POOL_BYTES};
use crate::rpc::server::service::Context;
use crate::rpc::transport::lifeline;
use crate::rpc::transport::stream::Peer;
use crate::sys::{self, Mapping, Time};

pub struct ActiveTerm {
    pub manager: LockManager,
    store: Option<ChangeQueue>,
    processes: Processes,
}

impl ActiveTerm {
    /// It chooses the term's number and its first token itself.
    pub fn begin(now: Time, mut beginning: Beginning, store: Option<ChangeQueue>) -> Box<Self> {
        let today = Date::now();
        // With the date as a floor, tokens rise even when the state is lost, and stay below 2^53.
        (beginning.term, beginning.token_floor) = (Term(sys::random_u64()), Token(today.micros));
        // Without a store the next server would grant a lock at once, while its word could still be taken.
        if store.is_some() {
            beginning.pool_maker = Some(Box::new(send_pool));
        }
        if let Some(snapshot) = &mut beginning.stored {
            snapshot.advance_to(today);
        }
        Box::new(Self { manager: LockManager::new(now, beginning), store, processes: Processes::default() })
    }

    pub fn process_died(&mut self, session: SessionId) {
        if self.processes.has_died(session) {
            self.manager.process_died(session);
        }
    }

    pub fn carry_out_effects(&mut self, context: &mut Context) {
        while let Some(effect) = self.manager.next_effect() {
            match effect {
                Effect::Reply { call, status, result } => context.reply(call, status, &result),
                Effect::Fail { call, error } => context.fail(call, &error),
                Effect::Store(mut change) => {
                    change.set_date(Date::now());
                    self.store.as_ref().expect("only a store is written to").push(change)
                }
                Effect::WatchProcess { session, peer } => self.processes.watch(context, session, &peer),
                Effect::SessionEnded(session) => self.processes.unwatch(context, session),
            }
        }
    }

    /// Lets go of the store, which may then begin another term. What is left is only to be dropped.
    pub fn end(&mut self) {
        self.store = None;
    }
}

/// Without it, the client's every call is a message.
fn send_pool(peer: &Peer) -> Option<Memory> {
    let lifeline = peer.lifeline()?;
    let (memory, file) = Mapping::create(POOL_BYTES).ok()?;
    lifeline::send(lifeline, file.as_fd()).ok()?;
    Some(Arc::new(memory))
}
