//! The lab's `rpcc`.

pub mod calls;
pub mod channel;
mod dialled;
pub mod redial;
pub mod shared_connection;

use std::time::Duration;

use self::calls::{Tag, Ticket};
use self::channel::Channel;
use self::shared_connection::{Connection, Key, Locked, Receiver, Role, SharedConnection};
use crate::rpc::protocol::marshal::{Decode, Encode, Raw};
use crate::rpc::protocol::wire::{self, Answer};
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
    /// The address takes the options `poll=off` and `retransmit=off`, and for TLS `tls_cert`,
    /// `tls_key`, `tls_ca` and `tls_name`.
    pub fn new(address: &str) -> Result<Self> {
        let (endpoint, mut options) = address::split(address)?;
        let transport = Transport::from_options(&mut options)?;
        let retransmit = options.switch("retransmit")?.unwrap_or(true);
        options.finish()?;
        let id = if retransmit { random_id() } else { 0 };
        let channel = Channel::new(Endpoint::parse(endpoint)?, &transport, id)?;
        let shared = SharedConnection::new(channel, Callers::default())?;
        Ok(Self { id, loss_percent: transport.loss_percent, shared })
    }

    /// For a lock client's search. Its socket is the only descriptor that it needs.
    pub(crate) fn for_one_thread(endpoint: Endpoint, transport: &Transport) -> Result<Self> {
        let id = random_id();
        let shared =
            SharedConnection::for_one_thread(Channel::new(endpoint, transport, id)?, Callers::default());
        Ok(Self { id, loss_percent: transport.loss_percent, shared })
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
        self.bind_unless_down(timeout, Duration::MAX)
    }

    /// Also gives up once the connection has been down for `patience`.
    pub(crate) fn bind_unless_down(&self, timeout: Duration, patience: Duration) -> Result<()> {
        let mut state = self.shared.lock()?;
        if state.user.binding || state.connection.channel.calls().is_bound() {
            return Err(ErrorKind::Bind.because("the client is bound already"));
        }
        state.user.binding = true;
        let argument = state.connection.channel.calls().bind_argument();
        let reply = exchange(&mut state, wire::BIND, &argument, timeout, patience);
        state.user.binding = false;
        let Reply { status, value } = reply?;
        state.connection.channel.bound(Answer { status, body: &value })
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
        if !state.connection.channel.calls().is_bound() {
            return Err(ErrorKind::Bind.because("the client is not bound; bind it first"));
        }
        exchange(&mut state, procedure, &Raw(arguments), timeout, Duration::MAX)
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

fn exchange(
    state: &mut Locked<'_, Callers>,
    procedure: u32,
    arguments: &impl Encode,
    timeout: Duration,
    patience: Duration,
) -> Result<Reply<Vec<u8>>> {
    let started = Time::now();
    let key = state.user.next_key();
    let ticket = state.connection.channel.begin(key, procedure, arguments)?;
    state.user.results.insert(key, None);
    // Trouble left over from an earlier call does not use up this one's patience.
    let down_since = |channel: &Channel| channel.trouble().map(|trouble| trouble.since.max(started));
    let mut now = started;
    let reply = loop {
        let deadline =
            (started + timeout).min(down_since(&state.connection.channel).unwrap_or(now) + patience);
        state.wait(key, Role::Caller, deadline)?;
        if let Some(reply) = state.user.results.get_mut(&key).and_then(Option::take) {
            break reply;
        }
        now = Time::now();
        let down = down_since(&state.connection.channel).is_some_and(|since| now - since >= patience);
        if down || now - started >= timeout {
            break Err(give_up(&mut state.connection.channel, ticket, now - started));
        }
    };
    state.user.results.remove(&key);
    for index in 0..state.user.cancelling.len() {
        let canceller = state.user.cancelling[index];
        state.connection.wake(canceller);
    }
    reply
}

fn give_up(channel: &mut Channel, ticket: Ticket, waited: Duration) -> Error {
    let cause = channel.cause_of_silence().to_owned();
    let (endpoint, waited) = (channel.endpoint().to_string(), waited.as_millis());
    match channel.abandon(ticket) {
        true => ErrorKind::Timeout.because(format!(
            "no reply from {endpoint} in {waited} ms ({cause}); the call may have run, once"
        )),
        false => ErrorKind::Unreachable.because(format!("cannot reach {endpoint} ({cause})")),
    }
}
