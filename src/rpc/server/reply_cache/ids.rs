//! How a server names connections, callers and calls. Each name leads straight to its record.

use crate::rpc::protocol::wire::{Lane, Nonce, ReplyHeader, Xid};

/// Of two, the later connection is the greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConnectionId {
    /// Never reused, as the slot is.
    pub serial: u64,
    pub slot: usize,
}

/// Where the reply cache puts the frames it wants sent.
pub trait Transmit {
    fn transmit(&mut self, connection: ConnectionId, header: ReplyHeader, body: &[u8]);
}

/// One client, for as long as the server remembers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Caller {
    /// Tells it from the others that have had its slot.
    serial: u32,
    slot: u32,
    nonce: Nonce,
}

impl Caller {
    pub(super) fn new(serial: u32, slot: usize, nonce: Nonce) -> Self {
        Self { serial, slot: slot as u32, nonce }
    }

    #[cfg(test)]
    pub const fn for_test(number: u32) -> Self {
        Self { serial: number, slot: number, nonce: Nonce(number) }
    }

    /// Its place among the server's clients. Another gets that only after [`Notice::Gone`].
    pub fn index(self) -> usize {
        self.slot as usize
    }

    pub fn nonce(self) -> Nonce {
        self.nonce
    }

    /// Such a client never resends, so it lasts as long as its connection.
    pub fn is_anonymous(self) -> bool {
        self.nonce == Nonce::NONE
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CallId {
    pub caller: Caller,
    pub lane: Lane,
    pub xid: Xid,
}

impl CallId {
    /// The lane of an anonymous client's call is only the server's own name for it.
    pub(super) fn reply_header(self, status: i32) -> ReplyHeader {
        ReplyHeader {
            xid: self.xid,
            lane: if self.caller.is_anonymous() { Lane::FIRST } else { self.lane },
            status,
        }
    }
}

/// Numbers the calls that the service is given, in order and from 1. A call's lane keeps it while the call runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ServiceTicket(pub u64);

/// News for a service that keeps calls waiting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    /// The caller's connection closed. It may well come back.
    Absent(Caller),
    Present(Caller),
    /// Nobody will read the replies to any of this caller's calls.
    Gone(Caller),
    /// A handler's call has no ticket.
    GaveUp(CallId, Option<ServiceTicket>),
}
