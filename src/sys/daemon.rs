//! Becoming a background process that keeps nothing of its starter's. Only a program's `main` may use this.

use std::ffi::{CStr, CString};
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use super::checked;

/// Forks, and is true in the child, which has a session of its own and only the standard streams.
/// The process must have one thread, and no use for its other descriptors.
pub fn detach(name: &CStr) -> io::Result<bool> {
    let open: Vec<i32> = fs::read_dir("/proc/self/fd")?
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .collect();
    std::env::set_current_dir("/")?;
    // SAFETY: no other thread exists, and nothing here owns those descriptors. The pointers are to
    // locals and to a C string.
    unsafe {
        for fd in open {
            if fd > 2 {
                libc::close(fd);
            }
        }
        libc::prctl(libc::PR_SET_NAME, name.as_ptr());
        if checked(libc::fork())? != 0 {
            return Ok(false);
        }
        checked(libc::setsid())?;
        for signal in 1..=libc::SIGRTMAX() {
            let fails_a_write = signal == libc::SIGPIPE || signal == libc::SIGXFSZ;
            libc::signal(signal, if fails_a_write { libc::SIG_IGN } else { libc::SIG_DFL });
        }
        let mut none = std::mem::zeroed();
        libc::sigemptyset(&mut none);
        libc::sigprocmask(libc::SIG_SETMASK, &none, std::ptr::null_mut());
        for resource in [libc::RLIMIT_NOFILE, libc::RLIMIT_FSIZE, libc::RLIMIT_CPU, libc::RLIMIT_AS] {
            let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
            if libc::getrlimit(resource, &mut limit) == 0 {
                limit.rlim_cur = limit.rlim_max;
                libc::setrlimit(resource, &limit);
            }
        }
    }
    Ok(true)
}

/// Sends standard output and standard error to `file`.
pub fn redirect_output(file: &File) -> io::Result<()> {
    for stream in [libc::STDOUT_FILENO, libc::STDERR_FILENO] {
        // SAFETY: no pointers, and both streams stay open.
        checked(unsafe { libc::dup2(file.as_raw_fd(), stream) })?;
    }
    Ok(())
}

/// New files get no permission outside `mode`.
pub fn limit_new_files_to(mode: u32) {
    // SAFETY: it has no preconditions.
    unsafe { libc::umask(!mode & 0o777) };
}

/// A sleep that ends early when a folder, or one above it, is moved, or when it loses a file.
pub struct FolderWatch(Option<File>);

impl FolderWatch {
    /// A user may have only so many watches. Without one, each sleep runs its full time.
    pub fn new(folder: &Path) -> Self {
        // SAFETY: no pointers are passed.
        let fd = checked(unsafe { libc::inotify_init1(libc::IN_CLOEXEC | libc::IN_NONBLOCK) });
        let Ok(fd) = fd else { return Self(None) };
        let mut events = libc::IN_MOVE_SELF | libc::IN_MOVE | libc::IN_DELETE | libc::IN_ATTRIB;
        for path in folder.ancestors().filter_map(|path| CString::new(path.as_os_str().as_bytes()).ok()) {
            // SAFETY: the path is a C string that outlives the call.
            unsafe { libc::inotify_add_watch(fd, path.as_ptr(), events) };
            events = libc::IN_MOVE_SELF;
        }
        // SAFETY: the descriptor is new, so nothing else owns it.
        Self(Some(unsafe { File::from_raw_fd(fd) }))
    }

    pub fn sleep(&self, time: Duration) {
        let Some(mut events) = self.0.as_ref() else { return std::thread::sleep(time) };
        let mut entry = libc::pollfd { fd: events.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        // SAFETY: there is the one entry stated.
        unsafe { libc::poll(&mut entry, 1, time.as_millis() as i32) };
        let _ = events.read(&mut [0; 4096]);
    }
}
