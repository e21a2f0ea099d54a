//! A client's pending calls, in a slab whose index is the lane. So a reply names its own record.
//!
//! A state machine. A call gets its header when it is first sent: until then it did not run, and may
//! go to any server. After that it is sent again unchanged, on every new connection, until it ends.

use std::collections::{BinaryHeap, VecDeque};
use std::time::Duration;

use crate::limits::MAX_CALLS_PER_CLIENT;
use crate::rpc::protocol::bind::{self, RpcVersion};
use crate::rpc::protocol::marshal::Encode;
use crate::rpc::protocol::spare;
use crate::rpc::protocol::wire::{self, Answer, Header, Lane, Nonce, ReplyHeader, RequestHeader, Xid};
use crate::rpc::transport::address::Endpoint;
use crate::sys::Time;
use crate::{Error, ErrorKind, Result};

/// A frame above this size is worth a system call to free, at either end.
pub const BULKY_BYTES: usize = 64 << 10;
/// Finding the calls that are overdue looks at every lane, so it is done no more often than this.
const DEADLINE_GRAIN: Duration = Duration::from_millis(1);
/// Lanes above this are for a burst, and keep no buffer after it.
const BUSY_LANES: usize = 256;
const LANES: u64 = MAX_CALLS_PER_CLIENT as u64;

/// Names a call. No two calls of one client have the same ticket, and a later call's is greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(pub(crate) u64);

impl Ticket {
    fn lane(self) -> usize {
        (self.0 % LANES) as usize
    }
}

/// A call from `begin` until `finish`.
pub struct PendingCall<P> {
    /// What to do with the reply.
    pub purpose: P,
    pub ticket: Ticket,
    began: Time,
    pub deadline: Time,
    /// If not, it did not run.
    pub was_sent: bool,
    was_sent_again: bool,
    procedure: u32,
}

/// The xid and the frame's buffer outlast each call.
struct LaneRecord<P> {
    xid: Xid,
    frame: Vec<u8>,
    call: Option<PendingCall<P>>,
    /// The last call that was sent here, if it ended with no reply.
    given_up: Option<Ticket>,
}

/// The lab's numbering: one series of xids, and an `xid_rep` just below the oldest that is pending.
/// With the extensions each lane has its own series instead, so a blocked call holds nothing back.
#[derive(Default)]
struct ClassicXids {
    last: Xid,
    /// The lanes of the pending calls, in the order of their xids.
    lanes: VecDeque<(Xid, usize)>,
}

pub struct Calls<P> {
    clt_nonce: Nonce,
    srv_nonce: Option<Nonce>,
    /// The one agreed in bind.
    version: RpcVersion,
    classic: ClassicXids,
    lanes: Vec<LaneRecord<P>>,
    free: Vec<usize>,
    /// Calls that ended without a reply, until the driver takes them.
    failed: VecDeque<(PendingCall<P>, Error)>,
    begun: u64,
    pending: usize,
    pending_bytes: usize,
    /// Calls that end do not put it off, so it may be earlier than any deadline.
    next_deadline: Time,
}

impl<P> Calls<P> {
    /// Nonce 0 turns off duplicate detection.
    pub fn new(clt_nonce: Nonce) -> Self {
        Self {
            clt_nonce,
            srv_nonce: None,
            version: bind::CLASSIC,
            classic: ClassicXids::default(),
            lanes: Vec::new(),
            free: Vec::new(),
            failed: VecDeque::new(),
            begun: 0,
            pending: 0,
            pending_bytes: 0,
            next_deadline: Time::NEVER,
        }
    }

    pub fn bind_argument(&self) -> u32 {
        if self.may_resend() { bind::OFFER } else { 0 }
    }

    /// Takes bind's result. Every lane goes on above the xids so far, so a late reply to a bind matches no call.
    pub fn bound(&mut self, answer: Answer<'_>) -> Result<()> {
        assert!(self.iter().all(|call| !call.was_sent), "calls were sent before bind");
        let (srv_nonce, extension) = bind::read_result(answer)?;
        self.srv_nonce = Some(srv_nonce);
        if let Some(extension) = extension {
            (self.version, self.clt_nonce) = (extension.version, extension.clt_nonce);
        }
        for record in &mut self.lanes {
            record.xid = record.xid.max(self.classic.last);
        }
        Ok(())
    }

    /// Forgets the server, so as to bind again as a stranger.
    pub fn unbind(&mut self) {
        assert!(self.iter().all(|call| !call.was_sent), "a call would go to two servers");
        // A classic server that met the old nonce would take new calls for repeats.
        if self.may_resend() {
            self.clt_nonce = Nonce::random();
        }
        (self.srv_nonce, self.version) = (None, bind::CLASSIC);
        self.classic = ClassicXids::default();
        for record in &mut self.lanes {
            record.given_up = None;
        }
    }

    /// As the lab's lock procedures take it.
    pub fn clt_nonce(&self) -> u32 {
        self.clt_nonce.0
    }

    pub fn may_resend(&self) -> bool {
        self.clt_nonce != Nonce::NONE
    }

    pub fn is_bound(&self) -> bool {
        self.srv_nonce.is_some()
    }

    pub fn is_extended(&self) -> bool {
        self.version != bind::CLASSIC
    }

    /// Whether the server can be made to answer at once, and the calls can be sent again.
    pub fn may_ping(&self) -> bool {
        self.may_resend() && (self.is_extended() || !self.is_bound())
    }

    pub fn is_idle(&self) -> bool {
        self.pending == 0
    }

    pub fn pending_bytes(&self) -> usize {
        self.pending_bytes
    }

    pub fn begin(
        &mut self,
        now: Time,
        purpose: P,
        procedure: u32,
        arguments: &(impl Encode + ?Sized),
        deadline: Time,
    ) -> Result<Ticket> {
        let lane = self.take_lane()?;
        let record = &mut self.lanes[lane];
        record.frame.clear();
        if let Err(error) =
            wire::write_frame(&mut record.frame, &RequestHeader::from_words([0; 5]), arguments)
        {
            record.frame = Vec::new();
            self.free.push(lane);
            return Err(error);
        }
        self.begun += 1;
        self.pending += 1;
        self.pending_bytes += record.frame.len();
        self.next_deadline = self.next_deadline.min(deadline);
        let ticket = Ticket(self.begun * LANES + lane as u64);
        record.call = Some(PendingCall {
            purpose,
            ticket,
            began: now,
            deadline,
            was_sent: false,
            was_sent_again: false,
            procedure,
        });
        Ok(ticket)
    }

    #[inline(always)]
    fn take_lane(&mut self) -> Result<usize> {
        if !self.is_extended() && (Xid::LAST.0 - self.classic.last.0) as usize <= self.pending {
            return Err(ErrorKind::Limit.because("this client has used every xid; make a new one"));
        }
        self.free.pop().map_or_else(|| self.add_lane(), Ok)
    }

    #[cold]
    fn add_lane(&mut self) -> Result<usize> {
        if self.lanes.len() == MAX_CALLS_PER_CLIENT {
            let cause = format!("this client has {MAX_CALLS_PER_CLIENT} calls in flight");
            return Err(ErrorKind::Limit.because(cause));
        }
        self.lanes.push(LaneRecord { xid: self.classic.last, frame: Vec::new(), call: None, given_up: None });
        Ok(self.lanes.len() - 1)
    }

    /// The call's frame. From now on it may have run.
    #[inline(always)]
    pub fn send(&mut self, now: Time, ticket: Ticket) -> &[u8] {
        let (lane, is_extended) = (ticket.lane(), self.is_extended());
        let LaneRecord { xid, frame, call, given_up } = &mut self.lanes[lane];
        let call = call.as_mut().expect("only a pending call is sent");
        call.was_sent_again = call.was_sent;
        if !call.was_sent {
            (call.was_sent, *given_up) = (true, None);
            let xid_rep;
            if is_extended {
                xid.0 += 1;
                xid_rep = Lane(lane as u32).as_xid_rep(*xid);
            } else {
                (*xid, xid_rep) = self.classic.next(lane);
            }
            let (clt_nonce, srv_nonce) = (self.clt_nonce, self.srv_nonce.unwrap_or(Nonce::NONE));
            let header =
                RequestHeader { xid: *xid, procedure: call.procedure, clt_nonce, srv_nonce, xid_rep };
            frame[4..wire::HEADER_BYTES]
                .copy_from_slice(header.to_words().map(u32::to_be_bytes).as_flattened());
        }
        if call.deadline != Time::NEVER && self.version >= bind::DEADLINES {
            wire::set_time_left(frame, call.deadline - now);
        }
        frame
    }

    pub fn frame(&self, ticket: Ticket) -> &[u8] {
        &self.lanes[ticket.lane()].frame
    }

    /// `None` once the call has ended.
    pub fn get(&self, ticket: Ticket) -> Option<&PendingCall<P>> {
        self.lanes.get(ticket.lane())?.call.as_ref().filter(|call| call.ticket == ticket)
    }

    pub fn iter(&self) -> impl Iterator<Item = &PendingCall<P>> {
        self.lanes.iter().filter_map(|record| record.call.as_ref())
    }

    /// Oldest first.
    pub fn tickets(&self, condition: &dyn Fn(&PendingCall<P>) -> bool) -> Vec<Ticket> {
        // A heap takes much less code than a sort.
        BinaryHeap::from_iter(self.iter().filter(|call| condition(call)).map(|call| call.ticket))
            .into_sorted_vec()
    }

    /// When to call [`overdue`](Self::overdue).
    pub fn next_deadline(&self) -> Time {
        self.next_deadline
    }

    /// The calls whose deadline has come.
    pub fn overdue(&mut self, now: Time) -> Vec<Ticket> {
        let next = self.iter().map(|call| call.deadline).filter(|&deadline| deadline > now).min();
        self.next_deadline = next.unwrap_or(Time::NEVER).max(now + DEADLINE_GRAIN);
        self.tickets(&|call| call.deadline <= now)
    }

    /// The pending call that a reply answers. A late or repeated reply answers none.
    #[inline]
    pub fn find(&self, reply: &ReplyHeader) -> Option<Ticket> {
        let answered = |record: &LaneRecord<P>| {
            let call = record.call.as_ref()?;
            (call.was_sent && record.xid == reply.xid).then_some(call.ticket)
        };
        let lane = if self.is_extended() {
            reply.lane.index()
        } else {
            self.classic.lanes[self.classic.position(reply.xid)?].1
        };
        let found = self.lanes.get(lane).and_then(answered);
        // A classic server in our server's place leaves noise where the lane should be.
        // Every pending call gets this same answer, so any with the xid will do.
        if found.is_none() && reply.status == ErrorKind::ServerRestarted.code() {
            return self.lanes.iter().find_map(answered);
        }
        found
    }

    #[inline]
    pub fn read_answer<'a>(&self, status: i32, body: &'a [u8]) -> Result<Answer<'a>> {
        if status >= 0 { Ok(Answer { status, body }) } else { self.read_failure(status, body) }
    }

    /// A status that the server cannot mean must not be taken to say that the call did not run.
    #[cold]
    fn read_failure<'a>(&self, status: i32, body: &'a [u8]) -> Result<Answer<'a>> {
        if self.is_extended() && ErrorKind::from_code(status).is_none() {
            let cause =
                format!("the server answered with the unknown status {status}; the call may have run, once");
            return Err(ErrorKind::BadReply.because(cause));
        }
        // A server that declined the extensions is the lab's, whose own codes end here.
        if status < ErrorKind::Cancelled.code() && self.may_resend() && self.is_bound() && !self.is_extended()
        {
            return Err(ErrorKind::Handler.because(format!("the server's handler returned {status}")));
        }
        Answer::from_frame(status, body)
    }

    /// A server denies a connection without looking for the call, so an earlier copy may have run.
    #[cold]
    pub fn denied(&self, ticket: Ticket, refusal: Error) -> Error {
        if self.is_bound() && self.get(ticket).is_some_and(|call| call.was_sent_again) {
            let cause = format!("the call was sent again and refused ({refusal}); it may have run, once");
            return ErrorKind::Forgotten.because(cause);
        }
        refusal
    }

    /// Ends a call that has been answered, and returns its purpose.
    #[inline(always)]
    pub fn finish(&mut self, ticket: Ticket) -> P {
        self.remove(ticket).purpose
    }

    #[inline(always)]
    fn remove(&mut self, ticket: Ticket) -> PendingCall<P> {
        let is_extended = self.is_extended();
        let record = &mut self.lanes[ticket.lane()];
        let call = record.call.take().expect("a call is finished once");
        self.pending -= 1;
        self.pending_bytes -= record.frame.len();
        if record.frame.capacity() > BULKY_BYTES || ticket.lane() >= BUSY_LANES {
            spare::recycle(&mut record.frame);
        }
        if call.was_sent && !is_extended {
            self.classic.end(record.xid);
        }
        // A lane that is worn out is retired.
        if record.xid < Xid::LAST {
            self.free.push(ticket.lane());
        }
        call
    }

    /// Ends a pending call that has had no reply.
    fn fail(&mut self, ticket: Ticket, error: Error) {
        let call = self.remove(ticket);
        if call.was_sent {
            self.lanes[ticket.lane()].given_up = Some(ticket);
        }
        self.failed.push_back((call, error));
    }

    pub fn fail_where(&mut self, condition: &dyn Fn(&PendingCall<P>) -> bool, error: &Error) {
        for ticket in self.tickets(condition) {
            self.fail(ticket, error.clone());
        }
    }

    /// False if the call has ended already.
    pub fn cancel(&mut self, ticket: Ticket) -> bool {
        let Some(call) = self.get(ticket) else { return false };
        let fate = if call.was_sent { "may have run, once" } else { "did not run" };
        self.fail(ticket, ErrorKind::Cancelled.because(format!("the call was cancelled; it {fate}")));
        true
    }

    /// Ends the calls that are overdue. True if any had been sent.
    pub fn time_out(&mut self, now: Time, server: &Endpoint, cause: &str) -> bool {
        let mut any_was_sent = false;
        for ticket in self.overdue(now) {
            let &PendingCall { was_sent, began, .. } =
                self.get(ticket).expect("only a pending call times out");
            let error = if was_sent {
                let waited = (now - began).as_millis();
                ErrorKind::Timeout.because(format!(
                    "no reply from {server} in {waited} ms ({cause}); the call may have run, once"
                ))
            } else {
                ErrorKind::Unreachable.because(format!("cannot reach {server} ({cause})"))
            };
            any_was_sent |= was_sent;
            self.fail(ticket, error);
        }
        any_was_sent
    }

    pub fn has_failures(&self) -> bool {
        !self.failed.is_empty()
    }

    pub fn next_failure(&mut self) -> Option<(PendingCall<P>, Error)> {
        self.failed.pop_front()
    }

    /// The calls that the server may still take to be wanted. A later call on the same lane tells it otherwise.
    pub fn given_up(&self) -> Vec<Ticket> {
        self.lanes.iter().filter_map(|record| record.given_up).collect()
    }

    pub fn is_given_up(&self, ticket: Ticket) -> bool {
        self.lanes[ticket.lane()].given_up == Some(ticket)
    }

    /// Tells an extended server that nobody waits for the last call that was sent on this one's lane.
    pub fn forget_frame(&self, ticket: Ticket) -> Option<Vec<u8>> {
        self.one_way(wire::FORGET, self.lanes[ticket.lane()].xid, Lane(ticket.lane() as u32), &())
    }

    pub fn goodbye_frame(&self) -> Option<Vec<u8>> {
        self.one_way(wire::GOODBYE, Xid(1), Lane::FIRST, &())
    }

    pub fn share_memory_frame(&self, bytes: u32) -> Option<Vec<u8>> {
        self.one_way(wire::SHARE_MEMORY, Xid(1), Lane::FIRST, &bytes)
    }

    fn one_way(&self, procedure: u32, xid: Xid, lane: Lane, arguments: &impl Encode) -> Option<Vec<u8>> {
        let srv_nonce = self.srv_nonce.filter(|_| self.is_extended())?;
        let xid_rep = lane.as_xid_rep(xid);
        let header = RequestHeader { xid, procedure, clt_nonce: self.clt_nonce, srv_nonce, xid_rep };
        let mut frame = Vec::new();
        wire::write_frame(&mut frame, &header, arguments).ok()?;
        Some(frame)
    }
}

impl<P> Calls<Option<P>> {
    /// A call that is given up at once: only the bytes of its answer matter.
    pub fn ping_frame(&mut self, now: Time) -> Option<Vec<u8>> {
        let ticket = self.begin(now, None, wire::PING, &0u32, Time::NEVER).ok()?;
        let frame = self.send(now, ticket).to_vec();
        self.finish(ticket);
        Some(frame)
    }
}

impl ClassicXids {
    /// Returns the xid and the `xid_rep`.
    fn next(&mut self, lane: usize) -> (Xid, Xid) {
        let xid_rep = self.lanes.front().map_or(self.last, |(oldest, _)| Xid(oldest.0 - 1));
        self.last.0 += 1;
        self.lanes.push_back((self.last, lane));
        (self.last, xid_rep)
    }

    fn position(&self, xid: Xid) -> Option<usize> {
        self.lanes.binary_search_by_key(&xid, |&(xid, _)| xid).ok()
    }

    #[inline(never)]
    fn end(&mut self, xid: Xid) {
        self.lanes.remove(self.position(xid).expect("a call that was sent has its xid"));
    }
}

#[cfg(test)]
mod tests;
