//! The log on standard error. A thread writes it, so a full pipe never stalls the server.

use std::error::Error;
use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use crossbeam::channel::{Sender, bounded};
use log::{Level, LevelFilter, Log, Metadata, Record};

use crate::common::start_thread;

/// Lines waiting to be written: room for a mass expiry. More are counted and dropped.
const MAX_QUEUED_LINES: usize = 16_384;
/// How long starting or stopping waits for a reader of the log.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

static DROPPED: AtomicU64 = AtomicU64::new(0);

enum Entry {
    Line(String),
    /// Dropped, and so closed, once the lines before it are out.
    Flush(Sender<()>),
}

struct Logger(Sender<Entry>);

pub fn install(level: LevelFilter) -> Result<(), Box<dyn Error>> {
    let (sender, entries) = bounded(MAX_QUEUED_LINES);
    start_thread("log", move || {
        for entry in entries {
            write(entry);
        }
    })?;
    log::set_logger(Box::leak(Box::new(Logger(sender)))).map_err(|error| error.to_string())?;
    log::set_max_level(level);
    Ok(())
}

fn write(entry: Entry) {
    match entry {
        Entry::Line(mut text) => {
            let dropped = DROPPED.swap(0, Ordering::Relaxed);
            if dropped > 0 {
                text += &line(Level::Warn, &format!("dropped {dropped} lines that the log could not take"));
            }
            if io::stderr().write_all(text.as_bytes()).is_err() {
                DROPPED.fetch_add(dropped + 1, Ordering::Relaxed);
            }
        }
        Entry::Flush(done) => drop(done),
    }
}

fn line(level: Level, message: &str) -> String {
    let message = message.replace(char::is_control, "\u{fffd}");
    format!("{} {level:5} {message}\n", humantime::format_rfc3339_millis(SystemTime::now()))
}

impl Log for Logger {
    /// Other crates' chatter is left out below `warn`.
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        let krate = metadata.target().split("::").next();
        metadata.level() <= Level::Warn || matches!(krate, Some("yfs" | "lock_server"))
    }

    fn log(&self, record: &Record<'_>) {
        if self.enabled(record.metadata())
            && self.0.try_send(Entry::Line(line(record.level(), &record.args().to_string()))).is_err()
        {
            DROPPED.fetch_add(1, Ordering::Relaxed);
        }
    }

    fn flush(&self) {
        let (done, written) = bounded(0);
        if self.0.send_timeout(Entry::Flush(done), FLUSH_TIMEOUT).is_ok() {
            let _ = written.recv_timeout(FLUSH_TIMEOUT);
        }
    }
}
