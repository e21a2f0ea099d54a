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
        #[cfg(test)]
        if let Some(now) = SIMULATED_TIME.get() {
            return now;
        }
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: `time` is writable, and every supported kernel has this clock.
        unsafe { libc::clock_gettime(libc::CLOCK_BOOTTIME, &mut time) };
        Self(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
    }

    /// For another process of this host, which reads the same clock.
    #[inline]
    pub fn as_nanos(self) -> u64 {
        self.0
    }

    pub fn from_nanos(nanos: u64) -> Self {
        Self(nanos)
    }

    /// How long a system call should wait for this moment; `None` is for ever.
    pub fn timeout(self) -> Option<Duration> {
        (self != Self::NEVER).then(|| self - Self::now())
    }
}

#[cfg(test)]
thread_local! {
    /// A simulation sets it. This thread's time then stands still there, and its random numbers are `fastrand`'s.
    pub static SIMULATED_TIME: std::cell::Cell<Option<Time>> = const { std::cell::Cell::new(None) };
}

/// A cheaper clock that runs up to a millisecond ahead. It reads the real one whenever the processor's counter
/// has moved far, and so sees a pause at once, even of the whole machine, whose kernel may then be late with its tick.
#[derive(Default)]
pub struct CycleClock {
    cycles: u64,
    span_ends_by: Time,
}

impl CycleClock {
    /// Counters run at over 100 MHz. One that stops in a suspend still counts more than this on the
    /// way there and back, and one that is reset, or is another processor's, is far off.
    const SPAN_CYCLES: u64 = 100_000;
    const LONGEST_SPAN: Duration = Duration::from_millis(1);

    #[inline]
    pub fn now_at_the_latest(&mut self) -> Time {
        let Some(cycles) = cycles() else { return Time::now() };
        if cycles.wrapping_sub(self.cycles) >= Self::SPAN_CYCLES || self.span_ends_by == Time::ZERO {
            *self = Self { cycles, span_ends_by: Time::now() + Self::LONGEST_SPAN };
        }
        self.span_ends_by
    }
}

#[inline]
fn cycles() -> Option<u64> {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every such processor has the instruction, which touches no memory.
    return Some(unsafe { std::arch::x86_64::_rdtsc() });
    #[cfg(not(target_arch = "x86_64"))]
    None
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cycle_clock_is_never_behind_and_never_far_ahead() {
        let mut clock = CycleClock::default();
        for round in 0..20_000 {
            if round % 1000 == 999 {
                std::thread::sleep(2 * CycleClock::LONGEST_SPAN);
            }
            let (before, read) = (Time::now(), clock.now_at_the_latest());
            assert!(before <= read && read <= Time::now() + CycleClock::LONGEST_SPAN);
        }
    }
}
