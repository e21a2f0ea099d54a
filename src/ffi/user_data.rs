//! The pointer that comes with a callback.

use std::ffi::c_void;

/// Frees a callback's `user`. May be NULL.
pub type yfs_destroy_fn = Option<unsafe extern "C" fn(user: *mut c_void)>;

/// Made before anything can fail, so that the destructor runs once on every path.
pub(super) struct UserData {
    user: *mut c_void,
    destroy: yfs_destroy_fn,
}

// SAFETY: the header tells C that callbacks and destructors run on other threads.
unsafe impl Send for UserData {}
// SAFETY: as above; Rust only passes the pointer on.
unsafe impl Sync for UserData {}

impl UserData {
    /// Safety: `destroy` may be called once with `user`, on any thread.
    pub(super) unsafe fn new(user: *mut c_void, destroy: yfs_destroy_fn) -> Self {
        Self { user, destroy }
    }

    pub(super) fn get(&self) -> *mut c_void {
        self.user
    }
}

impl Drop for UserData {
    fn drop(&mut self) {
        if let Some(destroy) = self.destroy {
            // SAFETY: the promise made to `new`.
            unsafe { destroy(self.user) };
        }
    }
}
