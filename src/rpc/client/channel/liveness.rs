//! What a channel does about a connection on which nothing comes: it pings, and then moves on.

use super::{Channel, Duty, PING, SILENT};
use crate::rpc::client::dialled::Stage;
use crate::rpc::client::silence::Remedy;
use crate::sys::Time;

impl Channel {
    /// When the reader must stop waiting, for `look_into_silence`.
    pub(super) fn next_look(&mut self) -> Time {
        let mut until = if self.may_move() { self.dialler.review_at() } else { Time::NEVER };
        if self.duty != Duty::Session && self.stage() == Some(Stage::InUse) && !self.calls.is_idle() {
            let due = self.silence.expect(Time::now());
            if self.minds_silence() {
                until = until.min(due);
            }
        }
        until
    }

    pub(super) fn look_into_silence(&mut self) {
        let connected = matches!(self.stage(), Some(Stage::AwaitingWelcome | Stage::InUse));
        if self.may_move() && self.dialler.has_better(Time::now(), connected) {
            return self.leave_silent_address();
        }
        if !self.minds_silence() {
            return;
        }
        match self.poll_silence() {
            // Bind is its own ping.
            Some(Remedy::Ping) if self.calls.is_bound() => self.ping(),
            Some(Remedy::Ping) | None => {}
            Some(Remedy::Redial) => self.leave_silent_address(),
        }
    }

    /// A classic server has no ping, so only a call that timed out speaks against its connection.
    pub(super) fn look_into_timeout(&mut self) {
        if !self.minds_silence() && (self.retransmit || self.calls.is_idle()) && self.poll_silence().is_some()
        {
            self.leave_silent_address();
        }
    }

    /// Nothing that may be slow has been sent, so no answer speaks against the address.
    fn may_move(&self) -> bool {
        self.stage().is_some_and(|stage| stage != Stage::InUse || (self.retransmit && !self.calls.is_bound()))
    }

    /// Whether the server can be made to answer at once, and the calls can be sent again.
    fn minds_silence(&self) -> bool {
        self.retransmit && (self.calls.is_extended() || !self.calls.is_bound())
    }

    fn poll_silence(&mut self) -> Option<Remedy> {
        let dialled = self.dialled.as_ref()?;
        self.silence.poll(Time::now(), || dialled.backlog())
    }

    /// A call that is given up at once: only the bytes of its answer matter.
    fn ping(&mut self) {
        match self.calls.begin(0, PING, &()) {
            Ok(ticket) => {
                let frame = self.calls.frame(ticket).to_vec();
                self.calls.finish(ticket);
                self.send_one_way(&frame);
            }
            // Every lane is taken, so nothing can be learnt.
            Err(_) => self.silence.end(),
        }
    }

    fn leave_silent_address(&mut self) {
        self.dialler.move_on(Time::now());
        self.disconnect(SILENT);
    }
}
