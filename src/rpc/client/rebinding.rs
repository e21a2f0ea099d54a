//! `rebind=on`: going on with a server that has restarted.
//!
//! A call that has been sent can go to no other server. So after any sign of a restart, new calls are held back
//! until a check, which is a bind or a call that does nothing, has shown that this server knows the client.

use super::calls::{Calls, Ticket};
use crate::rpc::protocol::wire::{self, Answer};
use crate::sys::Time;
use crate::{Error, ErrorKind, Result};

#[derive(Default)]
pub struct Rebinding {
    /// The option is on, and the client has bound.
    is_on: bool,
    holds_calls: bool,
    check: Option<Ticket>,
}

/// What a check has shown.
pub enum Finding {
    /// The calls that were held back may go.
    Known,
    /// The calls that were sent fail with this, and the client must bind again.
    Disowned(Error),
    /// The calls that were held back fail with this.
    Failed(Error),
}

impl Rebinding {
    pub fn turn_on(&mut self) {
        self.is_on = true;
    }

    pub fn is_on(&self) -> bool {
        self.is_on
    }

    pub fn holds_calls(&self) -> bool {
        self.holds_calls
    }

    /// The server may have restarted.
    pub fn doubt_server(&mut self) {
        self.holds_calls = self.is_on;
    }

    pub fn call_failed(&mut self, error: &Error) {
        if disowns(error) {
            self.doubt_server();
        }
    }

    pub fn call_given_up(&mut self, ticket: Ticket) {
        self.check.take_if(|check| *check == ticket);
    }

    /// Begins a check if one is due, for the channel to send. It has no purpose, and waits as long as a held call.
    pub fn begin_check<P>(&mut self, now: Time, calls: &mut Calls<Option<P>>) -> Result<Option<Ticket>> {
        if !self.holds_calls || self.check.is_some() {
            return Ok(None);
        }
        let Some(deadline) = calls.iter().find(|call| !call.was_sent).map(|call| call.deadline) else {
            return Ok(None);
        };
        let procedure = if calls.is_extended() { wire::PING } else { wire::BIND };
        let argument = if calls.is_bound() { 0 } else { calls.bind_argument() };
        self.check = Some(calls.begin(now, None, procedure, &argument, deadline)?);
        Ok(self.check)
    }

    pub fn end_check(&mut self, answer: Result<Answer<'_>>, is_bound: bool) -> Finding {
        self.check = None;
        match answer {
            Err(error) if disowns(&error) && is_bound => Finding::Disowned(error),
            Err(error) if error.kind() != ErrorKind::NoProcedure || !is_bound => Finding::Failed(error),
            _ => {
                self.holds_calls = false;
                Finding::Known
            }
        }
    }
}

/// Whether the server that sent this error may not know the client.
fn disowns(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::ServerRestarted | ErrorKind::Forgotten)
}
