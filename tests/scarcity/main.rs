//! Runs `lock_server` and `yfs lock` short of threads, descriptors and room for messages.
//!
//! Whatever is missing, the result is a clear refusal before the grant, or a command that a break stops.

mod job;
mod lock;
mod output;
mod server;
mod shim;
#[path = "../cli/support.rs"]
#[expect(dead_code, reason = "the tests of the command line use the rest")]
mod support;

/// Far more threads or descriptors than either program needs.
const PLENTY: u64 = 64;
/// A sweep goes on past the first count that is enough, since a little slack takes other paths.
const SUCCESSES: usize = 4;

/// Tries 0, 1, 2... of something. `attempt` checks the result, and says whether that was enough.
fn sweep(mut attempt: impl FnMut(u64) -> bool) {
    let mut successes = 0;
    for count in 0..PLENTY {
        println!("with {count}");
        if attempt(count) {
            assert!(count > 0, "the shortage had no effect");
            successes += 1;
        }
        if successes == SUCCESSES {
            return;
        }
    }
    panic!("even {PLENTY} were not enough");
}

/// The loader, which is the first to need a descriptor, gives only the number of the error.
#[track_caller]
fn assert_blames_descriptors(errors: &str) {
    assert!(errors.to_lowercase().contains("too many open files") || errors.contains("Error 24"), "{errors}");
}
