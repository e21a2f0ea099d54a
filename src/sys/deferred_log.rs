//! The log for threads that must not wait, since the host's logger may block on a full pipe.
//!
//! Lines go to the logger from one thread, which runs while there are lines or a [`LogThread`].
//! If it cannot start they wait, and the next line or flush tries again.

use std::cell::Cell;
use std::collections::VecDeque;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use log::{Level, LevelFilter};

use super::fork::Origin;
use super::per_process::PerProcess;
use super::process::at_exit;
use super::thread::{NoCancel, spawn};
use crate::limits::{LOG_FLUSH_TIME, MAX_WAITING_LOG_BYTES};

/// `log_later!(Warn, "format", ...)` is `log::warn!` that never waits for the logger.
macro_rules! log_later {
    ($level:ident, $($format:tt)+) => {
        if log::Level::$level <= log::max_level() {
            $crate::sys::deferred_log::write(log::Level::$level, module_path!(), format!($($format)+));
        }
    };
}
pub(crate) use log_later;

pub fn write(level: Level, target: &'static str, text: String) {
    queue().write(Line { level, target, text });
}

/// Waits briefly for the lines so far.
pub fn flush() {
    queue().flush(LOG_FLUSH_TIME);
}

thread_local! {
    static IS_OWN_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// Whether the calling thread is the one that passes the lines on.
pub fn is_own_thread() -> bool {
    IS_OWN_THREAD.get()
}

/// While one lives the log's thread stays, so that lines still get out once no thread can start.
/// The drop waits briefly for the lines so far, and the last one ends the thread.
pub struct LogThread(Origin);

impl LogThread {
    /// Starts no thread while logging is off.
    pub fn keep() -> Self {
        queue().keep(log::max_level() != LevelFilter::Off);
        Self(Origin::here())
    }
}

impl Drop for LogThread {
    fn drop(&mut self) {
        if self.0.is_here() {
            queue().release();
            flush();
        }
    }
}

fn queue() -> &'static LogQueue {
    static QUEUE: PerProcess<LogQueue> = PerProcess::new();
    QUEUE.get_or_init(|| {
        at_exit(flush_at_exit);
        LogQueue {
            state: Mutex::default(),
            changed: Condvar::new(),
            logger: Box::new(|line| log::log!(target: line.target, line.level, "{}", line.text)),
            start: Box::new(|queue| spawn("yfs-log", || queue.run())),
        }
    })
}

extern "C" fn flush_at_exit() {
    let _ = catch_unwind(|| {
        let _no_cancel = NoCancel::enter();
        flush();
    });
}

struct Line {
    level: Level,
    target: &'static str,
    text: String,
}

impl Line {
    fn bytes(&self) -> usize {
        size_of::<Self>() + self.text.capacity()
    }
}

type StartThread = dyn Fn(&'static LogQueue) -> io::Result<JoinHandle<()>> + Send + Sync;

struct LogQueue {
    state: Mutex<Backlog>,
    changed: Condvar,
    logger: Box<dyn Fn(Line) + Send + Sync>,
    start: Box<StartThread>,
}

#[derive(Default)]
struct Backlog {
    lines: VecDeque<Line>,
    bytes: usize,
    /// Lines that found no room, and that the log has yet to mention.
    dropped: usize,
    kept_by: usize,
    running: bool,
    thread: Option<JoinHandle<()>>,
    in_logger: bool,
    /// A flush gave up on the line that the logger has now, so no other need wait for it.
    stuck: bool,
}

impl Backlog {
    fn next_line(&mut self) -> Option<Line> {
        if let Some(line) = self.lines.pop_front() {
            self.bytes -= line.bytes();
            return Some(line);
        }
        if self.dropped == 0 {
            return None;
        }
        let count = std::mem::take(&mut self.dropped);
        let text = format!("{count} lines were dropped, since the log could not be written fast enough");
        Some(Line { level: Level::Warn, target: module_path!(), text })
    }

    fn has_lines(&self) -> bool {
        !self.lines.is_empty() || self.dropped > 0
    }

    fn is_busy(&self) -> bool {
        self.running && (self.has_lines() || self.in_logger || self.kept_by == 0)
    }
}

impl LogQueue {
    fn write(&'static self, line: Line) {
        let mut state = self.lock();
        if state.bytes + line.bytes() > MAX_WAITING_LOG_BYTES {
            state.dropped += 1;
        } else {
            state.bytes += line.bytes();
            state.lines.push_back(line);
        }
        self.wake(&mut state);
    }

    fn keep(&'static self, start_now: bool) {
        let mut state = self.lock();
        state.kept_by += 1;
        if start_now {
            self.wake(&mut state);
        }
    }

    fn release(&self) {
        self.lock().kept_by -= 1;
        self.changed.notify_all();
    }

    fn flush(&'static self, patience: Duration) {
        let mut state = self.lock();
        if state.has_lines() {
            self.wake(&mut state);
        }
        let waited =
            self.changed.wait_timeout_while(state, patience, |state| state.is_busy() && !state.stuck);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        state.stuck = state.in_logger && state.is_busy();
        if !state.running
            && let Some(thread) = state.thread.take()
        {
            drop(state);
            let _ = thread.join();
        }
    }

    fn wake(&'static self, state: &mut Backlog) {
        if state.running {
            self.changed.notify_all();
        } else if let Ok(thread) = (self.start)(self) {
            state.running = true;
            state.thread = Some(thread);
        }
    }

    fn run(&self) {
        IS_OWN_THREAD.set(true);
        let mut state = self.lock();
        loop {
            if let Some(line) = state.next_line() {
                state.in_logger = true;
                drop(state);
                // The logger is the host's, and the lines after this one may fare better.
                let _ = catch_unwind(AssertUnwindSafe(|| (self.logger)(line)));
                state = self.lock();
                (state.in_logger, state.stuck) = (false, false);
                continue;
            }
            self.changed.notify_all();
            if state.kept_by == 0 {
                state.running = false;
                return;
            }
            state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
    }

    fn lock(&self) -> MutexGuard<'_, Backlog> {
        super::locked(&self.state)
    }
}

#[cfg(test)]
mod tests;
