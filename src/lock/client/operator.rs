//! Looking at a server, and breaking its locks.

use super::Client;
use crate::lock::messages::{Message, NOENT, OK};
use crate::lock::name::{Name, Token};
use crate::lock::report::{LockStatus, Query};
use crate::lock::session::Done;
use crate::rpc::Decode;
use crate::rpc::protocol::wire::Answer;
use crate::sys::Time;
use crate::{ErrorKind, Result};

impl Client {
    /// The lab's stat. Our server gives its count of grants, whatever the lock; a classic one
    /// gives what its author chose.
    pub fn stat(&self, lid: u64) -> Result<u64> {
        let classic = self.state()?.user.session.classic_stat(lid);
        match classic {
            Some(message) => self.ask::<u32>(message).map(u64::from),
            None => self.ask(Message::GrantCount),
        }
    }

    /// One page of the locks that are held or waited for, in name order; empty at the end.
    pub fn status(&self, query: &Query) -> Result<Vec<LockStatus>> {
        self.ask(Message::Status(query.clone()))
    }

    /// Takes a lock from its present holders, and returns once they are gone. One with a lease is
    /// told first, or its lease is waited out. [`ErrorKind::NotFound`] if the lock is free.
    pub fn break_lock(&self, name: &Name) -> Result<()> {
        name.check()?;
        let below: Token = self.ask(Message::Break { name: name.clone(), below: None }).map_err(|error| {
            match error.kind() {
                ErrorKind::NotFound => ErrorKind::NotFound.because(format!("lock {name} is not held")),
                _ => error,
            }
        })?;
        self.ask(Message::Break { name: name.clone(), below: Some(below) })
    }

    fn ask<T: Decode>(&self, message: Message) -> Result<T> {
        let mut state = self.state()?;
        let id = state.user.session.query(Time::now(), message)?;
        match state.await_op(id)? {
            Done::Answer { status: OK, body } => Answer { status: OK, body: &body }.decode(),
            Done::Answer { status: NOENT, .. } => Err(ErrorKind::NotFound.into()),
            Done::Answer { status, .. } => {
                Err(ErrorKind::Rpc.because(format!("the server answered with status {status}")))
            }
            _ => unreachable!("a query ends with an answer"),
        }
    }
}
