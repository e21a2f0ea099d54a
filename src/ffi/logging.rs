//! How the host asks for the library's log.

use std::ffi::{CString, c_char, c_int, c_void};
use std::sync::Arc;

use log::LevelFilter;

use super::guard::guard;
use super::logger::{self, Sink};
use super::user_data::{UserData, yfs_destroy_fn};
use crate::ErrorKind;

/// Levels of logging; each includes those before it.
pub const YFS_LOG_OFF: c_int = 0;
pub const YFS_LOG_ERROR: c_int = 1;
pub const YFS_LOG_WARN: c_int = 2;
pub const YFS_LOG_INFO: c_int = 3;
pub const YFS_LOG_DEBUG: c_int = 4;

/// Gets one message, without a final newline and borrowed until it returns. Runs on any thread,
/// perhaps several at once. It must be quick, and must not call into yfs.
pub type yfs_log_fn = Option<unsafe extern "C" fn(user: *mut c_void, level: c_int, message: *const c_char)>;

/// Sends messages up to `level` to the callback, or to standard error if that is NULL. This holds
/// for the whole process, and overrides the variable YFS_LOG (error, warn, info or debug).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn yfs_set_log(
    level: c_int,
    callback: yfs_log_fn,
    user: *mut c_void,
    destroy: yfs_destroy_fn,
) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        let user = unsafe { UserData::new(user, destroy) };
        let filter = match level {
            YFS_LOG_OFF => LevelFilter::Off,
            YFS_LOG_ERROR => LevelFilter::Error,
            YFS_LOG_WARN => LevelFilter::Warn,
            YFS_LOG_INFO => LevelFilter::Info,
            YFS_LOG_DEBUG => LevelFilter::Debug,
            _ => return Err(ErrorKind::Invalid.because(format!("{level} is not a YFS_LOG_ level"))),
        };
        let sink = callback.map(|callback| -> Sink {
            Arc::new(move |level, message| {
                let message = CString::new(message.replace('\0', "\\0")).unwrap_or_default();
                // SAFETY: the header's rules; the message outlives the call.
                unsafe { callback(user.get(), level, message.as_ptr()) }
            })
        });
        logger::set_sink(sink);
        log::set_max_level(filter);
        Ok(())
    })
}
