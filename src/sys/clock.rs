//! The clock behind every lease and deadline.

use std::ops::{Add, Sub};
use std::time::Duration;

/// Nanoseconds since boot. Unlike `Instant` it runs through suspend, as a lease must.
/// Arithmetic saturates, so `now + Duration::MAX` is [`Time::NEVER`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(u64);

impl Time {
    pub const ZERO: Self = Self(0);
    pub const NEVER: Self = Self(u64::MAX);

    pub fn now() -> Self {
        Self(read(libc::CLOCK_BOOTTIME))
    }

    /// How long a system call should wait for this moment; `None` is for ever.
    pub fn timeout(self) -> Option<Duration> {
        (self != Self::NEVER).then(|| self - Self::now())
    }
}

/// A cheaper clock that runs up to a kernel tick ahead: it reads the real one once in each tick.
#[derive(Default)]
pub struct RoughClock {
    tick: u64,
    tick_ends_by: Time,
}

impl RoughClock {
    /// Linux ticks at least a hundred times a second.
    const LONGEST_TICK: Duration = Duration::from_millis(10);

    #[inline]
    pub fn now_at_the_latest(&mut self) -> Time {
        // The one coarse clock that shows a suspend. Only its changes count, so the date does not.
        let tick = read(libc::CLOCK_REALTIME_COARSE);
        if tick != self.tick {
            *self = Self { tick, tick_ends_by: Time::now() + Self::LONGEST_TICK };
        }
        self.tick_ends_by
    }
}

#[inline]
fn read(clock: libc::clockid_t) -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is writable, and every supported kernel has both clocks.
    unsafe { libc::clock_gettime(clock, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        let nanos = u64::try_from(span.as_nanos()).unwrap_or(u64::MAX);
        Self(self.0.saturating_add(nanos))
    }
}

impl Sub for Time {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}
