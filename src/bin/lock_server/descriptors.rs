//! Room for a descriptor or two for each client.

use std::io;

use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::close;

/// Two for each of the most sessions. The kernel's table for them takes a mebibyte.
const RESERVED: u64 = 1 << 17;

/// Call it before any thread starts. Once there are several, the kernel stops the one that accepts
/// for tens of milliseconds whenever it doubles its table of descriptors.
pub fn make_room() -> nix::Result<()> {
    // The usual soft limit is only 1,024.
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?;
    // The table never shrinks. If this fails, it grows as needed.
    let highest = hard.min(RESERVED) as i32 - 1;
    if let Ok(copy) = fcntl(io::stderr(), FcntlArg::F_DUPFD_CLOEXEC(highest)) {
        let _ = close(copy);
    }
    Ok(())
}
