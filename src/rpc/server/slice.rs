//! The share of a turn that one kind of work may take.

use std::time::Duration;

use crate::sys::Time;

/// A turn has at most nine slices, and a request may wait for two turns.
const LENGTH: Duration = Duration::from_millis(1);

/// Work is measured in time, since one request can cost a thousand times another.
/// Its user does one piece of work before asking, so all kinds make progress.
#[derive(Clone, Copy)]
pub struct Slice {
    end: Time,
}

impl From<Time> for Slice {
    fn from(start: Time) -> Self {
        Self { end: start + LENGTH }
    }
}

impl Slice {
    pub fn is_over(self) -> bool {
        self.is_over_at(Time::now())
    }

    pub fn is_over_at(self, now: Time) -> bool {
        now >= self.end
    }
}
