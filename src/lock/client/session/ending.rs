//! The two ways in which a program is done with its client: it closes it, or its process exits.
//!
//! After either, the session ends whenever it holds nothing and no request needs it.

use super::errors;
use super::grant::Grant;
use super::leased::Leased;
use super::op::Op;
use crate::sys::Time;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ClientEnd {
    NotBegun,
    /// The waits that were put off go on at this time.
    Exiting(Time),
    Closed,
}

impl ClientEnd {
    /// Gives up every lock and fails every wait.
    pub fn close(&mut self, now: Time, leased: &mut Leased) {
        *self = Self::Closed;
        leased.ops.fail(&errors::closed(), &|op| !op.is_release());
        for grant in leased.holds.drop_all(&[]) {
            if leased.calls.is_classic() {
                leased.ops.release(now, [grant].into());
            }
        }
        leased.end(now);
    }

    /// Locks in use keep their lease, since other threads may still be working, and requests are still served.
    pub fn begin_exit(&mut self, now: Time, leased: &mut Leased) {
        *self = Self::Exiting(Time::NEVER);
        let Leased { ops, holds, lease, .. } = leased.check(now);
        holds.call_in_words();
        ops.put_off_waits(true);
        lease.keep_later_sessions_short();
        for id in ops.select(&Op::was_sent) {
            ops.send_carried_again(now, id);
        }
        ops.send_postponed(now, Time::NEVER);
    }

    /// If the process still lives then, the acquires that the exit put off ask again.
    pub fn resume_waits_at(&mut self, at: Time) {
        if let Self::Exiting(resume_at) = self {
            *resume_at = at;
        }
    }

    #[inline]
    pub fn next_deadline(self) -> Time {
        if let Self::Exiting(resume_at) = self { resume_at } else { Time::NEVER }
    }

    pub fn tick(&mut self, now: Time, leased: &mut Leased) {
        if self.next_deadline() <= now {
            *self = Self::Exiting(Time::NEVER);
            leased.ops.put_off_waits(false);
        }
    }

    /// After any input.
    #[inline]
    pub fn settle(self, now: Time, leased: &mut Leased) {
        if !matches!(self, Self::NotBegun) && leased.holds.is_empty() && !leased.ops.need_session() {
            leased.end(now);
        }
    }

    /// Whether the server has yet to confirm something that was given up.
    pub fn is_winding_up(self, now: Time, leased: &Leased) -> bool {
        let Leased { ops, holds, lease, calls, .. } = leased;
        match self {
            Self::NotBegun => false,
            Self::Closed => !calls.is_quiet() || lease.next_close() != Time::NEVER,
            Self::Exiting(_) if ops.has_unconfirmed_release() || holds.any(Grant::is_being_flushed) => true,
            // A lost session is not closed early: the program's margin holds through an exit too.
            Self::Exiting(_) => {
                holds.is_empty() && (lease.is_open() || !calls.is_quiet() || lease.next_close() <= now)
            }
        }
    }

    /// The process is exiting, and the server has yet to confirm the session's end.
    #[inline]
    pub fn awaits_last_answer(self, leased: &Leased) -> bool {
        matches!(self, Self::Exiting(_)) && !leased.lease.is_open() && !leased.calls.is_quiet()
    }
}
