//! Connections that drop, repeat, delay and reorder frames.

use std::hash::BuildHasher;

use foldhash::fast::FixedState;

use super::env::{Env, Event, MS, Micros, Pid};

/// One connection. Numbers rise in the order of dialling.
pub type Wire = usize;
/// Where a server listens: 0 or 1.
pub type Address = usize;

#[derive(Clone)]
pub struct Frame {
    pub bytes: Vec<u8>,
    /// For the oracle alone: which call of the whole run a request belongs to.
    pub serial: usize,
}

struct End {
    pid: Pid,
    open: bool,
    /// When the last thing sent to this end arrives.
    last_arrival: Micros,
}

struct Connection {
    /// The client's, then the server's.
    ends: [End; 2],
    /// Nothing more gets through, though the ends may not know yet.
    severed: bool,
}

#[derive(Default)]
pub struct Network {
    pub listeners: [Option<Pid>; 2],
    connections: Vec<Connection>,
    digest: u64,
}

impl Network {
    pub fn client_of(&self, wire: Wire) -> Pid {
        self.connections[wire].ends[0].pid
    }

    pub fn is_open(&self, wire: Wire, pid: Pid) -> bool {
        self.connections[wire].ends.iter().any(|end| end.pid == pid && end.open)
    }

    /// Of every frame, its sender and its time.
    pub fn digest(&self) -> u64 {
        self.digest
    }

    fn side_of(&self, wire: Wire, pid: Pid) -> usize {
        usize::from(self.client_of(wire) != pid)
    }
}

impl Env {
    pub fn dial(&mut self, client: Pid, address: Address) -> Wire {
        let server = self.network.listeners[address].filter(|&server| self.hosts[server].alive);
        let end = |pid, open| End { pid, open, last_arrival: 0 };
        let ends = [end(client, true), end(server.unwrap_or(Pid::MAX), server.is_some())];
        self.network.connections.push(Connection { ends, severed: server.is_none() });
        let wire = self.network.connections.len() - 1;
        if server.is_none() {
            self.schedule(MS, client, Event::Closed(wire));
        }
        wire
    }

    pub fn connects_at_once(&self, wire: Wire) -> bool {
        let Connection { ends, severed } = &self.network.connections[wire];
        !severed && ends.iter().all(|end| self.hosts[end.pid].cut_off_until <= self.now)
    }

    pub fn send(&mut self, from: Pid, wire: Wire, frame: Frame) {
        self.network.digest =
            FixedState::default().hash_one((self.network.digest, self.now, from, &frame.bytes));
        if self.network.connections[wire].severed {
            return;
        }
        if self.mishap(self.plan.drop_rate) {
            return self.sever(wire);
        }
        let to = 1 - self.network.side_of(wire, from);
        if self.mishap(self.plan.duplicate_rate) {
            let wait = self.transit(wire, to) + self.span(1000 * MS);
            self.schedule(
                wait,
                self.network.connections[wire].ends[to].pid,
                Event::Frame(wire, frame.clone()),
            );
        }
        self.deliver(wire, to, Event::Frame(wire, frame), !self.plan.reorders);
    }

    /// What was sent before still arrives.
    pub fn hang_up(&mut self, pid: Pid, wire: Wire) {
        let side = self.network.side_of(wire, pid);
        let connection = &mut self.network.connections[wire];
        if std::mem::take(&mut connection.ends[side].open) && !connection.severed {
            self.deliver(wire, 1 - side, Event::Closed(wire), true);
        }
    }

    pub fn close_wires_of(&mut self, pid: Pid) {
        for wire in 0..self.network.connections.len() {
            if self.network.is_open(wire, pid) {
                self.hang_up(pid, wire);
            }
        }
    }

    /// Each end finds out in its own time.
    fn sever(&mut self, wire: Wire) {
        trace!(self, "wire {wire} is severed");
        self.network.connections[wire].severed = true;
        for side in 0..2 {
            let wait = self.transit(wire, side) + if self.chance(100) { self.span(2000 * MS) } else { 0 };
            self.schedule(wait, self.network.connections[wire].ends[side].pid, Event::Closed(wire));
        }
    }

    fn deliver(&mut self, wire: Wire, to: usize, event: Event, in_order: bool) {
        let arrival = self.now + self.transit(wire, to);
        let end = &mut self.network.connections[wire].ends[to];
        end.last_arrival = end.last_arrival.max(arrival);
        let (pid, arrival) = (end.pid, if in_order { end.last_arrival } else { arrival });
        self.schedule(arrival - self.now, pid, event);
    }

    /// A partition holds frames back, as TCP does, and lets them through when it ends.
    fn transit(&mut self, wire: Wire, to: usize) -> Micros {
        let ends = &self.network.connections[wire].ends;
        let cut_off_until =
            self.hosts[ends[to].pid].cut_off_until.max(self.hosts[ends[1 - to].pid].cut_off_until);
        let held = cut_off_until.saturating_sub(self.now);
        let slow = held > 0 || self.mishap(self.plan.delay_rate);
        held + self.span(if slow { 2000 * MS } else { 8 * MS })
    }
}
