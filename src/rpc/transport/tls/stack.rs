//! Room for the cryptography.

/// Key and handshake code needs more than the 32 KiB stacks that lab programs call from.
pub fn with_ample_stack<T>(work: impl FnOnce() -> T) -> T {
    stacker::maybe_grow(256 << 10, 512 << 10, work)
}
