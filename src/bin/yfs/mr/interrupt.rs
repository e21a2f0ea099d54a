//! Turns SIGINT and SIGTERM into a cancellation, so that the job tidies up and tells its workers.

use std::ops::ControlFlow;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Once};
use std::{fs, io};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

#[derive(Default)]
pub struct Interrupt {
    /// 0 until one comes.
    signal: Arc<AtomicUsize>,
}

impl Interrupt {
    /// Signals are caught from the first call on. Before that nothing would look for them.
    pub fn check(&self) -> ControlFlow<()> {
        static CATCH: Once = Once::new();
        // A signal that is not caught still ends the job safely.
        CATCH.call_once(|| drop(self.catch()));
        if self.signal.load(SeqCst) == 0 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    }

    fn catch(&self) -> io::Result<()> {
        let status = fs::read_to_string("/proc/self/status")?;
        let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:")).unwrap_or_default();
        let ignored = u128::from_str_radix(mask.trim(), 16).map_err(io::Error::other)?;
        let has_come = Arc::<AtomicBool>::default();
        // A script's background job ignores SIGINT, and must go on doing so.
        for signal in [SIGINT, SIGTERM].into_iter().filter(|signal| ignored & (1 << (signal - 1)) == 0) {
            // A second signal kills at once.
            flag::register_conditional_default(signal, has_come.clone())?;
            flag::register(signal, has_come.clone())?;
            flag::register_usize(signal, self.signal.clone(), signal as usize)?;
        }
        Ok(())
    }

    /// Dies of the signal, if one came, so that a calling script stops too.
    pub fn raise_again(&self) {
        if let signal @ 1.. = self.signal.load(SeqCst) {
            let _ = signal_hook::low_level::emulate_default_handler(signal as i32);
        }
    }
}
