//! Procedures that never block, and so run on the thread that read them.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use mio::unix::SourceFd;
use mio::{Interest, Token};

use super::connections::Connections;
use super::reply_cache::{Body, CallId, Notice, Refusal, ReplyCache, ServiceTicket};
use crate::rpc::protocol::marshal::Encode;
use crate::rpc::transport::stream::Peer;
use crate::sys::Time;
use crate::{Error, Result};

/// Marks the event tokens that belong to the service.
pub(super) const SERVICE_TOKEN_BIT: usize = 1 << (usize::BITS - 2);

pub struct ServiceRequest<'a> {
    pub call: CallId,
    pub ticket: ServiceTicket,
    pub procedure: u32,
    pub arguments: &'a [u8],
    pub peer: &'a Arc<Peer>,
}

pub trait Service: Send {
    fn serves(&self, procedure: u32) -> bool;

    /// Whether a client that one Unix user bound is refused to another.
    fn keeps_users_apart(&self) -> bool {
        false
    }

    /// The call is owed one reply, now or later. An error is that reply.
    fn call(&mut self, context: &mut Context, request: ServiceRequest<'_>) -> Result<()>;

    fn notice(&mut self, context: &mut Context, notice: Notice);

    /// A descriptor given to [`Context::watch`] is readable.
    fn ready(&mut self, context: &mut Context, key: usize);

    /// Runs after every turn, and returns when it must run next. Every socket has been read
    /// since `settled`, so only what was due by then may time out.
    fn tick(&mut self, context: &mut Context, settled: Time) -> Time;
}

/// The server as a service sees it: the parts that a reply goes through, lent for one of its calls.
pub struct Context<'a> {
    pub(super) reply_cache: &'a mut ReplyCache,
    pub(super) connections: &'a mut Connections,
    pub(super) scratch: &'a mut Vec<u8>,
}

impl Context<'_> {
    /// Read after the current request arrived.
    pub fn now(&self) -> Time {
        self.connections.now()
    }

    pub fn read_clock(&mut self) {
        self.connections.read_clock();
    }

    pub fn reply(&mut self, call: CallId, status: i32, result: &impl Encode) {
        self.scratch.clear();
        result.encode(self.scratch);
        self.reply_cache.reply(self.now(), call, status, Body::from_slice(self.scratch), self.connections);
    }

    pub fn fail(&mut self, call: CallId, error: &Error) {
        self.reply_cache.fail(self.now(), call, error, self.connections);
    }

    /// For every call that the service has, but one that it is being given. It must not answer those itself.
    pub fn begin_refusal(&self, error: Error) -> Refusal {
        self.reply_cache.begin_refusal(error)
    }

    /// One slice. False once no call is left.
    pub fn refuse_some(&mut self, refusal: &mut Refusal) -> bool {
        self.reply_cache.refuse_some(self.now(), refusal, self.connections)
    }

    pub fn watch(&mut self, descriptor: BorrowedFd<'_>, key: usize) -> std::io::Result<()> {
        let (registry, token) = (self.connections.registry(), Token(key | SERVICE_TOKEN_BIT));
        registry.register(&mut SourceFd(&descriptor.as_raw_fd()), token, Interest::READABLE)
    }

    pub fn unwatch(&mut self, descriptor: BorrowedFd<'_>) {
        let _ = self.connections.registry().deregister(&mut SourceFd(&descriptor.as_raw_fd()));
    }

    pub fn connection_count(&self) -> usize {
        self.connections.count()
    }

    pub fn duplicate_count(&self) -> u64 {
        self.reply_cache.duplicates()
    }
}
