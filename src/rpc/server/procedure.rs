//! A procedure's calls, from their arrival to their reply: whether each may start, and what is counted of it.
//!
//! A call either starts, and from then on only its handler answers it, or is refused here as not run.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::commands::{CommandSender, NetworkCommand};
use super::metrics::ProcedureMetrics;
use super::overload::{Estimate, Load, Turn};
use super::reply_cache::CallId;
use crate::rpc::transport::stream::Peer;
use crate::sys::{Time, locked};
use crate::{Error, ErrorKind, Result};

/// A request that has yet to find its handler.
pub struct Arrival {
    pub id: CallId,
    pub procedure: u32,
    pub arguments: Vec<u8>,
    pub peer: Arc<Peer>,
    pub at: Time,
    pub deadline: Time,
    /// The reply cache has the other end, and drops it when the caller gives up.
    pub wanted: Weak<()>,
}

impl Arrival {
    /// The memory that it takes.
    pub fn cost(&self) -> usize {
        size_of::<Self>() + self.arguments.len()
    }

    pub fn is_abandoned_at(&self, now: Time) -> bool {
        now >= self.deadline || self.wanted.strong_count() == 0
    }
}

/// It passes to a handler that takes another's place.
pub struct Procedure {
    server: Arc<CommandSender>,
    /// That of all the server's procedures.
    load: Arc<Mutex<Load>>,
    figures: Mutex<Figures>,
}

struct Figures {
    metrics: ProcedureMetrics,
    estimate: Estimate,
}

impl Procedure {
    pub fn new(number: u32, server: Arc<CommandSender>, load: Arc<Mutex<Load>>) -> Self {
        let figures = Figures { metrics: ProcedureMetrics::new(number), estimate: Estimate::default() };
        Self { server, load, figures: Mutex::new(figures) }
    }

    pub fn metrics(&self) -> ProcedureMetrics {
        locked(&self.figures).metrics.clone()
    }

    /// A call arrives and starts, on the network thread.
    pub fn start_inline(&self) {
        let metrics = &mut locked(&self.figures).metrics;
        metrics.calls += 1;
        metrics.running += 1;
    }

    /// A call arrives and is refused.
    pub fn turn_away(&self, arrival: &Arrival, reason: Error) {
        let metrics = &mut locked(&self.figures).metrics;
        metrics.calls += 1;
        metrics.refusals += 1;
        self.send(arrival, Err(reason));
    }

    /// A call arrives, and is owed a `take_turn` unless this refuses it.
    pub fn admit(&self, now: Time, arrival: &Arrival) -> Option<Turn> {
        let mut figures = locked(&self.figures);
        let turn = locked(&self.load).admit(now, arrival.deadline, figures.estimate);
        if turn.is_some() {
            figures.metrics.calls += 1;
            figures.metrics.queued += 1;
        } else {
            drop(figures);
            self.turn_away(arrival, overloaded());
        }
        turn
    }

    /// A call leaves the queue, and starts unless this refuses it. `thread` is an error if none can be had.
    pub fn take_turn(&self, now: Time, arrival: &Arrival, turn: Turn, thread: Result<()>) -> bool {
        let mut figures = locked(&self.figures);
        figures.metrics.queued -= 1;
        let reason = if arrival.is_abandoned_at(now) {
            figures.metrics.abandoned += 1;
            ErrorKind::Limit.because("the caller's time ran out before its turn; the call did not run")
        } else if thread.is_err() || figures.estimate.is_too_late(arrival.at, now, arrival.deadline) {
            figures.metrics.refusals += 1;
            thread.err().unwrap_or_else(overloaded)
        } else {
            figures.metrics.running += 1;
            locked(&self.load).start(now, turn);
            return true;
        };
        drop(figures);
        locked(&self.load).end(turn);
        self.send(arrival, Err(reason));
        false
    }

    /// The handler has given its thread back.
    pub fn end_turn(&self, turn: Turn, took: Duration) {
        locked(&self.load).end(turn);
        locked(&self.figures).estimate.record(took);
    }

    pub fn answer(&self, arrival: &Arrival, turn: Option<Turn>, outcome: Result<(i32, Vec<u8>)>) {
        // A forked child would wait for ever on a mutex that its parent had locked.
        if !self.server.is_here() {
            return;
        }
        // Before the reply, or the caller's next call might find this one in its way.
        if let Some(turn) = turn {
            locked(&self.load).end(turn);
        }
        let took = Time::now() - arrival.at;
        locked(&self.figures).metrics.answered(took, outcome.is_ok());
        self.send(arrival, outcome);
    }

    fn send(&self, arrival: &Arrival, outcome: Result<(i32, Vec<u8>)>) {
        self.server.send(NetworkCommand::Reply { call: arrival.id, procedure: arrival.procedure, outcome });
    }
}

fn overloaded() -> Error {
    ErrorKind::Limit.because("the server is too busy to answer in time; the call did not run")
}
