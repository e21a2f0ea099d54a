//! The state of a `local:` folder. Sessions that have a file of their own are not in it.
//!
//! A server of release 0.1 refuses today's version of these files. It would take missing ones for an
//! empty state, and grant over holders that it cannot see, so the names must stay.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use super::files::{StateFiles, refusal};
use super::format;
use crate::Result;

pub const STATE: [&str; 2] = ["yfs.state.0", "yfs.state.1"];
/// Release 0.1 kept its sessions apart, in two copies that start with a line for the kernel's boot id.
const OLD_SESSIONS: [&str; 2] = ["yfs.sessions.0", "yfs.sessions.1"];

/// The caller holds the folder's lock.
pub fn open(folder: &Path) -> Result<StateFiles> {
    let mut files = StateFiles::open(folder, STATE)?;
    let mut old_copies = Vec::new();
    for name in OLD_SESSIONS {
        match read(&folder.join(name)) {
            Ok(bytes) => old_copies.push((name, bytes)),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
            Err(cause) => return Err(refusal(folder, format_args!("{name}: {cause}"))),
        }
    }
    if old_copies.is_empty() {
        return Ok(files);
    }
    // A container may see another boot id, so the sessions are awaited whatever it is. They were not
    // synced, but only a crash of the machine can have torn both copies.
    let mut state = files.snapshot().clone();
    for (_, bytes) in &old_copies {
        if let Some(line) = bytes.iter().position(|&byte| byte == b'\n')
            && let Ok(old) = format::decode_file(&bytes[line + 1..])
        {
            state.sessions.extend(old.sessions);
        }
    }
    files.save(state)?;
    for (name, _) in old_copies {
        fs::remove_file(folder.join(name))
            .map_err(|cause| refusal(folder, format_args!("{name}: {cause}")))?;
    }
    Ok(files)
}

/// Follows no link, which another user of the folder could have made.
fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::options()
        .read(true)
        .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
        .open(path)?
        .read_to_end(&mut bytes)?;
    Ok(bytes)
}
