//! Drives [`Calls`] and [`Redial`], as `rpc::client::channel` does: redials, and sends the pending calls again.

use super::coverage::Path;
use super::env::Env;
use super::event::{Address, Frame, Pid, Wire};
use super::sockets;
use crate::Result;
use crate::rpc::Encode;
use crate::rpc::client::calls::{Calls, Tag, Ticket};
use crate::rpc::client::redial::Redial;
use crate::rpc::protocol::wire::{self, Answer, Nonce, ReplyHeader, Xid};
use crate::sys::Time;

pub struct Channel {
    pub calls: Calls,
    address: Address,
    pub nonce: Nonce,
    pub wire: Option<Wire>,
    redial: Redial,
    /// Of the last reply.
    pub xid: Xid,
    pid: Pid,
    /// Oldest first, each with the oracle's serial number.
    pending: Vec<(Ticket, Tag, usize)>,
}

impl Channel {
    pub fn new(env: &mut Env, pid: Pid, address: Address) -> Self {
        let nonce = 1 + env.oracle.new_call() as Nonce;
        Self {
            calls: Calls::new(nonce),
            address,
            nonce,
            wire: None,
            redial: Redial::default(),
            xid: 0,
            pid,
            pending: Vec::new(),
        }
    }

    pub fn begin(&mut self, env: &mut Env, tag: Tag, procedure: u32, arguments: &impl Encode) {
        let ticket = self.calls.begin(tag, procedure, arguments).expect("no limit is near");
        let serial = env.oracle.new_call();
        self.pending.push((ticket, tag, serial));
        match self.wire {
            Some(wire) => {
                sockets::send(env, self.pid, wire, Frame { bytes: self.calls.send(ticket).into(), serial })
            }
            None => _ = self.advance(env),
        }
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
        for &(ticket, _, serial) in &self.pending {
            sockets::send(env, self.pid, wire, Frame { bytes: self.calls.send(ticket).into(), serial });
        }
    }

    pub fn receive<'a>(&mut self, frame: &'a [u8]) -> Option<(Tag, Result<Answer<'a>>)> {
        let (header, body) = wire::split_frame::<ReplyHeader>(frame);
        self.redial.reset();
        self.xid = header.xid;
        let ticket = self.calls.find(&header)?;
        self.pending.retain(|&(pending, ..)| pending != ticket);
        Some((self.calls.finish(ticket), Answer::from_frame(header.status, body)))
    }

    /// False if the call has ended already.
    pub fn abandon(&mut self, tag: Tag) -> bool {
        let Some(index) = self.pending.iter().position(|&(_, pending, _)| pending == tag) else {
            return false;
        };
        self.calls.finish(self.pending.remove(index).0);
        true
    }

    pub fn disconnect(&mut self, env: &mut Env) {
        if let Some(wire) = self.wire.take() {
            sockets::hang_up(env, self.pid, wire);
        }
        if self.calls.is_idle() {
            self.redial.reset();
        } else {
            self.redial.broke(env.clock(self.pid), String::new(), env.rng.u8(..));
        }
    }

    pub fn redial(&mut self, env: &mut Env) {
        self.disconnect(env);
        self.redial.skip_backoff();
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
