//! Finding a lock's leader, and following it.

use std::sync::{Arc, PoisonError};
use std::time::Duration;

use super::completions::{Inbox, RequestId};
use super::driver::Driver;
use super::handle::Client;
use super::session::{Acquired, Done};
use crate::lock::protocol::leader::{Leader, Seen, Sighting};
use crate::lock::protocol::name::Name;
use crate::sys::Time;
use crate::{ErrorKind, Result};

/// What a program has seen of one lock's leader. It never goes back to an older one.
///
/// Nothing is queued for it: each wait brings the present state, if that differs from the one seen.
#[derive(Debug)]
pub struct Watch {
    name: Name,
    seen: Option<Seen>,
    leader: Option<Leader>,
    /// Shared with the client while a wait is under way.
    inbox: Inbox,
}

impl Watch {
    /// Its first wait ends as soon as the server knows the leader, or that there is none.
    pub fn new(name: impl Into<Name>) -> Self {
        Self { name: name.into(), seen: None, leader: None, inbox: Inbox::default() }
    }

    /// What the last wait brought. From here on that counts as seen.
    pub fn leader(&mut self) -> Option<Leader> {
        if let Some(news) = self.take_news() {
            self.see(news);
        }
        self.leader.clone()
    }

    /// Begins a wait whose news goes to the inbox.
    pub(super) fn ask(&self, driver: &mut Driver, timeout: Duration) -> Result<Acquired> {
        self.prepare()?;
        let id = driver.session.observe(Time::now(), &self.name, self.seen, timeout)?;
        driver.completions.deliver_to(id, self.inbox.clone());
        Ok(Acquired::Later(id))
    }

    fn see(&mut self, news: Option<Sighting>) {
        self.seen = Some(Seen::after(self.seen, news.as_ref()));
        self.leader = news.map(Leader::from);
    }

    fn take_news(&self) -> Option<Option<Sighting>> {
        self.inbox.lock().unwrap_or_else(PoisonError::into_inner).take()
    }

    /// Two waits could end out of order.
    fn prepare(&self) -> Result<()> {
        if Arc::strong_count(&self.inbox) > 1 {
            return Err(
                ErrorKind::Invalid.because(format!("this watch of lock {} is waiting already", self.name))
            );
        }
        self.take_news();
        Ok(())
    }
}

impl Client {
    /// The lock's oldest holder, with its value; `None` if no client holds it. It waits for a recovering
    /// server to know.
    pub fn leader(&self, name: &Name) -> Result<Option<Leader>> {
        self.next_leader(&mut Watch::new(name.clone()), Duration::MAX)
    }

    /// Waits until the leader, or its value, is not what the watch has seen, and returns the present one.
    /// Once it has seen anything, it waits through any outage. [`ErrorKind::Retry`] after the timeout.
    pub fn next_leader(&self, watch: &mut Watch, timeout: Duration) -> Result<Option<Leader>> {
        let mut state = self.state()?;
        watch.prepare()?;
        let id = state.user.session.observe(Time::now(), &watch.name, watch.seen, timeout)?;
        let Done::Leader(news) = state.await_op(id)? else { unreachable!("a watch ends with a leader") };
        watch.see(news);
        Ok(watch.leader.clone())
    }

    /// Begins a [`next_leader`](Self::next_leader), in the way of [`start`](Self::start). Its result is the
    /// leader's token, or 0 for none, and [`Watch::leader`] has the rest.
    pub fn start_watch(&self, watch: &mut Watch, timeout: Duration) -> Result<RequestId> {
        self.start_with(|driver| watch.ask(driver, timeout))
    }
}
