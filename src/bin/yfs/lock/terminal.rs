//! Putting the terminal back after a command that was stopped before it could do so itself.

use std::fs::File;

use nix::errno::Errno;
use nix::sys::signal::{SigSet, Signal, killpg};
use nix::sys::termios::{SetArg, Termios, tcgetattr, tcsetattr};
use nix::unistd::{getpgrp, tcgetpgrp};

pub struct SavedModes {
    terminal: File,
    modes: Termios,
}

impl SavedModes {
    /// `None` unless the job is in the foreground of a terminal.
    pub fn save() -> Option<Self> {
        let terminal = File::open("/dev/tty").ok().filter(|terminal| tcgetpgrp(terminal) == Ok(getpgrp()))?;
        Some(Self { modes: tcgetattr(&terminal).ok()?, terminal })
    }

    /// Leaves alone a terminal that has gone to another job, unless that one is dead.
    pub fn restore(self) {
        let is_ours = |group| group == getpgrp() || killpg(group, None) == Err(Errno::ESRCH);
        if tcgetpgrp(&self.terminal).is_ok_and(is_ours)
            && SigSet::from(Signal::SIGTTOU).thread_block().is_ok()
        {
            let _ = tcsetattr(&self.terminal, SetArg::TCSANOW, &self.modes);
        }
    }
}
