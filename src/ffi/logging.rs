//! Where the library's log goes: nowhere, unless the host asks.

use std::ffi::{CString, c_char, c_int, c_void};
use std::sync::{Arc, PoisonError, RwLock};

use log::{LevelFilter, Record};

use super::guard::guard;
use super::user_data::{UserData, yfs_destroy_fn};
use crate::ErrorKind;
use crate::sys::{NoCancel, logger};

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
        let sink = callback.map(|callback| Arc::new(LogSink { callback, user }));
        // Dropped after the lock, since that runs user code.
        let replaced = std::mem::replace(&mut *SINK.write().unwrap_or_else(PoisonError::into_inner), sink);
        drop(replaced);
        log::set_max_level(filter);
        Ok(())
    })
}

struct LogSink {
    callback: unsafe extern "C" fn(*mut c_void, c_int, *const c_char),
    user: UserData,
}

/// With none, messages go to standard error.
static SINK: RwLock<Option<Arc<LogSink>>> = RwLock::new(None);

fn write(record: &Record<'_>) {
    let _no_cancel = NoCancel::enter();
    let sink = SINK.read().unwrap_or_else(PoisonError::into_inner).clone();
    if let Some(sink) = sink {
        let message = CString::new(record.args().to_string().replace('\0', "\\0")).unwrap_or_default();
        // SAFETY: the header's rules; the message outlives the call.
        return unsafe { (sink.callback)(sink.user.get(), record.level() as c_int, message.as_ptr()) };
    }
    // Not through Rust's own stderr, whose lock a fork could leave locked.
    let line = format!("yfs: {}: {}\n", record.level(), record.args());
    let _ = rustix::io::write(rustix::stdio::stderr(), line.as_bytes());
}

pub(super) fn install() {
    let asked = std::env::var("YFS_LOG").unwrap_or_default();
    let level = if asked.is_empty() { Ok(LevelFilter::Off) } else { asked.parse() };
    if logger::install(*level.as_ref().unwrap_or(&LevelFilter::Warn), write) && level.is_err() {
        log::warn!("YFS_LOG takes off, error, warn, info or debug, not {asked:?}");
    }
}
