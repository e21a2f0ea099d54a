//! A call as a handler sees it.

use std::sync::Arc;
use std::time::Duration;

use super::overload::Turn;
use super::procedure::{Arrival, Procedure};
use crate::rpc::protocol::marshal::{Decode, Encode, Reader};
use crate::rpc::transport::stream::Peer;
use crate::sys::Time;
use crate::{Error, ErrorKind, Result};

/// A call that is owed its reply. It may be kept, and answered later from any thread.
///
/// Dropping it unanswered fails it with [`ErrorKind::Handler`].
pub struct Call {
    arrival: Arrival,
    /// Taken by the reply.
    procedure: Option<Arc<Procedure>>,
    /// An inline handler has none.
    turn: Option<Turn>,
}

impl Call {
    pub(super) fn new(arrival: Arrival, procedure: Arc<Procedure>, turn: Option<Turn>) -> Self {
        Self { arrival, procedure: Some(procedure), turn }
    }

    /// The marshalled arguments.
    pub fn arguments(&self) -> &[u8] {
        &self.arrival.arguments
    }

    pub(crate) fn take_arguments(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.arrival.arguments)
    }

    /// All the arguments; use a tuple for several.
    pub fn decode<A: Decode>(&self) -> Result<A> {
        Reader::new(self.arguments()).read_last()
    }

    /// How much longer the caller will wait. It counts from the arrival, so the trip here is not in it.
    /// `None` if the caller has no timeout or does not tell it, as the lab's clients do not.
    pub fn time_left(&self) -> Option<Duration> {
        self.arrival.deadline.timeout()
    }

    /// Whether the caller has given up: its time has run out, or it has cancelled the call or closed its client.
    /// A broken connection counts only after five minutes, since the call may be sent again on a new one.
    pub fn is_abandoned(&self) -> bool {
        self.arrival.is_abandoned_at(Time::now())
    }

    /// Where the call came from: `IP:PORT`, or `unix`.
    pub fn peer_address(&self) -> String {
        let Peer { host, port, .. } = &*self.arrival.peer;
        match port {
            Some(port) if host.contains(':') => format!("[{host}]:{port}"),
            Some(port) => format!("{host}:{port}"),
            None => host.clone(),
        }
    }

    /// Under TLS, the name in the caller's certificate.
    pub fn peer_name(&self) -> Option<&str> {
        self.arrival.peer.identity.as_deref()
    }

    /// On a Unix socket, the user that connected. The kernel vouches for it.
    pub fn peer_uid(&self) -> Option<u32> {
        self.arrival.peer.uid
    }

    /// On a Unix socket, the process that connected, if it is visible from the server's pid namespace.
    pub fn peer_pid(&self) -> Option<u32> {
        self.arrival.peer.pid
    }

    /// Answers with a status of zero or above, and a result.
    pub fn reply(self, status: i32, result: &(impl Encode + ?Sized)) {
        let mut bytes = Vec::new();
        result.encode(&mut bytes);
        self.reply_bytes(status, bytes);
    }

    /// Answers with a result that is marshalled already. The caller sees a negative status as
    /// [`ErrorKind::Handler`], since it would pass for one of the library's, such as "did not run".
    pub fn reply_bytes(mut self, status: i32, result: Vec<u8>) {
        self.finish(match status {
            0.. => Ok((status, result)),
            _ => Err(ErrorKind::Handler.because(format!("the handler returned {status}"))),
        });
    }

    /// Answers with an error. The caller gets its text, and [`ErrorKind::Handler`].
    ///
    /// An error of the kind [`ErrorKind::BadArguments`], as from [`Call::decode`], keeps that kind,
    /// which says that the call did not run. That does not hold for one that another server sent.
    pub fn fail(mut self, error: Error) {
        self.finish(Err(match error.kind() {
            ErrorKind::BadArguments if !error.is_remote() => error,
            _ => ErrorKind::Handler.because(error.to_string()),
        }));
    }

    fn finish(&mut self, outcome: Result<(i32, Vec<u8>)>) {
        if let Some(procedure) = self.procedure.take() {
            procedure.answer(&self.arrival, self.turn, outcome);
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if self.procedure.is_some() {
            self.finish(Err(ErrorKind::Handler.because("the handler ended without a reply")));
        }
    }
}
