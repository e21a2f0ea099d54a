//! Panics on demand, so that tests can show what a bug of ours does to the host.
//! A release build has none of it.

/// Where a panic can be injected. `c_tests/guest_panic.c` has the same numbers.
#[derive(Clone, Copy)]
pub enum Site {
    RpcCall = 1,
    Acquire,
    LeaseThread,
    ServerThread,
}

#[cfg(debug_assertions)]
pub static ARMED: std::sync::atomic::AtomicU8 = std::sync::atomic::AtomicU8::new(0);

impl Site {
    /// Panics, once, if this site is armed.
    #[inline]
    pub fn pass(self) {
        #[cfg(debug_assertions)]
        {
            use std::sync::atomic::Ordering::SeqCst;
            assert!(ARMED.compare_exchange(self as u8, 0, SeqCst, SeqCst).is_err(), "injected panic");
        }
    }
}
