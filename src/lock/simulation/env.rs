//! What every simulated process shares: true time, chance, and the queue of events.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use fastrand::Rng;
use slab::Slab;

use super::coverage::Coverage;
use super::network::{Frame, Network, Wire};
use super::oracle::Oracle;
use super::plan::Plan;
use super::program::Job;
use super::store::{Store, StoreStep};
use crate::sys::Time;

/// True time, which no process can read.
pub type Micros = u64;
pub const MS: Micros = 1000;

/// A process. One that starts again gets a new number.
pub type Pid = usize;

/// A clock's error, in parts per thousand.
const MAX_DRIFT: u64 = 50;

pub enum Event {
    Frame(Wire, Frame),
    Closed(Wire),
    Alarm,
    Job(Job),
    Store(StoreStep),
    ProcessDied(Pid),
}

pub struct Host {
    pub alive: bool,
    pub paused_until: Micros,
    pub cut_off_until: Micros,
    /// It talks over a Unix socket, so servers hear of its death.
    pub local: bool,
    boot_nanos: u64,
    nanos_per_micro: u64,
    alarm: Micros,
}

pub struct Env {
    pub now: Micros,
    pub rng: Rng,
    pub plan: Plan,
    /// The faults have been healed.
    pub calm: bool,
    pub hosts: Vec<Host>,
    pub network: Network,
    pub store: Store,
    pub oracle: Oracle,
    pub coverage: Coverage,
    pub tracing: bool,
    /// By time, then in order of scheduling.
    queue: BinaryHeap<Reverse<(Micros, u32, u32)>>,
    events: Slab<(Pid, Event)>,
    scheduled: u32,
}

impl Env {
    pub fn new(seed: u64, tracing: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self {
            now: 1,
            plan: Plan::draw(&mut rng),
            rng,
            calm: false,
            hosts: Vec::new(),
            network: Network::default(),
            store: Store::default(),
            oracle: Oracle::default(),
            coverage: Coverage::default(),
            tracing,
            queue: BinaryHeap::new(),
            events: Slab::new(),
            scheduled: 0,
        }
    }

    pub fn add_host(&mut self) -> Pid {
        self.hosts.push(Host {
            alive: true,
            paused_until: 0,
            cut_off_until: 0,
            local: self.rng.u8(..4) == 0,
            boot_nanos: self.rng.u64(..1 << 40),
            nanos_per_micro: 1000 - MAX_DRIFT + MAX_DRIFT * self.rng.u64(0..=2),
            alarm: Micros::MAX,
        });
        self.hosts.len() - 1
    }

    pub fn exit(&mut self, pid: Pid) {
        trace!(self, "p{pid} ends");
        self.hosts[pid].alive = false;
        self.oracle.forget_process(pid);
        self.close_wires_of(pid);
        for server in self.network.listeners.into_iter().flatten() {
            self.schedule(MS, server, Event::ProcessDied(pid));
        }
    }

    pub fn clock(&self, pid: Pid) -> Time {
        let host = &self.hosts[pid];
        Time::ZERO + Duration::from_nanos(host.boot_nanos + self.now * host.nanos_per_micro)
    }

    /// The process gets an [`Event::Alarm`] at this time on its own clock, or sooner.
    pub fn set_alarm(&mut self, pid: Pid, at: Time) {
        if at == Time::NEVER {
            return;
        }
        let wait =
            ((at - self.clock(pid)).as_nanos() as u64).div_ceil(self.hosts[pid].nanos_per_micro).max(1);
        if self.now + wait < self.hosts[pid].alarm {
            self.hosts[pid].alarm = self.now + wait;
            self.schedule(wait, pid, Event::Alarm);
        }
    }

    pub fn schedule(&mut self, wait: Micros, pid: Pid, event: Event) {
        self.scheduled += 1;
        self.queue.push(Reverse((self.now + wait, self.scheduled, self.events.insert((pid, event)) as u32)));
    }

    /// Moves time on to the next event that a running process gets, or else to `limit`.
    pub fn next_event(&mut self, limit: Micros) -> Option<(Pid, Event)> {
        while let Some(&Reverse((at, _, key))) = self.queue.peek().filter(|next| next.0.0 <= limit) {
            self.queue.pop();
            self.now = at;
            let (pid, event) = self.events.remove(key as usize);
            let host = &mut self.hosts[pid];
            let is_alarm = matches!(event, Event::Alarm);
            if !host.alive || (is_alarm && host.alarm > at) {
                continue;
            }
            if host.paused_until > at {
                // After a pause, a reply or a thread may well get in before the timers.
                let wait = host.paused_until - at + u64::from(is_alarm && self.rng.bool());
                self.schedule(wait, pid, event);
                continue;
            }
            if is_alarm {
                host.alarm = Micros::MAX;
            }
            return Some((pid, event));
        }
        self.now = limit;
        None
    }

    /// A rate is in parts per thousand.
    pub fn chance(&mut self, rate: u32) -> bool {
        rate > 0 && self.rng.u32(..1000) < rate
    }

    /// Like [`chance`](Self::chance), until the faults are healed.
    pub fn mishap(&mut self, rate: u32) -> bool {
        !self.calm && self.chance(rate)
    }

    /// How long a program takes over something; now and then longer than a lease.
    pub fn a_while(&mut self) -> Micros {
        let usual = if self.calm { 20 * MS } else { self.plan.pace };
        if self.mishap(30) { self.rng.u64(..3000 * MS) } else { self.span(usual) }
    }

    /// Up to `longest`, and short spans are as likely as long ones, so that races are common.
    pub fn span(&mut self, longest: Micros) -> Micros {
        let bound = longest >> self.rng.u8(..6);
        self.rng.u64(1..=bound.max(1))
    }
}
