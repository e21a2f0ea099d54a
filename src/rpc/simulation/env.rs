//! What every part of a run shares: its plan, chance, and the queue of events.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::Duration;

use crate::rpc::transport::address;
use crate::rpc::transport::stream::Transport;
use crate::rpc::{Call, Ticket};
use crate::sys::{SIMULATED_TIME, Time};

pub const MS: Duration = Duration::from_millis(1);

/// Each procedure takes its call's serial number, and gives it back.
pub const POOLED: u32 = 10;
pub const INLINE: u32 = 11;
pub const DEFERRED: u32 = 12;
pub const FAILING: u32 = 13;
pub const UNKNOWN: u32 = 14;

thread_local! {
    pub static IS_TRACING: Cell<bool> = const { Cell::new(false) };
}

pub enum Event {
    /// A frame reaches an end of a connection. With no frame, that end learns that it has closed.
    Arrive {
        wire: usize,
        end: usize,
        frame: Option<Vec<u8>>,
        sent_at: Time,
    },
    /// A program makes its next calls.
    Act(usize),
    Cancel {
        program: usize,
        client: u32,
        ticket: Ticket,
    },
    /// A deferred call is answered.
    Reply(Box<Call>, u32),
    /// The timers of every process run.
    Tick,
    BeginToStop,
    EndServer,
    StartServer,
}

/// Each run leaves out some faults, since one that is always there hides the rest. Rates are in parts per thousand.
#[derive(Debug)]
pub struct Plan {
    pub programs: usize,
    pub threads: usize,
    pub max_queued: usize,
    pub max_clients: usize,
    /// The longest that a handler usually takes, and that a program waits between calls.
    pub work: Duration,
    pub pace: Duration,
    pub loss_rate: u32,
    pub duplicate_rate: u32,
    pub delay_rate: u32,
    /// Of connections that come under another TLS name.
    pub rename_rate: u32,
    pub cancel_rate: u32,
    pub restart_rate: u32,
    /// The clients' `RPC_LOSSY`.
    pub loss_percent: u32,
}

pub struct Env {
    pub plan: Plan,
    /// The faults have been healed.
    pub is_calm: bool,
    /// By time, then in the order of scheduling.
    events: BTreeMap<(Time, u32), Event>,
    scheduled: u32,
}

impl Env {
    pub fn new(seed: u64) -> Self {
        fastrand::seed(seed);
        SIMULATED_TIME.set(Some(Time::ZERO + 1_000 * MS));
        let (programs, some) =
            (fastrand::usize(1..=3), |most| if fastrand::bool() { fastrand::u32(1..=most) } else { 0 });
        let plan = Plan {
            programs,
            threads: fastrand::usize(1..=3),
            max_queued: if fastrand::u8(..4) == 0 { 2 } else { 1_000 },
            max_clients: if fastrand::u8(..4) == 0 { programs } else { 1_000 },
            work: fastrand::u32(1..=200) * MS,
            pace: fastrand::u32(50..=400) * MS,
            loss_rate: some(100),
            duplicate_rate: some(200),
            delay_rate: some(100),
            rename_rate: if fastrand::u8(..3) == 0 { 400 } else { 0 },
            cancel_rate: some(400),
            restart_rate: some(30),
            loss_percent: some(10),
        };
        Self { plan, is_calm: false, events: BTreeMap::new(), scheduled: 0 }
    }

    pub fn schedule(&mut self, at: Time, event: Event) {
        self.scheduled += 1;
        self.events.insert((at, self.scheduled), event);
    }

    pub fn schedule_within(&mut self, longest: Duration, event: Event) {
        self.schedule(Time::now() + span(longest), event);
    }

    /// Moves time on to the next event, or else to `limit`.
    pub fn next_event(&mut self, limit: Time) -> Option<Event> {
        let next = self.events.first_entry().filter(|next| next.key().0 <= limit);
        let at = next.as_ref().map_or(limit, |next| next.key().0);
        SIMULATED_TIME.set(Some(at.max(Time::now())));
        Some(next?.remove())
    }

    /// By chance, until the faults are healed.
    pub fn mishap(&self, rate: u32) -> bool {
        !self.is_calm && fastrand::u32(..1_000) < rate
    }
}

/// Up to `longest`, and short spans are as likely as long ones, so that races are common.
pub fn span(longest: Duration) -> Duration {
    Duration::from_micros(1 + fastrand::u64(..=longest.as_micros() as u64 >> fastrand::u8(..4)))
}

pub fn transport(loss_percent: u32) -> Transport {
    let (_, mut options) = address::split("0?poll=off&shm=off").unwrap();
    Transport { loss_percent, ..Transport::from_options(&mut options).unwrap() }
}
