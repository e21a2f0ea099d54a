//! A file that a forked child does not keep open, so that its lock ends with the process that took it.

use std::cell::Cell;
use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard};

use super::Origin;

type Open = MutexGuard<'static, Vec<RawFd>>;

static OPEN: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());
static HOOKED: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// Held through a fork, so that the child has exactly the files that the list names.
    static FORKING: Cell<Option<ManuallyDrop<Open>>> = const { Cell::new(None) };
}

fn lock() -> Open {
    super::locked(&OPEN)
}

extern "C" fn before_fork() {
    FORKING.set(Some(ManuallyDrop::new(lock())));
}

extern "C" fn in_parent() {
    drop(FORKING.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    if let Some(mut open) = FORKING.take().map(ManuallyDrop::into_inner) {
        for fd in open.drain(..) {
            // SAFETY: it is an `UnforkedFile`'s, which neither lends nor closes it in a child.
            unsafe { libc::close(fd) };
        }
    }
}

pub struct UnforkedFile {
    file: ManuallyDrop<File>,
    origin: Origin,
}

impl UnforkedFile {
    pub fn new(open: impl FnOnce() -> io::Result<File>) -> io::Result<Self> {
        let origin = Origin::here();
        if !HOOKED.swap(true, Ordering::AcqRel) {
            // SAFETY: the library is linked with `nodelete`. The child's handler allocates nothing.
            let error = unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
            if error != 0 {
                HOOKED.store(false, Ordering::Release);
                return Err(io::Error::from_raw_os_error(error));
            }
        }
        let mut list = lock();
        let file = open()?;
        list.push(file.as_raw_fd());
        Ok(Self { file: ManuallyDrop::new(file), origin })
    }

    /// False in a forked child, which must not use it.
    pub fn is_open(&self) -> bool {
        self.origin.is_here()
    }
}

impl Deref for UnforkedFile {
    type Target = File;

    fn deref(&self) -> &File {
        assert!(self.is_open(), "a file was used after a fork had closed it");
        &self.file
    }
}

impl Drop for UnforkedFile {
    fn drop(&mut self) {
        if self.is_open() {
            let mut list = lock();
            list.retain(|&fd| fd != self.file.as_raw_fd());
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.file) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forked_child_does_not_have_the_file() {
        let file = UnforkedFile::new(|| File::open("/dev/null")).unwrap();
        let (fd, mut status) = (file.as_raw_fd(), 0);
        // SAFETY: the child makes only system calls.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::_exit(if libc::fcntl(fd, libc::F_GETFD) < 0 { 7 } else { 1 });
            }
            libc::waitpid(child, &mut status, 0);
        }
        assert_eq!(libc::WEXITSTATUS(status), 7);
        file.metadata().unwrap();
    }
}
