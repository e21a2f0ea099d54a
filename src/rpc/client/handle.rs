//! The program's handle on an RPC client.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use super::calls::Ticket;
use super::channel::{Channel, Duty};
use super::future::ReplyFuture;
use super::reply::Reply;
use super::results::{self, Finished, Results, SharedResults};
use super::shared_connection::Locked;
use crate::rpc::protocol::marshal::{Decode, Encode, Raw};
use crate::rpc::protocol::wire::Nonce;
use crate::rpc::protocol::{spare, wire};
use crate::rpc::transport::address::host::Host;
use crate::rpc::transport::address::{self, Endpoint};
use crate::rpc::transport::stream::Transport;
use crate::sys::Origin;
use crate::{ErrorKind, Result};

/// A client of one server. Any number of threads may call through it at once.
///
/// A call runs at most once, however often the connection breaks.
pub struct Client {
    id: u32,
    loss_percent: u32,
    shared: Arc<SharedResults>,
}

impl Client {
    /// Makes a client without contacting the server; [`bind`](Self::bind) does that.
    ///
    /// The address takes the options `poll=off`, `shm=off`, `retransmit=off` and `rebind=on`, and for TLS
    /// `tls_cert`, `tls_key`, `tls_ca` and `tls_name`.
    ///
    /// Once its server has restarted, every call fails with [`ErrorKind::ServerRestarted`]. With
    /// `rebind=on` only those that may have reached the old server do, and later ones go to the new.
    pub fn new(address: &str) -> Result<Self> {
        let (endpoint, mut options) = address::split(address)?;
        let endpoint = Endpoint::parse(endpoint)?;
        let transport = Transport::from_options(&mut options)?;
        let id = if options.switch("retransmit")?.unwrap_or(true) { Nonce::random() } else { Nonce::NONE };
        let duty = if options.switch("rebind")?.unwrap_or(false) { Duty::Rebinding } else { Duty::Plain };
        options.finish()?;
        let channel = Channel::new(Host::new(endpoint)?, &transport, id, duty)?;
        let shared = Arc::new(SharedResults::new(channel, Results::default())?);
        Ok(Self { id: id.0, loss_percent: transport.loss_percent, shared })
    }

    /// [`new`](Self::new), then [`bind`](Self::bind).
    pub fn connect(address: &str, timeout: Duration) -> Result<Self> {
        let client = Self::new(address)?;
        client.bind(timeout)?;
        Ok(client)
    }

    /// Ties the client to the server now running at its address, waiting for one that starts
    /// late. A failed bind may be tried again.
    pub fn bind(&self, timeout: Duration) -> Result<()> {
        let mut state = self.shared.lock()?;
        let channel = &state.connection.channel;
        if channel.has_bound() || !channel.calls().is_idle() {
            return Err(ErrorKind::Bind.because("the client is bound already"));
        }
        let argument = channel.calls().bind_argument();
        state.call(wire::BIND, &Raw(&argument.to_be_bytes()), timeout).map(drop)
    }

    /// Calls a procedure. `Duration::MAX` waits for ever. The handler can ask how long is left.
    ///
    /// The error's kind says whether the call did not run or may have run, once.
    pub fn call<R: Decode>(
        &self,
        procedure: u32,
        arguments: &(impl Encode + ?Sized),
        timeout: Duration,
    ) -> Result<Reply<R>> {
        let mut reply = with_encoded(arguments, |bytes| self.call_bytes(procedure, bytes, timeout))?;
        let decoded = reply.decode();
        spare::recycle(&mut reply.value);
        decoded
    }

    /// Calls a procedure with arguments that are marshalled already.
    pub fn call_bytes(&self, procedure: u32, arguments: &[u8], timeout: Duration) -> Result<Reply<Vec<u8>>> {
        self.lock_for(procedure)?.call(procedure, &Raw(arguments), timeout)
    }

    /// Like [`call`](Self::call), for any executor. The call starts now, and goes on whether or not
    /// the future is polled.
    pub fn call_async<R: Decode>(
        &self,
        procedure: u32,
        arguments: &(impl Encode + ?Sized),
        timeout: Duration,
    ) -> ReplyFuture<'_, R> {
        let start =
            |bytes: &[u8]| self.lock_for(procedure)?.start(&self.shared, true, procedure, bytes, timeout);
        ReplyFuture::new(&self.shared, with_encoded(arguments, start))
    }

    /// Begins a call and returns at once. Its end comes from [`next`](Self::next), exactly once.
    /// After an error it did not run, and `next` will not mention it.
    ///
    /// Calls that are started together share a write. One thread of the client's own, which begins with the
    /// first such call, keeps them going: the program need only wait for [`fd`](Self::fd).
    pub fn start(
        &self,
        procedure: u32,
        arguments: &(impl Encode + ?Sized),
        timeout: Duration,
    ) -> Result<Ticket> {
        with_encoded(arguments, |bytes| self.start_bytes(procedure, bytes, timeout))
    }

    pub(crate) fn start_bytes(&self, procedure: u32, arguments: &[u8], timeout: Duration) -> Result<Ticket> {
        Ok(self.lock_for(procedure)?.start(&self.shared, false, procedure, arguments, timeout)?.0)
    }

    /// A descriptor to poll. When it is readable, call [`next`](Self::next) until that gives `None`.
    /// Do not read it.
    pub fn fd(&self) -> Result<BorrowedFd<'_>> {
        self.shared.ready_fd(Results::ready)
    }

    /// The oldest end of a started call that is not yet collected. It never blocks.
    pub fn next(&self) -> Result<Option<Finished>> {
        match self.shared.touch(Results::next_in_batch) {
            Some(finished) => Ok(Some(finished)),
            None => self.shared.lock()?.collect(),
        }
    }

    /// Ends a started call with [`ErrorKind::Cancelled`], and tells the server, which does not start it if
    /// it is still queued. It may have run, once. [`ErrorKind::NotFound`] if it has ended already.
    pub fn cancel_call(&self, call: Ticket) -> Result<()> {
        if !self.shared.lock()?.connection.channel.cancel(call) {
            return Err(ErrorKind::NotFound.because("no such call is in progress"));
        }
        Ok(())
    }

    /// Ends every call in progress with [`ErrorKind::Cancelled`]. Later calls work as usual.
    pub fn cancel(&self) -> Result<()> {
        let channel = &mut self.shared.lock()?.connection.channel;
        for call in channel.calls().tickets(&|_| true) {
            channel.cancel(call);
        }
        Ok(())
    }

    /// A random 31-bit number that stays the same for the client's life; 0 with `retransmit=off`.
    pub fn id(&self) -> u32 {
        self.id
    }

    /// While unreachable the client sends nothing, and its calls time out. For testing partitions.
    pub fn set_reachable(&self, reachable: bool) -> Result<()> {
        self.shared.lock()?.set_reachable(reachable);
        Ok(())
    }

    pub(crate) fn loss_percent(&self) -> u32 {
        self.loss_percent
    }

    pub(crate) fn origin(&self) -> Origin {
        self.shared.origin
    }

    #[inline]
    fn lock_for(&self, procedure: u32) -> Result<Locked<'_, Results>> {
        wire::check_not_reserved(procedure)?;
        let state = self.shared.lock()?;
        crate::fault::Site::RpcCall.pass();
        if !state.connection.channel.has_bound() {
            return Err(ErrorKind::Bind.because("the client is not bound; bind it first"));
        }
        Ok(state)
    }
}

/// Calls that were started and have not ended are given up; each may have run, once.
impl Drop for Client {
    fn drop(&mut self) {
        // In a forked child the thread is the parent's, and so is its share of the state.
        if self.origin().is_here() {
            results::close(&self.shared);
        }
    }
}

/// The program's code runs first, since none may run under the client's mutex.
fn with_encoded<T>(arguments: &(impl Encode + ?Sized), call: impl FnOnce(&[u8]) -> T) -> T {
    let mut bytes = Vec::new();
    arguments.encode(&mut bytes);
    let result = call(&bytes);
    spare::recycle(&mut bytes);
    result
}
