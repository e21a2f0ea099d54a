//! Turns SIGINT and SIGTERM into a cancellation, so that the job tidies up and tells its workers.

use std::ops::ControlFlow;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::{fs, io};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

/// 0 until one comes.
static SIGNAL: OnceLock<Arc<AtomicUsize>> = OnceLock::new();

/// Signals are caught from the first call on. Before that nothing would look for them.
pub fn check() -> ControlFlow<()> {
    // A signal that is not caught still ends the job safely.
    let signal = SIGNAL.get_or_init(|| catch().unwrap_or_default());
    if signal.load(SeqCst) == 0 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
}

fn catch() -> io::Result<Arc<AtomicUsize>> {
    let status = fs::read_to_string("/proc/self/status")?;
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:")).unwrap_or_default();
    let ignored = u128::from_str_radix(mask.trim(), 16).map_err(io::Error::other)?;
    let (has_come, caught) = (Arc::<AtomicBool>::default(), Arc::<AtomicUsize>::default());
    // A script's background job ignores SIGINT, and must go on doing so.
    for signal in [SIGINT, SIGTERM].into_iter().filter(|signal| ignored & (1 << (signal - 1)) == 0) {
        // A second signal kills at once.
        flag::register_conditional_default(signal, has_come.clone())?;
        flag::register(signal, has_come.clone())?;
        flag::register_usize(signal, caught.clone(), signal as usize)?;
    }
    Ok(caught)
}

/// Dies of the signal, if one came, so that a calling script stops too.
pub fn raise_again() {
    if let Some(signal @ 1..) = SIGNAL.get().map(|signal| signal.load(SeqCst)) {
        let _ = signal_hook::low_level::emulate_default_handler(signal as i32);
    }
}
