//! A seeded simulation of the state machines that ship, with no socket, clock or thread.
//!
//! A run injects faults while [`oracle`] checks safety, then heals them and demands progress and
//! empty tables. `make simulate SEEDS=N` runs many; `SEEDS=1 FIRST_SEED=N` prints one step by step.

/// Adds a line to the story of a run, if it is being told.
macro_rules! trace {
    ($env:expr, $($line:tt)*) => {
        if $env.tracing {
            println!("{:>11.6} {}", $env.now as f64 / 1e6, format_args!($($line)*));
        }
    };
}

mod channel;
mod client;
mod coverage;
mod env;
mod etcd;
mod event;
mod faults;
mod host;
mod network;
mod oracle;
mod plan;
mod pools;
mod program;
mod program_state;
mod program_terms;
mod promises;
mod run;
mod server;
mod sockets;
mod store;
mod store_thread;
mod world;

/// Enough to reach every rare path, and a few seconds without optimisation.
const USUAL_SEEDS: u64 = 1000;

#[test]
fn locks_stay_safe_under_faults_and_work_again_after_them() {
    crate::simulation::run_seeds("locks", USUAL_SEEDS, |seed, tracing| run::run(seed, tracing).coverage);
}

#[test]
fn a_seed_decides_the_whole_run() {
    let digest = |seed| run::run(seed, false).network.digest();
    for seed in 0..10 {
        assert_eq!(digest(seed), digest(seed));
        assert_ne!(digest(seed), digest(seed + 1));
    }
}
