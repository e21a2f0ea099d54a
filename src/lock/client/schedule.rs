//! When the lease thread wakes, and whether it reads the connection meanwhile.

use std::time::Duration;

use crate::rpc::client::shared_connection::WaitRole;
use crate::sys::Time;

/// While callers come and go they read their own replies, which saves waking a thread for each.
/// The lease thread looks this often whether they have stopped.
const STAND_BACK: Duration = Duration::from_millis(40);

#[derive(Default)]
pub struct LeaseSchedule {
    wakes_at: Time,
    /// A caller has waited since the lease thread last looked.
    callers_active: bool,
    /// It may look far more often than that, for postponed releases.
    stands_back_until: Time,
    /// It reads only because no caller did, and steps back when one comes.
    yields: bool,
    /// It reads whatever the callers do.
    must_read: bool,
}

impl LeaseSchedule {
    /// The lease thread's next wait. It `must_read` if replies are due that no caller waits for.
    pub fn next_wait(&mut self, now: Time, due: Time, must_read: bool) -> (WaitRole, Time) {
        if std::mem::take(&mut self.callers_active) {
            self.stands_back_until = now + STAND_BACK;
        }
        let stands_back = now < self.stands_back_until && !must_read;
        (self.yields, self.must_read) = (!stands_back && !must_read, must_read);
        self.wakes_at = if stands_back { due.min(self.stands_back_until) } else { due };
        (if stands_back { WaitRole::Bystander } else { WaitRole::Listener }, self.wakes_at)
    }

    /// A caller is about to wait. True if the lease thread must be woken, to step back.
    #[must_use]
    pub fn caller_waits(&mut self) -> bool {
        self.callers_active = true;
        std::mem::take(&mut self.yields)
    }

    /// A request has begun that no caller waits for. True if the lease thread must be woken, to read for it.
    #[must_use]
    pub fn start_reading(&mut self) -> bool {
        !std::mem::replace(&mut self.must_read, true)
    }

    /// There are bytes to send that no caller may wait for. True if the lease thread must be woken.
    #[must_use]
    pub fn stop_standing_back(&mut self) -> bool {
        let stood_back = self.callers_active || self.stands_back_until != Time::ZERO;
        (self.callers_active, self.stands_back_until) = (false, Time::ZERO);
        stood_back
    }

    /// True if the lease thread must be woken, since it would sleep past `due`.
    #[must_use]
    pub fn bring_forward(&mut self, due: Time) -> bool {
        if due >= self.wakes_at {
            return false;
        }
        self.wakes_at = Time::ZERO;
        true
    }
}
