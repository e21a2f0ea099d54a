//! Threads that stay out of the host's way.

use std::cell::Cell;
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{Builder, JoinHandle};
use std::{io, ptr};

/// A thread's own faults. Blocked, they would kill the process without running the host's handler.
const FAULTS: [c_int; 6] =
    [libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGSEGV, libc::SIGSYS, libc::SIGTRAP];

/// Ignores poisoning. It is for a mutex under which no user code runs, and whose data is whole between statements.
#[inline]
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Starts a thread with every other signal blocked, so that signals go to the host's threads.
pub fn spawn<T: Send + 'static>(
    name: &str,
    body: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    start(|| Builder::new().name(name.into()).spawn(body))
}

/// The same, for a thread that runs users' code.
pub fn spawn_with_stack(
    name: &str,
    bytes: usize,
    body: impl FnOnce() + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    start(|| Builder::new().name(name.into()).stack_size(bytes).spawn(body))
}

/// The same, for a thread that borrows.
#[cfg(feature = "mapreduce")]
pub fn spawn_scoped<'scope, T: Send + 'scope>(
    scope: &'scope std::thread::Scope<'scope, '_>,
    name: &str,
    body: impl FnOnce() -> T + Send + 'scope,
) -> io::Result<std::thread::ScopedJoinHandle<'scope, T>> {
    start(|| Builder::new().name(name.into()).spawn_scoped(scope, body))
}

/// What the host's own threads get, which follows `ulimit -s`; but no less than Rust's get.
pub fn default_stack_bytes() -> usize {
    let (mut attributes, mut bytes) = (MaybeUninit::uninit(), 0);
    // SAFETY: the attributes are read only between their making and their end, and `bytes` is writable.
    unsafe {
        if libc::pthread_attr_init(attributes.as_mut_ptr()) == 0 {
            libc::pthread_attr_getstacksize(attributes.as_ptr(), &mut bytes);
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
        }
    }
    bytes.max(2 << 20)
}

/// Whether a cgroup allows the process less than two processors' time, of the several that it may run on.
#[cold]
pub fn cpu_is_rationed() -> bool {
    let _stdio = super::ReservedStdio::new();
    std::thread::available_parallelism().is_ok_and(|count| count.get() == 1)
        && rustix::thread::sched_getaffinity(None).is_ok_and(|processors| processors.count() > 1)
}

fn start<T>(spawn: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    #[cfg(test)]
    if REFUSES_THREADS.get() {
        return Err(io::Error::from_raw_os_error(libc::EAGAIN));
    }
    let mut all = MaybeUninit::uninit();
    let mut before = MaybeUninit::uninit();
    // SAFETY: both sets are writable, and `all` is filled before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        for fault in FAULTS {
            libc::sigdelset(all.as_mut_ptr(), fault);
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let thread = spawn();
    // SAFETY: the call above filled `before`.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
    thread
}

/// For a child that is about to exec, since it may have been started by one of our threads.
pub(super) fn unblock_signals() {
    let mut none = MaybeUninit::uninit();
    // SAFETY: both calls are async-signal-safe, and `none` is filled before it is read.
    unsafe {
        libc::sigemptyset(none.as_mut_ptr());
        libc::sigprocmask(libc::SIG_SETMASK, none.as_ptr(), ptr::null_mut());
    }
}

#[cfg(test)]
thread_local! {
    static REFUSES_THREADS: Cell<bool> = const { Cell::new(false) };
}

/// Makes `spawn` fail on the calling thread, as it does at the limit on processes.
#[cfg(test)]
pub fn refuse_threads(refuse: bool) {
    REFUSES_THREADS.set(refuse);
}

/// Names a thread. Unlike `pthread_self` it is never reused, and unlike the standard library's id it
/// works during `exit` too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ThreadId(pub u64);

impl ThreadId {
    #[inline]
    pub fn current() -> Self {
        static LAST: AtomicU64 = AtomicU64::new(0);
        thread_local! {
            static OWN: Cell<u64> = const { Cell::new(0) };
        }
        OWN.with(|own| {
            if own.get() == 0 {
                own.set(LAST.fetch_add(1, Ordering::Relaxed) + 1);
            }
            Self(own.get())
        })
    }
}

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
}

const PTHREAD_CANCEL_DISABLE: c_int = 1;

/// Holds off `pthread_cancel` while it lives: cancellation unwinds, and unwinding through
/// Rust frames aborts the process.
pub struct NoCancel(c_int);

impl NoCancel {
    pub fn enter() -> Self {
        let mut before = 0;
        // SAFETY: `before` is writable.
        unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut before) };
        Self(before)
    }
}

impl Drop for NoCancel {
    fn drop(&mut self) {
        // SAFETY: it restores the state that `enter` read, and is no cancellation point.
        unsafe { pthread_setcancelstate(self.0, &mut 0) };
    }
}
