//! A client's pending calls: their xids, their frames, and which reply belongs to which.
//!
//! A state machine. Its driver sends each frame once, and all pending ones again, in order,
//! on every new connection.

use std::collections::BTreeMap;

use crate::limits::MAX_CALLS_PER_CLIENT;
use crate::rpc::protocol::bind::{self, Version};
use crate::rpc::protocol::marshal::Encode;
use crate::rpc::protocol::wire::{self, Answer, Lane, Nonce, ReplyHeader, RequestHeader, Xid};
use crate::{ErrorKind, Result};

/// The caller's own name for a call, which comes back with the reply.
pub type Tag = u64;

/// Stands for a call from `begin` until `finish`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket(Lane);

/// A frame above this size is worth a system call to free, at either end.
pub const BULKY_BYTES: usize = 64 << 10;

#[derive(Default)]
struct LaneState {
    xid: Xid,
    frame: Vec<u8>,
    pending: Option<Pending>,
}

#[derive(Clone, Copy)]
struct Pending {
    tag: Tag,
    order: u64,
    sent: bool,
}

enum Numbering {
    /// The lab's: one series of xids, and an `xid_rep` just below the oldest pending call.
    Classic { last_xid: Xid, pending: BTreeMap<Xid, Lane> },
    /// A series per lane, so a blocked call holds nothing back and a worn-out lane is retired.
    Lanes,
}

pub struct Calls {
    clt_nonce: Nonce,
    srv_nonce: Option<Nonce>,
    /// The one agreed in bind.
    version: Version,
    numbering: Numbering,
    lanes: Vec<LaneState>,
    free: Vec<Lane>,
    begun: u64,
    pending: usize,
}

impl Calls {
    /// Nonce 0 turns off duplicate detection.
    pub fn new(clt_nonce: Nonce) -> Self {
        Self {
            clt_nonce,
            srv_nonce: None,
            version: bind::CLASSIC,
            numbering: Numbering::Classic { last_xid: 0, pending: BTreeMap::new() },
            lanes: Vec::new(),
            free: Vec::new(),
            begun: 0,
            pending: 0,
        }
    }

    pub fn bind_argument(&self) -> u32 {
        if self.clt_nonce == 0 { 0 } else { bind::OFFER }
    }

    /// Takes bind's result. No other call may be pending.
    pub fn bound(&mut self, answer: Answer<'_>) -> Result<()> {
        assert_eq!(self.pending, 0, "calls were made before bind");
        let (srv_nonce, extension) = bind::read_result(answer)?;
        self.srv_nonce = Some(srv_nonce);
        if let Some(extension) = extension {
            (self.version, self.clt_nonce) = (extension.version, extension.clt_nonce);
            // Slots keep their xids, so a late copy of bind's reply matches no later call.
            self.numbering = Numbering::Lanes;
        }
        Ok(())
    }

    pub fn is_bound(&self) -> bool {
        self.srv_nonce.is_some()
    }

    pub fn is_extended(&self) -> bool {
        self.version != bind::CLASSIC
    }

    pub fn is_idle(&self) -> bool {
        self.pending == 0
    }

    pub fn begin(&mut self, tag: Tag, procedure: u32, arguments: &(impl Encode + ?Sized)) -> Result<Ticket> {
        if self.free.is_empty() && self.lanes.len() < MAX_CALLS_PER_CLIENT {
            self.free.push(self.lanes.len() as Lane);
            self.lanes.push(LaneState::default());
        }
        let lane = *self.free.last().ok_or_else(|| {
            ErrorKind::Limit.because(format!("this client has {MAX_CALLS_PER_CLIENT} calls in flight"))
        })?;
        let (xid, xid_rep) = match &self.numbering {
            Numbering::Lanes => {
                let xid = self.lanes[lane as usize].xid + 1;
                (xid, wire::swap_lane_and_xid_rep(xid, lane))
            }
            Numbering::Classic { last_xid: Xid::MAX, .. } => {
                return Err(ErrorKind::Limit.because("this client has used every xid; make a new one"));
            }
            Numbering::Classic { last_xid, pending } => {
                (last_xid + 1, pending.keys().next().map_or(*last_xid, |oldest| oldest - 1))
            }
        };
        let header = self.header(xid, procedure, xid_rep);
        let state = &mut self.lanes[lane as usize];
        state.frame.clear();
        if let Err(error) = wire::write_frame(&mut state.frame, &header, arguments) {
            state.frame = Vec::new();
            return Err(error);
        }
        assert!(state.pending.is_none(), "a lane carries one call at a time");
        self.free.pop();
        self.begun += 1;
        self.pending += 1;
        (state.xid, state.pending) = (xid, Some(Pending { tag, order: self.begun, sent: false }));
        if let Numbering::Classic { last_xid, pending } = &mut self.numbering {
            *last_xid = xid;
            pending.insert(xid, lane);
        }
        Ok(Ticket(lane))
    }

    /// The call's frame. From now on it may have run.
    pub fn send(&mut self, ticket: Ticket) -> &[u8] {
        let state = &mut self.lanes[ticket.0 as usize];
        state.pending.as_mut().expect("only a pending call is sent").sent = true;
        &state.frame
    }

    pub fn frame(&self, ticket: Ticket) -> &[u8] {
        &self.lanes[ticket.0 as usize].frame
    }

    pub fn was_sent(&self, ticket: Ticket) -> bool {
        self.lanes[ticket.0 as usize].pending.is_some_and(|pending| pending.sent)
    }

    /// Oldest first.
    pub fn pending(&self) -> Vec<Ticket> {
        let lanes = (0..).zip(&self.lanes);
        let mut pending: Vec<_> =
            lanes.filter_map(|(lane, state)| Some((state.pending?.order, lane))).collect();
        pending.sort_unstable();
        pending.into_iter().map(|(_, lane)| Ticket(lane)).collect()
    }

    /// The pending call that a reply answers. A late or repeated reply answers none.
    pub fn find(&self, reply: &ReplyHeader) -> Option<Ticket> {
        let is_answered = |state: &LaneState| state.pending.is_some() && state.xid == reply.xid;
        let lane = match &self.numbering {
            // A classic server in our server's place leaves noise where the lane should be.
            // Every pending call gets this same answer, so any with the xid will do.
            Numbering::Lanes if reply.status == ErrorKind::ServerRestarted.code() => {
                match self.lanes.get(reply.lane as usize) {
                    Some(state) if is_answered(state) => reply.lane,
                    _ => self.lanes.iter().position(is_answered)? as Lane,
                }
            }
            Numbering::Lanes => reply.lane,
            Numbering::Classic { pending, .. } => *pending.get(&reply.xid)?,
        };
        is_answered(self.lanes.get(lane as usize)?).then_some(Ticket(lane))
    }

    /// A classic handler may return any number. From an extended server, a status that the agreed
    /// version lacks says nothing of whether the call ran.
    pub fn read_answer<'a>(&self, status: i32, body: &'a [u8]) -> Result<Answer<'a>> {
        if status < 0 && self.is_extended() && ErrorKind::from_code(status).is_none() {
            let cause =
                format!("the server answered with the unknown status {status}; the call may have run, once");
            return Err(ErrorKind::BadReply.because(cause));
        }
        Answer::from_frame(status, body)
    }

    /// Ends a call, answered or not.
    pub fn finish(&mut self, Ticket(lane): Ticket) -> Tag {
        let state = &mut self.lanes[lane as usize];
        let tag = state.pending.take().expect("a call is finished once").tag;
        self.pending -= 1;
        if state.frame.capacity() > BULKY_BYTES {
            state.frame = Vec::new();
        }
        if let Numbering::Classic { pending, .. } = &mut self.numbering {
            pending.remove(&state.xid);
        }
        if state.xid < Xid::MAX {
            self.free.push(lane);
        }
        tag
    }

    /// Tells an extended server now what the lane's next call would tell it later.
    pub fn forget_frame(&self, Ticket(lane): Ticket) -> Option<Vec<u8>> {
        self.one_way(wire::FORGET, self.lanes[lane as usize].xid, lane, &())
    }

    pub fn goodbye_frame(&self) -> Option<Vec<u8>> {
        self.one_way(wire::GOODBYE, 1, 0, &())
    }

    /// Asks for shared memory, if the server knows of that.
    pub fn share_memory_frame(&self, bytes: u32) -> Option<Vec<u8>> {
        self.one_way(wire::SHARE_MEMORY, 1, 0, &bytes).filter(|_| self.version >= bind::SHARED_MEMORY)
    }

    fn one_way(&self, procedure: u32, xid: Xid, lane: Lane, arguments: &impl Encode) -> Option<Vec<u8>> {
        let mut frame = Vec::new();
        let header = self.header(xid, procedure, wire::swap_lane_and_xid_rep(xid, lane));
        wire::write_frame(&mut frame, &header, arguments).ok()?;
        self.is_extended().then_some(frame)
    }

    fn header(&self, xid: Xid, procedure: u32, xid_rep: Xid) -> RequestHeader {
        RequestHeader {
            xid,
            procedure,
            clt_nonce: self.clt_nonce,
            srv_nonce: self.srv_nonce.unwrap_or(0),
            xid_rep,
        }
    }
}

#[cfg(test)]
mod tests;
