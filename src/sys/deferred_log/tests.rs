use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, sync_channel};

use super::*;

const PATIENCE: Duration = Duration::from_secs(60);

/// A queue whose logger blocks once `room` lines are unread, and a switch that makes thread starts fail.
fn rig(room: usize) -> (&'static LogQueue, Receiver<String>, &'static AtomicBool) {
    let (logged, lines) = sync_channel(room);
    let no_threads: &AtomicBool = Box::leak(Box::default());
    let queue = LogQueue {
        state: Mutex::default(),
        changed: Condvar::new(),
        logger: Box::new(move |line| {
            assert_ne!(line.text, "panic");
            logged.send(line.text).unwrap();
        }),
        start: Box::new(|queue| {
            if no_threads.load(SeqCst) {
                return Err(io::ErrorKind::WouldBlock.into());
            }
            spawn("yfs-log", || queue.run())
        }),
    };
    (Box::leak(Box::new(queue)), lines, no_threads)
}

fn line(text: &str) -> Line {
    Line { level: Level::Warn, target: "test", text: text.into() }
}

#[test]
fn a_stuck_logger_holds_nobody_up_and_the_lines_that_it_missed_are_counted() {
    let (queue, lines, _) = rig(0);
    let text = "x".repeat(MAX_WAITING_LOG_BYTES / 10);
    for _ in 0..30 {
        queue.write(line(&text));
    }
    while !queue.lock().stuck {
        queue.flush(Duration::from_millis(1));
    }
    queue.flush(Duration::from_secs(1 << 20));
    let mut written = 0;
    let last = loop {
        match lines.recv_timeout(PATIENCE).unwrap() {
            next if next == text => written += 1,
            next => break next,
        }
    };
    assert!(written <= 10 && last.starts_with(&format!("{} lines were dropped", 30 - written)), "{last}");
}

#[test]
fn lines_wait_in_order_until_a_thread_can_start() {
    let (queue, lines, no_threads) = rig(9);
    no_threads.store(true, SeqCst);
    for text in ["first", "panic", "second"] {
        queue.write(line(text));
    }
    queue.flush(PATIENCE);
    assert!(lines.try_recv().is_err());
    no_threads.store(false, SeqCst);
    queue.flush(PATIENCE);
    assert_eq!(Vec::from_iter(lines.try_iter()), ["first", "second"]);
    assert!(queue.lock().thread.is_none());
}

#[test]
fn a_kept_thread_writes_when_no_other_can_start_and_ends_at_its_release() {
    let (queue, lines, no_threads) = rig(9);
    queue.keep(true);
    no_threads.store(true, SeqCst);
    for text in ["first", "second"] {
        queue.write(line(text));
        queue.flush(PATIENCE);
        assert_eq!(lines.try_recv().unwrap(), text);
    }
    queue.release();
    queue.flush(PATIENCE);
    assert!(queue.lock().thread.is_none());
}

#[test]
fn a_forked_child_does_not_meet_the_lock_that_its_parent_held() {
    let held = queue().lock();
    // SAFETY: the child only allocates, which the C library makes safe, and ends with `_exit`.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let is_locked = queue().state.try_lock().is_err();
        // SAFETY: it has no preconditions.
        unsafe { libc::_exit(is_locked.into()) };
    }
    drop(held);
    let mut status = -1;
    // SAFETY: `status` is writable.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
}
