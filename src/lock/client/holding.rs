//! What a holder can do with its grant, besides releasing it.

use std::time::Duration;

use super::completions::RequestId;
use super::driver::Driver;
use super::handle::Client;
use super::session::{OpId, Session};
use crate::Result;
use crate::lock::protocol::messages::Message;
use crate::lock::protocol::name::{Name, Token};
use crate::rpc::client::shared_connection::Locked;
use crate::sys::{ThreadId, Time};

impl Client {
    /// Which of a lock's slots a grant has, in rising order from 0; none for a plain lock. It sends no message.
    pub fn slots(&self, name: &Name, token: Token) -> Result<Vec<u32>> {
        let slots = self.state()?.drive(|session| session.slots(Time::now(), name, token))?;
        Ok(slots.into_iter().map(u32::from).collect())
    }

    /// Changes the value that [`leader`](Self::leader) and its watchers see.
    pub fn set_value(&self, name: &Name, token: Token, value: &[u8]) -> Result<()> {
        amend(self.state()?, |session| session.set_value(Time::now(), name, token, value))
    }

    /// How many acquires are in the lock's queue.
    pub fn waiter_count(&self, name: &Name) -> Result<u64> {
        name.check()?;
        self.ask(Message::WaiterCount { name: name.clone() })
    }

    /// Turns an exclusive hold into a shared one, with the same token and no writer in between. With
    /// `cache=on` it first runs the return callback. Stop writing before you call it: if the server
    /// does not answer, the hold is shared all the same.
    pub fn downgrade(&self, name: &Name, token: Token) -> Result<()> {
        let mut state = self.state()?;
        state.drive(|session| session.check_downgrade(Time::now(), name, token))?;
        let state = self.flush(state, &[(name.clone(), token)])?;
        amend(state, |session| session.downgrade(Time::now(), name, token))
    }

    /// Turns a shared hold into an exclusive one, ahead of all waiters, once the other holders have left.
    /// The token that it returns replaces the old one. A failure leaves the hold as it was.
    ///
    /// [`ErrorKind::Conflict`](crate::ErrorKind::Conflict) means that another holder is upgrading, and waits
    /// for this one to release. Past its timeout it still waits for a silent server, while the lease lasts.
    pub fn upgrade(&self, name: &Name, token: Token, timeout: Duration) -> Result<Token> {
        self.await_grant(timeout, |session, timeout| session.upgrade(Time::now(), name, token, timeout))
    }

    /// Begins an [`upgrade`](Self::upgrade), in the way of [`start`](Self::start).
    pub fn start_upgrade(&self, name: &Name, token: Token, timeout: Duration) -> Result<RequestId> {
        self.start_with(|driver| driver.session.upgrade(Time::now(), name, token, timeout))
    }

    /// Releases a grant under which nothing was done, such as one that crossed a cancel. That ends its
    /// minimum hold too. It never blocks.
    pub fn decline(&self, names: &[Name], token: Token) -> Result<()> {
        self.state()?.drive(|session| session.decline(Time::now(), names, token, ThreadId::current()))
    }
}

fn amend(mut state: Locked<'_, Driver>, ask: impl FnOnce(&mut Session) -> Result<OpId>) -> Result<()> {
    match ask(&mut state.user.session) {
        Ok(id) => state.await_op(id).map(drop),
        Err(error) => {
            state.pump();
            Err(error)
        }
    }
}
