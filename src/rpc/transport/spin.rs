//! Polling briefly before sleeping, for as long as that pays.
//!
//! Waking a thread takes longer than the rest of a round trip, so a short wait costs less polled than
//! slept. A long one only burns a core. So a spinner keeps accounts. A wait that polling ends earns what
//! a sleep would have cost, and the polls are charged. An account that runs out sleeps at once for a while.
//!
//! Messages come in bursts, such as an acquire and its release. So the wait that follows a sleep has one
//! account, and the wait that follows a poll has another: polling within a burst may pay when polling
//! for the next burst does not.

use std::time::Duration;

use crate::sys::{self, Time};

const SLEEP_COST: Duration = Duration::from_micros(25);
/// The most that one wait's polls may cost: long enough for a sleeping peer to wake and answer.
const WAIT_BUDGET: Duration = Duration::from_micros(50);
/// A poll that takes longer gave the core to another thread. Little of that time was wasted.
const LONGEST_OWN_POLL: Duration = Duration::from_micros(3);
const YIELDED_POLL_COST: Duration = Duration::from_nanos(500);
/// A wait on a shared core ends after this long and this many polls, since it is in the others' way.
const LONGEST_WAIT: Duration = Duration::from_micros(100);
const MIN_POLLS: u32 = 8;
const MAX_CREDIT: Duration = Duration::from_millis(1);
/// Those who ran out get this much at the next whole period of the clock. Polling pays only if the
/// peer polls too, and in this way both ends try again together.
const TRIAL_CREDIT: Duration = Duration::from_micros(100);
const TRIAL_PERIOD: Duration = Duration::from_millis(30);

/// A yield that takes this long gave the core to other work for a whole time slice.
const STARVED: Duration = Duration::from_millis(2);
/// More than a hiccup: starving this much longer than polling means that the cores are busy.
const FORGIVEN_DEBT: Duration = Duration::from_millis(4);
/// Then sleep instead for this many times the rest of the debt. So a few processes that start cause a short
/// pause, and on cores that stay busy it grows to half a second, which bounds the loss at 1%.
const STARVED_PENALTY: u32 = 10;
const MAX_DEBT: Duration = Duration::from_millis(54);

/// Looking up the CPU quota takes as long as a few calls, so a short command never does.
const WAITS_BEFORE_QUOTA_CHECK: u32 = 200;
const WAITS_BETWEEN_QUOTA_CHECKS: u32 = 100_000;

/// Several round trips through shared memory, and about what it costs to switch threads.
const EAGER_BUDGET: Duration = Duration::from_micros(3);
/// A call that is queued, as for a lock, is polled for only while that is quicker than being woken.
const QUEUED_BUDGET: Duration = Duration::from_micros(30);
const MAX_SKIPS: u32 = 256;
const POLLS_PER_CLOCK_READ: u32 = 32;

#[derive(Clone, Copy)]
pub struct Spinner {
    after_sleep: Account,
    after_poll: Account,
    has_slept: bool,
    /// The cores are busy until then, or polling is off.
    paused_until: Time,
    /// Time lost to starving, less the time polled since.
    debt: Duration,
    /// A process that uses up its quota is stopped for tens of milliseconds, so it never polls.
    is_rationed: bool,
    waits_to_quota_check: u32,
    eager: Backoff,
    queued: Backoff,
}

#[derive(Clone, Copy)]
struct Account {
    credit: Duration,
    closed_until: Time,
}

impl Account {
    const NEW: Self = Self { credit: TRIAL_CREDIT, closed_until: Time::ZERO };

    fn earn(&mut self, amount: Duration) {
        self.credit = MAX_CREDIT.min(self.credit + amount);
    }

    fn charge(&mut self, now: Time, amount: Duration) {
        if amount <= self.credit {
            self.credit -= amount;
            return;
        }
        let into_period = (now - Time::ZERO).as_nanos() % TRIAL_PERIOD.as_nanos();
        self.closed_until = now + (TRIAL_PERIOD - Duration::from_nanos(into_period as u64));
        self.credit = TRIAL_CREDIT;
    }
}

/// What a server says through shared memory about its next reply.
#[derive(Clone, Copy, Default)]
pub struct Outlook {
    /// Other clients are busy too, and one that kept its core would keep them from theirs.
    pub is_crowded: bool,
    /// It has read the last request, and the reply waits for something else.
    pub is_queued: bool,
}

/// Tries to skip before the next one, and how many after the next miss.
#[derive(Clone, Copy, Default)]
struct Backoff {
    skips: u32,
    next_skips: u32,
}

impl Backoff {
    fn skip(&mut self) -> bool {
        let skipped = self.skips > 0;
        self.skips -= u32::from(skipped);
        skipped
    }

    fn hit(&mut self) {
        self.next_skips = 0;
    }

    fn miss(&mut self) {
        self.skips = self.next_skips;
        self.next_skips = (self.next_skips * 2 + 1).min(MAX_SKIPS);
    }
}

/// When to poll for the first time.
#[derive(PartialEq, Eq)]
pub enum FirstPoll {
    /// A server's next request may be there already.
    AtOnce,
    /// The peer has yet to do its part, and may need this very core.
    AfterYield,
}

impl Spinner {
    pub fn new(enabled: bool) -> Self {
        Self {
            paused_until: if enabled { Time::ZERO } else { Time::NEVER },
            after_sleep: Account::NEW,
            after_poll: Account::NEW,
            has_slept: true,
            debt: Duration::ZERO,
            is_rationed: false,
            waits_to_quota_check: WAITS_BEFORE_QUOTA_CHECK,
            eager: Backoff::default(),
            queued: Backoff::default(),
        }
    }

    pub fn is_enabled(&self) -> bool {
        self.paused_until != Time::NEVER
    }

    /// Polls memory for a moment, and keeps the core. Only for a peer that runs on another.
    pub fn spin_eagerly(&mut self, mut is_ready: impl FnMut() -> bool) -> bool {
        if !self.may_poll() || self.eager.skip() {
            return false;
        }
        let mut until = Time::NEVER;
        loop {
            for _ in 0..POLLS_PER_CLOCK_READ {
                if is_ready() {
                    self.eager.hit();
                    self.earn(SLEEP_COST);
                    return true;
                }
                std::hint::spin_loop();
            }
            let now = Time::now();
            until = until.min(now + EAGER_BUDGET);
            if now >= until {
                self.eager.miss();
                return false;
            }
        }
    }

    /// Calls `poll` until it has something. `None` means that it is time to sleep.
    pub fn spin<T>(&mut self, first: FirstPoll, poll: impl FnMut() -> Option<T>) -> Option<T> {
        self.spin_with(Outlook::default, first, poll)
    }

    pub fn spin_with<T>(
        &mut self,
        outlook: impl Fn() -> Outlook,
        first: FirstPoll,
        mut poll: impl FnMut() -> Option<T>,
    ) -> Option<T> {
        if !self.may_poll() {
            return None;
        }
        let started = Time::now();
        if !self.begins_to_poll(started) {
            return None;
        }
        let (mut now, mut spent, mut found) = (started, Duration::ZERO, None);
        let mut polls = 0;
        while found.is_none() && spent < WAIT_BUDGET && now >= self.paused_until {
            if outlook().is_queued {
                return self.spin_while_queued(now, poll);
            }
            if polls > 0 || first == FirstPoll::AfterYield {
                std::thread::yield_now();
            }
            found = poll();
            let before = std::mem::replace(&mut now, Time::now());
            let took = now - before;
            spent += if took > LONGEST_OWN_POLL { YIELDED_POLL_COST } else { took };
            self.watch_for_starving(now, took);
            polls += 1;
            if polls >= MIN_POLLS && now - started > LONGEST_WAIT {
                break;
            }
        }
        self.settle(now, spent, found.is_some());
        found
    }

    /// Those who poll in a long queue take turns at the cores with the one at its head.
    fn spin_while_queued<T>(&mut self, started: Time, mut poll: impl FnMut() -> Option<T>) -> Option<T> {
        if self.queued.skip() {
            return poll();
        }
        loop {
            std::thread::yield_now();
            let found = poll();
            if Time::now() - started > QUEUED_BUDGET {
                self.queued.miss();
                return found;
            }
            if found.is_some() {
                self.queued.hit();
                return found;
            }
        }
    }

    fn may_poll(&mut self) -> bool {
        if !self.is_enabled() {
            return false;
        }
        self.waits_to_quota_check -= 1;
        if self.waits_to_quota_check == 0 {
            (self.is_rationed, self.waits_to_quota_check) =
                (sys::cpu_is_rationed(), WAITS_BETWEEN_QUOTA_CHECKS);
        }
        !self.is_rationed
    }

    /// If not, the wait is slept.
    fn begins_to_poll(&mut self, now: Time) -> bool {
        let polls = now >= self.paused_until.max(self.account().closed_until);
        self.has_slept |= !polls;
        polls
    }

    fn account(&mut self) -> &mut Account {
        if self.has_slept { &mut self.after_sleep } else { &mut self.after_poll }
    }

    /// Enters a wait in its account.
    fn settle(&mut self, now: Time, spent: Duration, was_ended: bool) {
        if !was_ended {
            self.account().charge(now, spent.max(SLEEP_COST));
        } else if spent > SLEEP_COST {
            self.account().charge(now, spent - SLEEP_COST);
        } else {
            self.earn(SLEEP_COST - spent);
        }
        self.has_slept = !was_ended;
    }

    fn earn(&mut self, saved: Duration) {
        if !self.has_slept {
            self.after_poll.earn(saved);
        }
        // Every run of polls starts with one after a sleep, so that account shares in all that they save.
        self.after_sleep.earn(saved);
        self.has_slept = false;
    }

    fn watch_for_starving(&mut self, now: Time, gap: Duration) {
        if gap < STARVED {
            self.debt = self.debt.saturating_sub(gap);
            return;
        }
        // However long, one stall alone proves nothing.
        self.debt = MAX_DEBT.min(self.debt + gap.min(FORGIVEN_DEBT));
        self.paused_until = now + self.debt.saturating_sub(FORGIVEN_DEBT) * STARVED_PENALTY;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Goes round these waits, in microseconds, for a second. Returns the percentage of each that was polled for.
    fn percent_polled(spinner: &mut Spinner, now: &mut Time, waits: &[u64]) -> Vec<u32> {
        let (end, mut rounds, mut polled) = (*now + Duration::from_secs(1), 0, vec![0; waits.len()]);
        while *now < end {
            for (&wait, count) in waits.iter().zip(&mut polled) {
                let wait = Duration::from_micros(wait);
                if spinner.begins_to_poll(*now) {
                    let spent = wait.min(WAIT_BUDGET);
                    spinner.settle(*now + spent, spent, wait <= WAIT_BUDGET);
                    *count += 1;
                }
                *now = *now + wait;
            }
            rounds += 1;
        }
        Vec::from_iter(polled.iter().map(|count| count * 100 / rounds))
    }

    #[test]
    fn it_polls_while_calls_come_back_to_back_and_not_when_they_come_singly() {
        let (mut spinner, mut now) = (Spinner::new(true), Time::ZERO);
        let with_hiccups = [vec![8; 100], vec![500; 2]].concat();
        assert_eq!(percent_polled(&mut spinner, &mut now, &with_hiccups), [100; 102]);
        assert!(percent_polled(&mut spinner, &mut now, &[100])[0] <= 4);
        assert!(percent_polled(&mut spinner, &mut now, &[40])[0] <= 4);
        assert!(percent_polled(&mut spinner, &mut now, &[20])[0] >= 96);
    }

    #[test]
    fn at_ten_thousand_pairs_a_second_a_server_polls_for_the_release_and_sleeps_until_the_next_acquire() {
        let (mut spinner, mut now) = (Spinner::new(true), Time::ZERO);
        let polled = percent_polled(&mut spinner, &mut now, &[8, 92]);
        assert!(polled[0] >= 96 && polled[1] <= 4, "{polled:?}");
    }

    #[test]
    fn two_ends_that_ran_out_at_different_times_try_again_together() {
        let trials = [1, 17].map(|millisecond| {
            let (mut spinner, now) = (Spinner::new(true), Time::ZERO + Duration::from_millis(millisecond));
            spinner.settle(now, 2 * TRIAL_CREDIT, false);
            spinner.account().closed_until
        });
        assert_eq!(trials, [Time::ZERO + TRIAL_PERIOD; 2]);
    }

    #[test]
    fn stalls_stop_polling_only_when_they_outweigh_it_and_for_longer_as_they_go_on() {
        let (mut spinner, now) = (Spinner::new(true), Time::ZERO + Duration::from_secs(60));
        spinner.watch_for_starving(now, Duration::from_secs(1));
        for _ in 0..4 {
            spinner.watch_for_starving(now, FORGIVEN_DEBT / 4);
        }
        spinner.watch_for_starving(now, FORGIVEN_DEBT);
        assert!(spinner.begins_to_poll(now));
        spinner.watch_for_starving(now, STARVED);
        assert_eq!(spinner.paused_until, now + Duration::from_millis(20));
        for _ in 0..100 {
            spinner.watch_for_starving(now, STARVED);
        }
        assert_eq!(spinner.paused_until, now + Duration::from_millis(500));
    }
}
