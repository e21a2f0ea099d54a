//! `rebind=on`: going on with a server that has restarted.
//!
//! A call that has been sent can go to no other server. So after any sign of a restart, new calls are held back
//! until a check, which is a bind or a call that does nothing, has shown that this server knows the client.

use super::calls::{Calls, Ticket};
use crate::rpc::protocol::wire::{self, Answer};
use crate::sys::Time;
use crate::{Error, ErrorKind, Result};

/// A channel has one from its first bind on, if the option is on.
#[derive(Default)]
pub struct Rebinding {
    holds_calls: bool,
    check: Option<Ticket>,
}

impl Rebinding {
    pub fn holds_calls(&self) -> bool {
        self.holds_calls
    }

    pub fn doubt_server(&mut self) {
        self.holds_calls = true;
    }

    /// Begins a check if one is due, for the channel to send. It has no purpose, and waits as long as a held call.
    pub fn begin_check<P>(&mut self, now: Time, calls: &mut Calls<Option<P>>) -> Option<Ticket> {
        if !self.holds_calls || self.check.is_some_and(|check| calls.get(check).is_some()) {
            return None;
        }
        let deadline = calls.iter().find(|call| !call.was_sent)?.deadline;
        let procedure = if calls.is_extended() { wire::PING } else { wire::BIND };
        let argument = if calls.is_bound() { 0 } else { calls.bind_argument() };
        match calls.begin(now, None, procedure, &argument, deadline) {
            Ok(check) => self.check = Some(check),
            Err(error) => calls.fail_where(&|call| !call.was_sent, &error),
        }
        self.check.filter(|&check| calls.get(check).is_some())
    }

    /// After an error the client must bind again, on a new connection.
    pub fn end_check<P>(&mut self, answer: Result<Answer<'_>>, calls: &mut Calls<P>) -> Result<()> {
        match answer {
            Err(error) if disowns(&error) && calls.is_bound() => {
                calls.fail_where(&|call| call.was_sent, &error);
                calls.unbind();
                return Err(error);
            }
            Err(error) if error.kind() != ErrorKind::NoProcedure || !calls.is_bound() => {
                calls.fail_where(&|call| !call.was_sent, &error);
            }
            _ => self.holds_calls = false,
        }
        Ok(())
    }
}

/// Whether the server that sent this error may not know the client.
pub fn disowns(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::ServerRestarted | ErrorKind::Forgotten)
}
