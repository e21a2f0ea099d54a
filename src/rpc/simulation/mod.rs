//! A seeded simulation of calls. It runs the client and the server that ship, on one thread and in virtual time.
//!
//! They talk through Unix sockets, which take no time and so leave nothing to chance. Between the two ends
//! [`network`] delays, repeats and loses frames. Servers restart and are overloaded, and callers time out and cancel,
//! while [`oracle`] checks what ran against what was said of it. Then the faults are healed, and every client must
//! get an answer. `make simulate OF=calls SEEDS=N` runs many; `SEEDS=1 FIRST_SEED=N` prints one step by step.

/// Adds a line to the story of a run, if it is being told.
macro_rules! trace {
    ($($line:tt)*) => {
        if super::env::IS_TRACING.get() {
            println!("{:>11.6} {}", (Time::now() - Time::ZERO).as_secs_f64(), format_args!($($line)*));
        }
    };
}

mod env;
mod network;
mod oracle;
mod program;
mod world;

/// Enough to reach every rare path, and a few seconds without optimisation.
const USUAL_SEEDS: u64 = 200;

#[test]
fn calls_run_at_most_once_and_none_that_ran_is_said_not_to_have() {
    crate::simulation::run_seeds("calls", USUAL_SEEDS, |seed, tracing| world::run(seed, tracing).0);
}

#[test]
fn a_seed_decides_the_whole_run() {
    let digest = |seed| world::run(seed, false).1;
    for seed in 0..5 {
        assert_eq!(digest(seed), digest(seed));
        assert_ne!(digest(seed), digest(seed + 1));
    }
}
