//! Somebody else's Rust static library, with a copy of the runtime of its own.

/// Panics and catches it, which needs that copy's unwinding to work.
#[unsafe(no_mangle)]
pub extern "C" fn neighbour_catches_its_panic() -> bool {
    std::panic::catch_unwind(|| panic!("the neighbour's own panic")).is_err()
}
