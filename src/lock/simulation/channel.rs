//! Drives [`Calls`] and [`Redial`], as `rpc::client::channel` does: redials, and sends the pending calls again.

use super::coverage::Path;
use super::env::Env;
use super::event::{Address, Frame, Pid, Wire};
use super::sockets;
use crate::Result;
use crate::lock::client::session::CallTag;
use crate::rpc::Encode;
use crate::rpc::client::calls::{Calls, Ticket};
use crate::rpc::client::redial::Redial;
use crate::rpc::protocol::wire::{self, Answer, Nonce, ReplyHeader, Xid};
use crate::sys::Time;

pub struct SimulatedChannel {
    /// Each with the oracle's serial number.
    pub calls: Calls<(CallTag, usize)>,
    address: Address,
    /// Its nonce, which is also the lab's `clt`.
    pub nonce: u32,
    pub wire: Option<Wire>,
    redial: Redial,
    /// Of the last reply.
    pub xid: Xid,
    pid: Pid,
}

impl SimulatedChannel {
    pub fn new(env: &mut Env, pid: Pid, address: Address) -> Self {
        let nonce = 1 + env.oracle.new_call() as u32;
        Self {
            calls: Calls::new(Nonce(nonce)),
            address,
            nonce,
            wire: None,
            redial: Redial::default(),
            xid: Xid::NONE,
            pid,
        }
    }

    pub fn begin(&mut self, env: &mut Env, tag: CallTag, procedure: u32, arguments: &impl Encode) {
        let (now, serial) = (env.clock(self.pid), env.oracle.new_call());
        let ticket = self.calls.begin(now, (tag, serial), procedure, arguments, Time::NEVER);
        match self.wire {
            Some(wire) => self.send(env, wire, ticket.expect("no limit is near")),
            None => _ = self.advance(env),
        }
    }

    fn send(&mut self, env: &mut Env, wire: Wire, ticket: Ticket) {
        let (_, serial) = self.calls.get(ticket).expect("it is pending").purpose;
        let bytes = self.calls.send(env.clock(self.pid), ticket).into();
        sockets::send(env, self.pid, wire, Frame { bytes, serial });
    }

    /// Dials if it is time to. Returns when to call it again.
    pub fn advance(&mut self, env: &mut Env) -> Time {
        if self.wire.is_some() || self.calls.is_idle() {
            return Time::NEVER;
        }
        if env.clock(self.pid) < self.redial.at() {
            env.coverage.reach(Path::BackedOff);
            return self.redial.at();
        }
        self.dial(env);
        Time::NEVER
    }

    pub fn down_since(&self) -> Option<Time> {
        self.redial.trouble().map(|trouble| trouble.since)
    }

    fn dial(&mut self, env: &mut Env) {
        let wire = sockets::dial(env, self.pid, self.address);
        self.wire = Some(wire);
        if sockets::connects_at_once(env, wire) {
            self.redial.connected(env.clock(self.pid));
        }
        for ticket in self.calls.tickets(&|_| true) {
            self.send(env, wire, ticket);
        }
    }

    pub fn receive<'a>(&mut self, frame: &'a [u8]) -> Option<(CallTag, Result<Answer<'a>>)> {
        let (header, body) = wire::split_frame::<ReplyHeader>(frame);
        self.redial.reset();
        self.xid = header.xid;
        let ticket = self.calls.find(&header)?;
        Some((self.calls.finish(ticket).0, Answer::from_frame(header.status, body)))
    }

    /// False if the call has ended already.
    pub fn abandon(&mut self, tag: CallTag) -> bool {
        let Some(ticket) = self.calls.tickets(&|call| call.purpose.0 == tag).pop() else { return false };
        self.calls.finish(ticket);
        true
    }

    pub fn disconnect(&mut self, env: &mut Env) {
        if let Some(wire) = self.wire.take() {
            sockets::hang_up(env, self.pid, wire);
        }
        if self.calls.is_idle() {
            self.redial.reset();
        } else {
            self.redial.broke(env.clock(self.pid), crate::ErrorKind::Unreachable.into());
        }
    }

    pub fn redial(&mut self, env: &mut Env) {
        self.disconnect(env);
        self.redial.end_pause_by(Time::ZERO);
    }

    pub fn close(self, env: &mut Env) {
        let Some(wire) = self.wire else { return };
        if let Some(bytes) = self.calls.goodbye_frame() {
            let serial = env.oracle.new_call();
            sockets::send(env, self.pid, wire, Frame { bytes, serial });
        }
        sockets::hang_up(env, self.pid, wire);
    }
}
