//! What can happen to a simulated process.

use crate::lock::client::session::CallTag;
use crate::lock::client::session::RequestId;
use crate::lock::protocol::messages::Term;
use crate::lock::protocol::name::{Name, Token};
use crate::lock::server::store::Change;
use crate::lock::server::store::etcd::election::{GuardedWrite, LeaderValue};
use crate::rpc::transport::address::Endpoint;
use crate::sys::Time;

/// True time, which no process can read.
pub type Micros = u64;
pub const MS: Micros = 1000;

/// A process. One that starts again gets a new number.
pub type Pid = usize;
/// One connection. Numbers rise in the order of dialling.
pub type Wire = usize;
/// Where a server listens: 0 or 1.
pub type Address = usize;

pub fn endpoint(address: Address) -> Endpoint {
    Endpoint::Tcp { host: format!("server{address}"), port: 1 }
}

pub enum Event {
    Frame(Wire, Frame),
    Closed(Wire),
    Alarm,
    Job(Job),
    Store(StoreStep),
    Etcd(Box<EtcdRequest>),
    ProcessDied(Pid),
}

#[derive(Clone)]
pub struct Frame {
    pub bytes: Vec<u8>,
    /// For the oracle alone: which call of the whole run a request belongs to.
    pub serial: usize,
}

pub enum Job {
    /// A thread's rest, work or flush is over.
    Resume(usize),
    Cancel(RequestId),
    GiveUp(CallTag),
    CallbackReturns {
        name: Name,
        token: Token,
        gives_back: bool,
    },
    StopClosing,
    BeginExit,
    /// The exit hook has stopped waiting for the server.
    FinishExit,
}

/// A read of the leader key, or with `write` a transaction.
#[derive(Clone)]
pub struct EtcdRequest {
    pub from: Pid,
    /// The same for each copy.
    pub id: u64,
    pub write: Option<GuardedWrite>,
    pub changes: Vec<Change>,
    /// For the oracle alone: the term that made the changes.
    pub term: Term,
}

/// For a server's store thread.
pub enum StoreStep {
    Answered { id: u64, applied: bool, leader: Option<LeaderValue> },
    Write,
    Written,
}

/// From a server's store thread to its network thread.
pub enum StoreReport {
    ServeUntil(Time),
    Leader(Option<String>),
    TermBegan,
    Stored(usize),
    WriteFailed,
    /// The process dies here.
    Crash,
}
