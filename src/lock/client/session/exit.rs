//! The acquires that were waiting when the process began to exit.
//!
//! They must not keep the session, and they must not fail, since their threads still run and might
//! go on without the lock. So they are put off, and ask again only if the process lives on.

use super::ops::Op;
use super::output::OpId;
use crate::sys::Time;

pub struct Exit {
    /// Waits with a lower number are put off.
    first_later_op: OpId,
    resume_at: Time,
}

impl Exit {
    pub fn new(first_later_op: OpId) -> Self {
        Self { first_later_op, resume_at: Time::NEVER }
    }

    pub fn puts_off(&self, id: OpId, op: &Op) -> bool {
        id < self.first_later_op && op.is_waiting()
    }

    pub fn resume_at(&self) -> Time {
        self.resume_at
    }

    pub fn set_resume_at(&mut self, at: Time) {
        self.resume_at = at;
    }

    pub fn tick(&mut self, now: Time) {
        if self.resume_at <= now {
            *self = Self::new(0);
        }
    }
}
