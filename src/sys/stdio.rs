//! Keeping our descriptors above 2 in a host that has closed its standard streams. Otherwise what
//! it prints would reach a server or a state file, and its `dup2` would close a descriptor of ours.

use std::ffi::c_int;
use std::sync::{Mutex, MutexGuard};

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
    is_ours: [bool; 3],
}

fn stand_ins() -> MutexGuard<'static, StandIns> {
    static STAND_INS: PerProcess<Mutex<StandIns>> = PerProcess::new();
    super::locked(STAND_INS.get_or_init(Mutex::default))
}

/// `None` if it is closed.
fn flags(fd: c_int) -> Option<c_int> {
    // SAFETY: it only asks, and any number may be asked about.
    Some(unsafe { libc::fcntl(fd, libc::F_GETFL) }).filter(|&flags| flags >= 0)
}

impl ReservedStdio {
    #[must_use]
    pub fn new() -> Self {
        let mut stand_ins = stand_ins();
        stand_ins.users += 1;
        for _ in (0..3).filter(|&fd| flags(fd).is_none()) {
            // SAFETY: the path is a C string.
            match unsafe { libc::open(c"/".as_ptr(), libc::O_PATH | libc::O_CLOEXEC) } {
                // Then the caller will get no descriptor either.
                ..0 => break,
                fd @ 0..3 => stand_ins.is_ours[fd as usize] = true,
                // SAFETY: it is new, so nothing else owns it. The host has just filled the gap.
                fd => _ = unsafe { libc::close(fd) },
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
        for (fd, is_ours) in (0..).zip(std::mem::take(&mut stand_ins.is_ours)) {
            // The host may have put a file of its own there since.
            if is_ours && flags(fd).is_some_and(|flags| flags & libc::O_PATH != 0) {
                // SAFETY: it is still our stand-in, which nothing else refers to.
                unsafe { libc::close(fd) };
            }
        }
    }
}
