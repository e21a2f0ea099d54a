//! A procedure's calls, from their arrival to their reply: whether each may start, and what is counted of it.
//!
//! A call either starts, and from then on only its handler answers it, or is refused here as not run.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, Weak};

use super::call::Call;
use super::commands::{CommandSender, NetworkCommand};
use super::metrics::ProcedureMetrics;
use super::overload::{Estimate, Load, Turn};
use super::reply_cache::CallId;
use crate::rpc::transport::stream::Peer;
use crate::sys::{Time, locked, log_later};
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
    figures: Mutex<(ProcedureMetrics, Estimate)>,
}

impl Procedure {
    pub fn new(number: u32, server: Arc<CommandSender>, load: Arc<Mutex<Load>>) -> Self {
        Self { server, load, figures: Mutex::new((ProcedureMetrics::new(number), Estimate::default())) }
    }

    pub fn metrics(&self) -> ProcedureMetrics {
        locked(&self.figures).0.clone()
    }

    /// A call arrives, and is owed a `serve`. One that needs a thread gets its turn, unless that would be too late.
    pub fn admit(&self, now: Time, deadline: Time, needs_thread: bool) -> Result<Option<Turn>> {
        let (metrics, estimate) = &mut *locked(&self.figures);
        metrics.calls += 1;
        metrics.queued += 1;
        if !needs_thread {
            return Ok(None);
        }
        locked(&self.load).admit(now, deadline, *estimate).map(Some).ok_or_else(overloaded)
    }

    /// Runs the handler, unless `start` is a refusal or the call is no longer worth running.
    pub fn serve(
        self: &Arc<Self>,
        now: Time,
        arrival: Arrival,
        turn: Option<Turn>,
        start: Result<()>,
        handler: &dyn Fn(Call),
    ) {
        if let Err(refusal) = self.leave_queue(now, &arrival, turn, start) {
            self.end_turn(turn);
            return self.send(&arrival, Err(refusal));
        }
        let number = arrival.procedure;
        if catch_unwind(AssertUnwindSafe(|| handler(Call::new(arrival, self.clone(), turn)))).is_err() {
            log_later!(Error, "the handler of procedure {number:#x} panicked");
        }
        if turn.is_some() {
            self.end_turn(turn);
            locked(&self.figures).1.record(Time::now() - now);
        }
    }

    fn leave_queue(&self, now: Time, arrival: &Arrival, turn: Option<Turn>, start: Result<()>) -> Result<()> {
        let (metrics, estimate) = &mut *locked(&self.figures);
        metrics.queued -= 1;
        if arrival.is_abandoned_at(now) {
            metrics.abandoned += 1;
            let cause = "the caller's time ran out before its turn; the call did not run";
            return Err(ErrorKind::Limit.because(cause));
        }
        if start.is_err() || (turn.is_some() && estimate.is_too_late(arrival.at, now, arrival.deadline)) {
            metrics.refusals += 1;
            return start.and(Err(overloaded()));
        }
        metrics.running += 1;
        if let Some(turn) = turn {
            locked(&self.load).start(now, turn);
        }
        Ok(())
    }

    pub fn answer(&self, arrival: &Arrival, turn: Option<Turn>, outcome: Result<(i32, Vec<u8>)>) {
        // A forked child would wait for ever on a mutex that its parent had locked.
        if !self.server.is_here() {
            return;
        }
        // Before the reply, or the caller's next call might find this one in its way.
        self.end_turn(turn);
        let took = Time::now() - arrival.at;
        locked(&self.figures).0.answered(took, outcome.is_ok());
        self.send(arrival, outcome);
    }

    fn end_turn(&self, turn: Option<Turn>) {
        if let Some(turn) = turn {
            locked(&self.load).end(turn);
        }
    }

    fn send(&self, arrival: &Arrival, outcome: Result<(i32, Vec<u8>)>) {
        self.server.send(NetworkCommand::Reply { call: arrival.id, procedure: arrival.procedure, outcome });
    }
}

fn overloaded() -> Error {
    ErrorKind::Limit.because("the server is too busy to answer in time; the call did not run")
}
