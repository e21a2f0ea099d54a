//! Drives [`Calls`], as `rpc::client::channel` does: redials, and sends the pending calls again.

use std::time::Duration;

use super::env::Env;
use super::event::{Address, Frame, Pid, Wire};
use super::sockets;
use crate::Result;
use crate::rpc::Encode;
use crate::rpc::client::calls::{Calls, Tag, Ticket};
use crate::rpc::protocol::wire::{self, Answer, Nonce, ReplyHeader, Xid};
use crate::sys::Time;

const PROBATION: Duration = Duration::from_secs(1);

pub struct Channel {
    pub calls: Calls,
    address: Address,
    pub nonce: Nonce,
    pub wire: Option<Wire>,
    pub down_since: Option<Time>,
    pub redial_at: Time,
    /// Of the last reply.
    pub xid: Xid,
    pid: Pid,
    breaks: u32,
    /// The start of the last trouble, and when a new connection seemed to end it.
    eased: Option<(Time, Time)>,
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
            down_since: None,
            redial_at: Time::NEVER,
            xid: 0,
            pid,
            breaks: 0,
            eased: None,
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
            None if self.redial_at == Time::NEVER => self.dial(env),
            None => {}
        }
    }

    pub fn dial(&mut self, env: &mut Env) {
        let wire = sockets::dial(env, self.pid, self.address);
        (self.wire, self.redial_at) = (Some(wire), Time::NEVER);
        if sockets::connects_at_once(env, wire) {
            self.eased = self.down_since.take().map(|since| (since, env.clock(self.pid)));
        }
        for &(ticket, _, serial) in &self.pending {
            sockets::send(env, self.pid, wire, Frame { bytes: self.calls.send(ticket).into(), serial });
        }
    }

    pub fn receive<'a>(&mut self, frame: &'a [u8]) -> Option<(Tag, Result<Answer<'a>>)> {
        let (header, body) = wire::split_frame::<ReplyHeader>(frame);
        (self.breaks, self.down_since, self.eased, self.xid) = (0, None, None, header.xid);
        let ticket = self.calls.find(&header)?;
        self.pending.retain(|&(pending, ..)| pending != ticket);
        Some((self.calls.finish(ticket), Answer::from_frame(header.status, body)))
    }

    /// False if the call has ended already.
    pub fn abandon(&mut self, tag: Tag) -> bool {
        let index = self.pending.iter().position(|&(_, pending, _)| pending == tag);
        index.map(|index| self.calls.finish(self.pending.remove(index).0)).is_some()
    }

    pub fn break_link(&mut self, env: &mut Env) {
        self.wire.take().into_iter().for_each(|wire| sockets::hang_up(env, self.pid, wire));
        if self.calls.is_idle() {
            (self.breaks, self.down_since, self.redial_at) = (0, None, Time::NEVER);
            return;
        }
        let now = env.clock(self.pid);
        self.redial_at = now + Duration::from_millis([0, 0, 30, 100, 300][self.breaks.min(4) as usize]);
        self.breaks += 1;
        let relapse = self.eased.take().filter(|&(_, at)| now - at < PROBATION);
        self.down_since.get_or_insert(relapse.map_or(now, |(since, _)| since));
    }

    pub fn redial(&mut self, env: &mut Env) {
        self.break_link(env);
        if !self.calls.is_idle() {
            self.dial(env);
        }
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
