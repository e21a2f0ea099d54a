//! Where the library's log goes: nowhere, unless the host asks.

use std::ffi::{CString, c_char, c_int, c_void};
use std::sync::{Arc, PoisonError, RwLock};

use log::{LevelFilter, Log, Metadata, Record};
use once_cell::race::OnceBox;

use super::guard::guard;
use super::user_data::{UserData, yfs_destroy_fn};
use crate::ErrorKind;
use crate::sys::NoCancel;

/// Levels of logging; each includes those before it.
pub const YFS_LOG_OFF: c_int = 0;
pub const YFS_LOG_ERROR: c_int = 1;
pub const YFS_LOG_WARN: c_int = 2;
pub const YFS_LOG_INFO: c_int = 3;
pub const YFS_LOG_DEBUG: c_int = 4;

/// Gets one message, without a final newline and borrowed until it returns. Runs on any thread,
/// perhaps several at once. It must be quick, and must not call into yfs.
pub type yfs_log_fn = Option<unsafe extern "C" fn(user: *mut c_void, level: c_int, message: *const c_char)>;

type Sink = Arc<dyn Fn(c_int, String) + Send + Sync>;

/// With no sink, messages go to standard error.
#[derive(Default)]
struct Logger(RwLock<Option<Sink>>);

/// Of the racing kind, which has no lock for a fork to leave locked.
static LOGGER: OnceBox<Logger> = OnceBox::new();

fn logger() -> &'static Logger {
    LOGGER.get_or_init(Box::default)
}

impl Log for Logger {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        let _no_cancel = NoCancel::enter();
        let sink = self.0.read().unwrap_or_else(PoisonError::into_inner).clone();
        if let Some(sink) = sink {
            return sink(record.level() as c_int, record.args().to_string());
        }
        let line = format!("yfs: {}: {}\n", record.level(), record.args());
        // SAFETY: the pointer and length are those of `line`. Rust's own stderr has a lock.
        unsafe { libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len()) };
    }

    fn flush(&self) {}
}

pub(super) fn install() {
    let asked = std::env::var("YFS_LOG").unwrap_or_default();
    if log::set_logger(logger()).is_ok() && !asked.is_empty() {
        let level = asked.parse();
        log::set_max_level(*level.as_ref().unwrap_or(&LevelFilter::Warn));
        if level.is_err() {
            log::warn!("YFS_LOG takes off, error, warn, info or debug, not {asked:?}");
        }
    }
}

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
        // Dropped after the lock, since that runs user code.
        let _replaced =
            std::mem::replace(&mut *logger().0.write().unwrap_or_else(PoisonError::into_inner), sink);
        log::set_max_level(filter);
        Ok(())
    })
}
