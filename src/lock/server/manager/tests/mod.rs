mod limits;
mod loans;
mod races;
mod terms;
mod tokens;
mod transcript;

use std::sync::Arc;

use super::LockManager;
use crate::lock::protocol::messages::Message;
use crate::lock::server::access::Prefixes;
use crate::lock::{LockStatus, Name};
use crate::rpc::server::reply_cache::{CallId, ServiceTicket};
use crate::rpc::server::service::ServiceRequest;
use crate::rpc::transport::stream::Peer;
use crate::sys::Time;

impl LockManager {
    /// For tests whose xids rise from call to call.
    fn hear(&mut self, now: Time, call: CallId, peer: &Arc<Peer>, message: Message) {
        let (ticket, procedure) = (ServiceTicket(u64::from(call.xid.0) + 1), message.procedure());
        self.handle(now, &ServiceRequest { call, ticket, procedure, arguments: &[], peer }, message);
    }

    pub fn locks(&self) -> Vec<LockStatus> {
        let mut locks = self.view().page(&Default::default(), &Prefixes::everything());
        // As if their loans had ended, which a look must not bring about.
        locks.retain_mut(|lock| {
            let Some(reading) = self.register.loans().look_at(&lock.name) else { return true };
            let mut newest = lock.holders.pop().expect("a loan has its hold");
            newest.token = reading.token.0;
            lock.holders.extend(reading.is_held.then_some(newest));
            !lock.holders.is_empty()
        });
        locks
    }

    /// A take by a word must pass no waiter, and have a token above every other holder's.
    pub fn check_loans(&self) {
        for (name, grant) in self.register.loans().grants() {
            let lock = self.register.table().lock(name);
            assert_eq!(lock.waiter_count(), 0, "lock {name} is lent while it is waited for");
            let newest = lock.holders().after(None).last().map(|hold| hold.token);
            assert_eq!(newest, Some(grant), "the loan of lock {name} is not of its newest grant");
        }
    }

    pub fn holder_count(&self, name: &Name) -> usize {
        self.register.table().lock(name).holders().count()
    }

    pub fn expiry_count(&self) -> u64 {
        self.agenda.counters().expiries
    }

    /// A small slice lets a test put inputs between any two steps.
    pub fn set_slice(&mut self, units: usize) {
        self.slice = units;
    }

    /// Nothing is remembered of any client.
    pub fn is_empty(&self) -> bool {
        let features = self.timed.is_empty() && self.breaks.is_empty() && self.deadlocks.is_idle();
        features
            && self.files.is_empty()
            && self.register.is_empty()
            && self.agenda.is_empty()
            && self.bytes() == 0
    }
}
