//! Keeping our descriptors above 2 in a host that has closed its standard streams. Otherwise what
//! it prints would reach a server or a state file, and its `dup2` would close a descriptor of ours.

use std::mem;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Mutex, MutexGuard};

use rustix::fs::{Mode, OFlags, fcntl_getfl, open};
use rustix::stdio::{stderr, stdin, stdout};

use super::per_process::PerProcess;

/// While one lives, descriptors 0 to 2 are taken, so that no call can hand them out.
///
/// Moving a descriptor afterwards would not do: the host may print in between, and mio, tokio and
/// the resolver keep theirs to themselves. A stand-in fails every read and write, as a closed
/// descriptor does, and the last of these values to go closes it again.
pub struct ReservedStdio(());

#[derive(Default)]
struct StandIns {
    users: usize,
    open: [Option<OwnedFd>; 3],
}

fn stand_ins() -> MutexGuard<'static, StandIns> {
    static STAND_INS: PerProcess<Mutex<StandIns>> = PerProcess::new();
    super::locked(STAND_INS.get_or_init(Mutex::default))
}

impl ReservedStdio {
    #[must_use]
    pub fn new() -> Self {
        let mut stand_ins = stand_ins();
        stand_ins.users += 1;
        for stream in [stdin(), stdout(), stderr()] {
            if fcntl_getfl(stream).is_ok() {
                continue;
            }
            // If this fails, the caller will get no descriptor either.
            let Ok(stand_in) = open(c"/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) else { break };
            // One above 2 is closed again, since the host has just filled the gap.
            if let Some(place) = stand_ins.open.get_mut(stand_in.as_raw_fd() as usize) {
                // The host has closed any earlier one, whose number is now this one's.
                mem::forget(place.replace(stand_in));
            }
        }
        Self(())
    }
}

impl Drop for ReservedStdio {
    fn drop(&mut self) {
        let mut stand_ins = stand_ins();
        // A forked child starts with no users.
        stand_ins.users = stand_ins.users.saturating_sub(1);
        if stand_ins.users > 0 {
            return;
        }
        for stand_in in mem::take(&mut stand_ins.open).into_iter().flatten() {
            // The host may have put a file of its own there since.
            if !fcntl_getfl(&stand_in).is_ok_and(|flags| flags.contains(OFlags::PATH)) {
                mem::forget(stand_in);
            }
        }
    }
}
