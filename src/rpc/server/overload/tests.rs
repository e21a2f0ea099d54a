use std::collections::VecDeque;

use proptest::prelude::*;

use super::*;

const MILLISECOND: Duration = Duration::from_millis(1);

/// A pool in virtual time, whose calls take `run`, give or take a fifth.
struct Bench {
    load: Load,
    estimate: Estimate,
    now: Time,
    run: Duration,
    rng: fastrand::Rng,
    queue: VecDeque<(Turn, Time, Time)>,
    /// With when each started and ends, and its deadline.
    running: Vec<(Turn, Time, Time, Time)>,
    in_time: u32,
    late: u32,
    refused: u32,
}

impl Bench {
    fn new(threads: u32, run: Duration, seed: u64) -> Self {
        let (load, estimate, rng) = (Load::new(threads), Estimate::default(), fastrand::Rng::with_seed(seed));
        let (queue, running) = (VecDeque::new(), Vec::new());
        Self { load, estimate, now: Time::ZERO, run, rng, queue, running, in_time: 0, late: 0, refused: 0 }
    }

    fn call(&mut self, timeout: Duration) {
        match self.load.admit(self.now, self.now + timeout, self.estimate) {
            Some(turn) => self.queue.push_back((turn, self.now, self.now + timeout)),
            None => self.refused += 1,
        }
    }

    fn pass_a_millisecond(&mut self) {
        for (turn, started, _, deadline) in self.running.extract_if(.., |(_, _, end, _)| *end <= self.now) {
            self.estimate.record(self.now - started);
            self.load.end(turn);
            *if self.now <= deadline { &mut self.in_time } else { &mut self.late } += 1;
        }
        while self.running.len() < self.load.threads as usize
            && let Some((turn, arrival, deadline)) = self.queue.pop_front()
        {
            if self.estimate.is_too_late(arrival, self.now, deadline) {
                self.load.end(turn);
                self.refused += 1;
            } else {
                let end = self.now + self.run * self.rng.u32(80..=120) / 100;
                self.load.start(self.now, turn);
                self.running.push((turn, self.now, end, deadline));
            }
        }
        self.now = self.now + MILLISECOND;
    }

    /// For a second, with timeouts of 300 ms. Returns how many were in time, late and refused.
    fn offer(&mut self, calls: u32) -> [u32; 3] {
        for millisecond in 0..1_000 {
            if millisecond % (1_000 / calls) == 0 {
                self.call(300 * MILLISECOND);
            }
            self.pass_a_millisecond();
        }
        [&mut self.in_time, &mut self.late, &mut self.refused].map(std::mem::take)
    }
}

#[test]
fn a_burst_that_fits_is_not_refused_and_a_free_thread_takes_any_call() {
    let mut bench = Bench::new(1, 10 * MILLISECOND, 1);
    bench.offer(10);
    for _ in 0..70 {
        bench.call(1_000 * MILLISECOND);
    }
    assert_eq!((bench.refused, bench.queue.len()), (0, 70));

    let mut bench = Bench::new(1, 10 * MILLISECOND, 1);
    bench.estimate = Estimate(Duration::from_secs(60));
    assert_eq!(bench.offer(10), [10, 0, 0]);
}

#[test]
fn a_call_that_is_nearly_done_keeps_nobody_out() {
    let mut bench = Bench::new(1, 200 * MILLISECOND, 1);
    bench.estimate = Estimate(bench.run);
    bench.call(240 * MILLISECOND);
    bench.pass_a_millisecond();
    bench.call(240 * MILLISECOND);
    assert_eq!(bench.refused, 1);
    bench.now = bench.now + 190 * MILLISECOND;
    bench.call(240 * MILLISECOND);
    assert_eq!(bench.refused, 1);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, ..crate::rpc::seeded() })]

    /// The pool can do 200 calls a second.
    #[test]
    fn at_five_times_capacity_most_of_it_is_in_time_and_all_is_well_a_second_later(threads in 1..=20u32, seed: u64) {
        let mut bench = Bench::new(threads, 5 * MILLISECOND * threads, seed);
        bench.offer(1_000);
        for _ in 0..3 {
            let [in_time, late, _] = bench.offer(1_000);
            prop_assert!(in_time >= 160 && late <= 4, "{in_time} in time, {late} late");
        }
        bench.offer(100);
        prop_assert_eq!(&bench.offer(100)[1..], [0, 0]);
        bench.offer(1);
        prop_assert_eq!((bench.load.work, bench.load.starts), (Duration::ZERO, Duration::ZERO));
    }
}
