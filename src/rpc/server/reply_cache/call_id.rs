//! How a server names callers and their calls, and what it has to say about them.

use super::clients::ConnectionId;
use crate::rpc::protocol::wire::{Lane, Nonce, ReplyHeader, Xid};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Caller {
    Client(Nonce),
    /// A client with nonce 0 never resends, so it lasts as long as its connection.
    Anonymous(ConnectionId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallId {
    pub caller: Caller,
    pub lane: Lane,
    pub xid: Xid,
}

/// News for a service that keeps calls waiting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    /// The caller's connection closed. It may well come back.
    Absent(Caller),
    Present(Caller),
    /// Nobody will read the replies to any of this caller's calls.
    Gone(Caller),
    GaveUp(CallId),
}

/// Where the reply cache puts the frames it wants sent.
pub trait Transmit {
    fn transmit(&mut self, connection: ConnectionId, header: ReplyHeader, body: &[u8]);
}
