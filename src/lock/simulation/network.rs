//! Who listens where, and the state of each connection.

use std::hash::BuildHasher;

use foldhash::fast::FixedState;

use super::event::{Address, Frame, Micros, Pid, Wire};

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
    listeners: [Option<Pid>; 2],
    connections: Vec<Connection>,
    digest: u64,
}

impl Network {
    pub fn listen(&mut self, address: Address, server: Pid) {
        self.listeners[address] = Some(server);
    }

    pub fn listeners(&self) -> [Option<Pid>; 2] {
        self.listeners
    }

    /// With no server, the connection is severed from the start.
    pub fn connect(&mut self, client: Pid, server: Option<Pid>) -> Wire {
        let end = |pid, open| End { pid, open, last_arrival: 0 };
        let ends = [end(client, true), end(server.unwrap_or(Pid::MAX), server.is_some())];
        self.connections.push(Connection { ends, severed: server.is_none() });
        self.connections.len() - 1
    }

    /// The client, then the server.
    pub fn ends(&self, wire: Wire) -> [Pid; 2] {
        self.connections[wire].ends.each_ref().map(|end| end.pid)
    }

    pub fn peer_of(&self, wire: Wire, pid: Pid) -> Pid {
        let [client, server] = self.ends(wire);
        if pid == client { server } else { client }
    }

    pub fn is_open(&self, wire: Wire, pid: Pid) -> bool {
        self.connections[wire].ends.iter().any(|end| end.pid == pid && end.open)
    }

    pub fn open_wires(&self, pid: Pid) -> Vec<Wire> {
        (0..self.connections.len()).filter(|&wire| self.is_open(wire, pid)).collect()
    }

    /// False if that end was closed already.
    pub fn close(&mut self, wire: Wire, pid: Pid) -> bool {
        std::mem::take(&mut self.end(wire, pid).open)
    }

    pub fn sever(&mut self, wire: Wire) {
        self.connections[wire].severed = true;
    }

    pub fn is_severed(&self, wire: Wire) -> bool {
        self.connections[wire].severed
    }

    /// Something is to reach `to` at `arrival`. Returns when it does if it overtakes nothing.
    pub fn arrival_in_order(&mut self, wire: Wire, to: Pid, arrival: Micros) -> Micros {
        let end = self.end(wire, to);
        end.last_arrival = end.last_arrival.max(arrival);
        end.last_arrival
    }

    pub fn add_to_digest(&mut self, now: Micros, from: Pid, frame: &Frame) {
        self.digest = FixedState::default().hash_one((self.digest, now, from, &frame.bytes));
    }

    /// Of every frame, its sender and its time.
    pub fn digest(&self) -> u64 {
        self.digest
    }

    fn end(&mut self, wire: Wire, pid: Pid) -> &mut End {
        self.connections[wire].ends.iter_mut().find(|end| end.pid == pid).expect("it is one of the ends")
    }
}
