//! A channel that one thread has to itself, to ask a server what it is. It needs no descriptor but its socket.

use std::sync::Arc;
use std::time::Duration;

use super::channel::{Channel, Duty};
use super::reply::Reply;
use crate::Result;
use crate::rpc::protocol::marshal::Encode;
use crate::rpc::protocol::wire::{self, Nonce};
use crate::rpc::transport::address::host::Host;
use crate::rpc::transport::stream::Transport;
use crate::sys::Time;

impl<P: Default> Channel<P> {
    /// If it is dropped without [`adopt`](Self::adopt), the next probe begins with the host's next address.
    pub fn probe(host: Arc<Host>, transport: &Transport) -> Result<Self> {
        Self::new(host, transport, Nonce::random(), Duty::Probe)
    }

    /// For the middle of a sentence: `connection refused`, with no error number.
    pub fn brief_cause_of_silence(&self) -> String {
        let cause = self.cause_of_silence();
        let Some((text, rest)) = cause.split_once(" (os error") else { return cause };
        text.to_lowercase() + rest.split_once(')').map_or("", |(_, rest)| rest)
    }

    pub fn bind_alone(&mut self, timeout: Duration) -> Result<()> {
        self.call_alone(wire::BIND, &self.calls().bind_argument(), timeout).map(drop)
    }

    pub fn call_alone(
        &mut self,
        procedure: u32,
        arguments: &dyn Encode,
        timeout: Duration,
    ) -> Result<Reply<Vec<u8>>> {
        self.read_clock();
        self.begin(P::default(), procedure, arguments, self.now() + timeout)?;
        loop {
            self.advance();
            if let Some((.., error)) = self.next_failure() {
                return Err(error);
            }
            let mut turn = self.start_reading(Time::NEVER);
            let (filled, mut reply) = (turn.wait(None), None);
            self.read_clock();
            while let Some(frame) = self.next_frame(&mut turn) {
                if let Some((.., answer)) = self.receive(frame) {
                    reply = Some(answer.map(Reply::copied));
                }
            }
            self.finish_reading(turn, filled);
            if let Some(reply) = reply {
                return reply;
            }
        }
    }
}
