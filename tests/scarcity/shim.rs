//! Leaves a child process short of threads or descriptors.
// Several test programs include this, and each uses a part.
#![allow(dead_code, unsafe_code)]

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

/// It can start this many threads in its life.
pub fn allow_threads(command: &mut Command, count: u64) -> &mut Command {
    command.env("LD_PRELOAD", library()).env("THREADS_ALLOWED", count.to_string())
}

/// It can start no thread while this file exists.
pub fn no_threads_while<'a>(command: &'a mut Command, file: &Path) -> &'a mut Command {
    command.env("LD_PRELOAD", library()).env("NO_THREADS_FILE", file)
}

/// It can read no directory while this file exists.
pub fn no_listing_while<'a>(command: &'a mut Command, file: &Path) -> &'a mut Command {
    command.env("LD_PRELOAD", library()).env("NO_LISTING_FILE", file)
}

/// It starts with this limit on open files, the three standard ones included, and cannot raise it.
pub fn allow_descriptors(command: &mut Command, count: u64) -> &mut Command {
    // SAFETY: the closure makes one system call and allocates nothing, as a forked child requires.
    unsafe { command.pre_exec(move || limit_descriptors(0, count)) }
}

/// A running process can open nothing from now on, not even after closing something.
pub fn take_spare_descriptors(pid: u32) {
    limit_descriptors(pid.cast_signed(), 3).unwrap();
}

/// A running process can write no file past this size; `None` lifts the limit.
pub fn limit_file_size(pid: u32, bytes: Option<u64>) {
    let limit =
        libc::rlimit { rlim_cur: bytes.unwrap_or(libc::RLIM_INFINITY), rlim_max: libc::RLIM_INFINITY };
    // SAFETY: `limit` is readable, and the old limit is not asked for.
    let status =
        unsafe { libc::prlimit(pid.cast_signed(), libc::RLIMIT_FSIZE, &limit, std::ptr::null_mut()) };
    assert_eq!(status, 0, "{}", std::io::Error::last_os_error());
}

fn limit_descriptors(pid: i32, count: u64) -> std::io::Result<()> {
    let limit = libc::rlimit { rlim_cur: count, rlim_max: count };
    // SAFETY: `limit` is readable, and the old limit is not asked for.
    match unsafe { libc::prlimit(pid, libc::RLIMIT_NOFILE, &limit, std::ptr::null_mut()) } {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error()),
    }
}

fn library() -> &'static Path {
    static LIBRARY: LazyLock<PathBuf> = LazyLock::new(|| {
        let directory = Path::new(env!("CARGO_TARGET_TMPDIR"));
        // Renamed into place, since another test program may be using it.
        let draft = tempfile::tempdir_in(directory).unwrap();
        let built = Command::new(std::env::var_os("CC").unwrap_or("cc".into()))
            .args(["-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-o"])
            .arg(draft.path().join("shim.so"))
            .args([concat!(env!("CARGO_MANIFEST_DIR"), "/tests/scarcity/shim.c"), "-ldl"])
            .status();
        assert!(built.unwrap().success());
        std::fs::rename(draft.path().join("shim.so"), directory.join("scarcity.so")).unwrap();
        directory.join("scarcity.so")
    });
    &LIBRARY
}
