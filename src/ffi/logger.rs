//! Where the library's log goes: nowhere, unless the host asks.

use std::ffi::c_int;
use std::sync::{Arc, PoisonError, RwLock};

use log::{LevelFilter, Log, Metadata, Record};
use once_cell::race::OnceBox;

use crate::sys::NoCancel;

pub(super) type Sink = Arc<dyn Fn(c_int, String) + Send + Sync>;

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

pub(super) fn set_sink(sink: Option<Sink>) {
    // Dropped after the lock, since that runs user code.
    let _replaced = std::mem::replace(&mut *logger().0.write().unwrap_or_else(PoisonError::into_inner), sink);
}
