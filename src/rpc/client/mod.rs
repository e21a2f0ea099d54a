//! The lab's `rpcc`.

pub mod calls;
pub mod channel;
mod dialled;
mod dialler;
pub mod redial;
pub mod shared_connection;
mod silence;

use std::sync::Arc;
use std::time::Duration;

use self::calls::{Tag, Ticket};
use self::channel::{Channel, Duty, PING, disowns};
use self::shared_connection::{Connection, Key, Locked, Receiver, Role, SharedConnection};
use crate::rpc::protocol::marshal::{Decode, Encode, Raw};
use crate::rpc::protocol::wire::{self, Answer};
use crate::rpc::transport::address::host::Host;
use crate::rpc::transport::address::{self, Endpoint};
use crate::rpc::transport::stream::Transport;
use crate::sys::{self, Origin, Time};
use crate::{Error, ErrorKind, Map, Result};

/// What a handler returned.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reply<T> {
    /// Zero or above; its meaning is the procedure's own.
    pub status: i32,
    /// The result, which is present whatever the status.
    pub value: T,
}

/// A client of one server. Any number of threads may call through it at once.
///
/// A call runs at most once, however often the connection breaks.
pub struct Client {
    id: u32,
    loss_percent: u32,
    rebinds: bool,
    shared: SharedConnection<Callers>,
}

/// The threads that are inside a call.
#[derive(Default)]
struct Callers {
    /// Each is empty until its call ends.
    results: Map<Tag, Option<Result<Reply<Vec<u8>>>>>,
    last_key: Key,
    /// Threads in `cancel`, waiting for the others to leave.
    cancelling: Vec<Key>,
    binding: bool,
    /// Those that have succeeded.
    binds: u64,
    /// Under `rebind=on`, calls that wait for another thread's bind.
    awaiting_bind: Vec<Key>,
}

impl Callers {
    fn next_key(&mut self) -> Key {
        self.last_key += 1;
        self.last_key
    }
}

impl Receiver for Callers {
    fn receive(&mut self, connection: &mut Connection, tag: Tag, answer: Result<Answer<'_>>) {
        let reply = answer.map(|Answer { status, body }| Reply { status, value: body.to_vec() });
        self.results.insert(tag, Some(reply));
        connection.wake(tag);
    }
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
        let transport = Transport::from_options(&mut options)?;
        let retransmit = options.switch("retransmit")?.unwrap_or(true);
        let rebinds = options.switch("rebind")?.unwrap_or(false);
        options.finish()?;
        let id = if retransmit { random_id() } else { 0 };
        let channel = Channel::new(Host::new(Endpoint::parse(endpoint)?)?, &transport, id, Duty::Plain)?;
        let shared = SharedConnection::new(channel, Callers::default())?;
        Ok(Self { id, loss_percent: transport.loss_percent, rebinds, shared })
    }

    /// For a lock client's search. Its socket is the only descriptor that it needs.
    pub(crate) fn for_one_thread(host: Arc<Host>, transport: &Transport) -> Result<Self> {
        let id = random_id();
        let channel = Channel::new(host, transport, id, Duty::Probe)?;
        let shared = SharedConnection::for_one_thread(channel, Callers::default());
        Ok(Self { id, loss_percent: transport.loss_percent, rebinds: false, shared })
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
        if state.user.binding || state.user.binds > 0 {
            return Err(ErrorKind::Bind.because("the client is bound already"));
        }
        bind(&mut state, Time::now(), timeout)
    }

    /// After a bind that could not reach the server, why: `connection refused`, say.
    pub(crate) fn why_unreachable(&self) -> String {
        match self.shared.lock() {
            Ok(state) => state.connection.channel.brief_cause_of_silence(),
            Err(error) => error.to_string(),
        }
    }

    /// Calls a procedure. `Duration::MAX` waits for ever.
    ///
    /// The error's kind says whether the call did not run or may have run, once.
    pub fn call<R: Decode>(
        &self,
        procedure: u32,
        arguments: &(impl Encode + ?Sized),
        timeout: Duration,
    ) -> Result<Reply<R>> {
        // Encoded first, because no user code may run under the client's lock.
        let mut bytes = Vec::new();
        arguments.encode(&mut bytes);
        let Reply { status, value } = self.call_bytes(procedure, &bytes, timeout)?;
        Ok(Reply { status, value: Answer { status, body: &value }.decode()? })
    }

    /// Calls a procedure with arguments that are marshalled already.
    pub fn call_bytes(&self, procedure: u32, arguments: &[u8], timeout: Duration) -> Result<Reply<Vec<u8>>> {
        if wire::is_reserved(procedure) {
            return Err(ErrorKind::Invalid.because(format!("procedure {procedure:#x} is reserved")));
        }
        let mut state = self.shared.lock()?;
        crate::fault::Site::RpcCall.pass();
        if state.user.binds == 0 {
            return Err(ErrorKind::Bind.because("the client is not bound; bind it first"));
        }
        let started = Time::now();
        if self.rebinds {
            self.follow_server(&mut state, started, timeout)?;
        }
        exchange(&mut state, procedure, &Raw(arguments), started, timeout)
    }

    /// Binds again if the server has restarted. That is found out before the call is sent, since
    /// a call that has been sent may have run, and so can go to no other server.
    fn follow_server(&self, state: &mut Locked<'_, Callers>, started: Time, timeout: Duration) -> Result<()> {
        loop {
            let channel = &state.connection.channel;
            let step = if state.user.binding {
                await_bind(state, started + timeout)
            } else if !channel.calls().is_bound() {
                bind(state, started, timeout)
            } else if channel.is_confirmed() {
                return Ok(());
            } else {
                self.check_server(state, started, timeout)
            };
            let channel = &state.connection.channel;
            match step {
                Err(error) if error.kind() != ErrorKind::Timeout && !disowns(&error) => return Err(error),
                Ok(()) if !state.user.binding && channel.calls().is_bound() => return Ok(()),
                _ if Time::now() - started >= timeout => return Err(unreachable(channel)),
                // Without retransmission each try is a connection, and nothing would pace them.
                Err(error) if error.kind() == ErrorKind::Timeout => return Err(unreachable(channel)),
                _ => {}
            }
        }
    }

    /// Makes a call that does nothing, and unbinds if the server does not know the client.
    fn check_server(&self, state: &mut Locked<'_, Callers>, started: Time, timeout: Duration) -> Result<()> {
        let (binds, extended) = (state.user.binds, state.connection.channel.calls().is_extended());
        match exchange(state, if extended { PING } else { wire::BIND }, &0u32, started, timeout) {
            Err(error) if disowns(&error) => {
                // Another thread may have heard first.
                if state.user.binds == binds && state.connection.channel.calls().is_bound() {
                    // A classic server that met the old nonce would take new calls for repeats.
                    state.connection.channel.unbind(if self.id == 0 { 0 } else { random_id() }, &error);
                }
                Err(error)
            }
            Err(error) if error.kind() != ErrorKind::NoProcedure => Err(error),
            _ => Ok(()),
        }
    }

    /// A random 31-bit number that stays the same for the client's life; 0 with `retransmit=off`.
    pub fn id(&self) -> u32 {
        self.id
    }

    /// Fails the calls in progress with [`ErrorKind::Cancelled`], and waits until they have
    /// returned. Later calls work as usual.
    pub fn cancel(&self) -> Result<()> {
        let mut state = self.shared.lock()?;
        state
            .connection
            .channel
            .fail_all(&ErrorKind::Cancelled.because("the call was cancelled; it may have run, once"));
        for waiter in std::mem::take(&mut state.user.awaiting_bind) {
            state.user.results.insert(waiter, Some(Err(ErrorKind::Cancelled.into())));
            state.connection.wake(waiter);
        }
        let key = state.user.next_key();
        state.user.cancelling.push(key);
        while state.user.results.keys().any(|&caller| caller < key) {
            state.wait(key, Role::Bystander, Time::NEVER)?;
        }
        state.user.cancelling.retain(|&other| other != key);
        Ok(())
    }

    /// While unreachable the client sends nothing, and its calls time out. For testing partitions.
    pub fn set_reachable(&self, reachable: bool) -> Result<()> {
        self.shared.lock()?.connection.channel.set_reachable(reachable);
        Ok(())
    }

    pub(crate) fn loss_percent(&self) -> u32 {
        self.loss_percent
    }

    pub(crate) fn origin(&self) -> Origin {
        self.shared.origin
    }

    pub(crate) fn is_extended(&self) -> Result<bool> {
        Ok(self.shared.lock()?.connection.channel.calls().is_extended())
    }

    pub(crate) fn into_channel(self) -> Channel {
        self.shared.into_channel()
    }
}

fn random_id() -> u32 {
    (sys::random_u64() as u32 >> 1).max(1)
}

fn bind(state: &mut Locked<'_, Callers>, started: Time, timeout: Duration) -> Result<()> {
    state.user.binding = true;
    let argument = state.connection.channel.calls().bind_argument();
    let reply = exchange(state, wire::BIND, &argument, started, timeout);
    state.user.binding = false;
    for waiter in std::mem::take(&mut state.user.awaiting_bind) {
        state.connection.wake(waiter);
    }
    let Reply { status, value } = reply?;
    state.connection.channel.bound(Answer { status, body: &value })?;
    state.user.binds += 1;
    Ok(())
}

/// It may return early.
fn await_bind(state: &mut Locked<'_, Callers>, until: Time) -> Result<()> {
    let key = state.user.next_key();
    state.user.results.insert(key, None);
    state.user.awaiting_bind.push(key);
    state.wait(key, Role::Bystander, until)?;
    state.user.awaiting_bind.retain(|&other| other != key);
    let cancelled = state.user.results.get_mut(&key).and_then(Option::take);
    leave(state, key);
    cancelled.transpose().map(drop)
}

fn exchange(
    state: &mut Locked<'_, Callers>,
    procedure: u32,
    arguments: &impl Encode,
    started: Time,
    timeout: Duration,
) -> Result<Reply<Vec<u8>>> {
    let key = state.user.next_key();
    let ticket = state.connection.channel.begin(key, procedure, arguments)?;
    state.user.results.insert(key, None);
    let reply = loop {
        state.wait(key, Role::Caller, started + timeout)?;
        if let Some(reply) = state.user.results.get_mut(&key).and_then(Option::take) {
            break reply;
        }
        let waited = Time::now() - started;
        if waited >= timeout {
            break Err(give_up(&mut state.connection.channel, ticket, waited));
        }
    };
    leave(state, key);
    reply
}

fn leave(state: &mut Locked<'_, Callers>, key: Key) {
    state.user.results.remove(&key);
    for index in 0..state.user.cancelling.len() {
        let canceller = state.user.cancelling[index];
        state.connection.wake(canceller);
    }
}

fn give_up(channel: &mut Channel, ticket: Ticket, waited: Duration) -> Error {
    let error = match channel.calls().was_sent(ticket) {
        true => ErrorKind::Timeout.because(format!(
            "no reply from {} in {} ms ({}); the call may have run, once",
            channel.endpoint(),
            waited.as_millis(),
            channel.cause_of_silence()
        )),
        false => unreachable(channel),
    };
    channel.abandon(ticket);
    error
}

fn unreachable(channel: &Channel) -> Error {
    let (endpoint, cause) = (channel.endpoint(), channel.cause_of_silence());
    ErrorKind::Unreachable.because(format!("cannot reach {endpoint} ({cause})"))
}
