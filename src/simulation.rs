//! What the simulations of locks and of calls share: their seeds, and the counts of the paths that runs
//! reached, by which a simulation that has gone soft is noticed.

use std::fmt::Debug;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicU64, Ordering};

pub trait Paths: Copy + Debug + Send + 'static {
    const ALL: &[Self];

    fn index(self) -> usize;
}

/// Declares a simulation's `Path` and its `Coverage`.
macro_rules! paths {
    ($($name:ident,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Path { $($name,)* }

        pub type Coverage = crate::simulation::Coverage<Path>;

        impl crate::simulation::Paths for Path {
            const ALL: &[Self] = &[$(Self::$name,)*];

            fn index(self) -> usize {
                self as usize
            }
        }
    };
}
pub(crate) use paths;

pub struct Coverage<P>(Vec<u64>, PhantomData<P>);

impl<P: Paths> Default for Coverage<P> {
    fn default() -> Self {
        Self(vec![0; P::ALL.len()], PhantomData)
    }
}

impl<P: Paths> Coverage<P> {
    pub fn reach(&mut self, path: P) {
        self.reach_if(true, path);
    }

    pub fn reach_if(&mut self, reached: bool, path: P) {
        self.0[path.index()] += u64::from(reached);
    }

    fn add(&mut self, other: &Self) {
        for (total, count) in self.0.iter_mut().zip(&other.0) {
            *total += count;
        }
    }
}

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().unwrap_or_else(|_| panic!("{name} is not a number")))
}

/// Shares the seeds among the cores, and stops at a failure. `run` takes a seed, and whether to print each step.
/// The `usual` number of seeds must reach every path.
pub fn run_seeds<P: Paths>(subject: &str, usual: u64, run: fn(u64, bool) -> Coverage<P>) {
    let (first, count) = (setting("YFS_FIRST_SEED").unwrap_or(0), setting("YFS_SEEDS").unwrap_or(usual));
    let (next, end) = (AtomicU64::new(first), first + count);
    let work = || {
        let mut coverage = Coverage::default();
        loop {
            let seed = next.fetch_add(1, Ordering::Relaxed);
            if seed >= end {
                return coverage;
            }
            let Ok(reached) = std::panic::catch_unwind(|| run(seed, count == 1)) else {
                next.store(end, Ordering::Relaxed);
                panic!(
                    "seed {seed} failed; watch it with `make simulate OF={subject} SEEDS=1 FIRST_SEED={seed}`"
                );
            };
            coverage.add(&reached);
        }
    };
    let mut total = Coverage::<P>::default();
    std::thread::scope(|scope| {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        for worker in Vec::from_iter((0..cores).map(|_| scope.spawn(work))) {
            total.add(&worker.join().expect("a seed failed"));
        }
    });
    let lines = P::ALL.iter().map(|path| format!("{:>12} {path:?}\n", total.0[path.index()]));
    println!("{subject}: {count} seeds from {first} passed\n{}", String::from_iter(lines));
    let missed = Vec::from_iter(P::ALL.iter().filter(|path| total.0[path.index()] == 0));
    assert!(count < usual || missed.is_empty(), "these paths were never reached: {missed:?}");
}
