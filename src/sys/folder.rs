//! What the standard library cannot tell about a folder and its user.

use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;

use super::checked;

/// The magic number of the file system that holds it.
pub fn file_system(folder: &File) -> io::Result<u32> {
    let mut facts = MaybeUninit::<libc::statfs>::uninit();
    // SAFETY: `facts` is writable, and is read only after a call that filled it.
    unsafe {
        checked(libc::fstatfs(folder.as_raw_fd(), facts.as_mut_ptr()))?;
        Ok(facts.assume_init().f_type as u32)
    }
}

pub fn check_writable(folder: &File) -> io::Result<()> {
    let rights = libc::W_OK | libc::X_OK;
    // SAFETY: the path is a C string.
    checked(unsafe { libc::faccessat(folder.as_raw_fd(), c".".as_ptr(), rights, libc::AT_EACCESS) }).map(drop)
}

/// Makes `file` stand for `other`, under its own descriptor number.
pub fn reopen_as(file: &mut File, other: &File) -> io::Result<()> {
    // SAFETY: no pointers. Both descriptors are owned, and stay open.
    checked(unsafe { libc::dup3(other.as_raw_fd(), file.as_raw_fd(), libc::O_CLOEXEC) }).map(drop)
}

pub fn user() -> u32 {
    // SAFETY: it has no preconditions.
    unsafe { libc::geteuid() }
}

pub fn is_in_group(group: u32) -> bool {
    // SAFETY: the first call writes nothing, and the second no more than the length that it is given.
    unsafe {
        let mut groups = vec![libc::getegid(); libc::getgroups(0, std::ptr::null_mut()).max(0) as usize + 1];
        libc::getgroups(groups.len() as i32 - 1, groups.as_mut_ptr());
        groups.contains(&group)
    }
}

/// False in a set-user-id program, whose environment is a stranger's.
pub fn trusts_environment() -> bool {
    // SAFETY: it has no preconditions.
    unsafe { libc::getauxval(libc::AT_SECURE) == 0 }
}
