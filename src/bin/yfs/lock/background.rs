//! A thread for what may block, such as a message to a full pipe, or the wait for the lock, so
//! that stopping the command never waits for it. It is started ahead of the command, which may use up
//! every thread.

use std::io;

use crossbeam::channel::{Sender, bounded, unbounded};
use nix::sys::signal::{SigSet, Signal};

use crate::common::start_thread;
use crate::failure::say;

#[derive(Clone)]
pub struct Background(Sender<Box<dyn FnOnce() + Send>>);

impl Background {
    pub fn start() -> io::Result<Self> {
        let (sender, tasks) = unbounded::<Box<dyn FnOnce() + Send>>();
        start_thread("background", move || {
            // A message past the limit on a file's size must fail, and not kill the process.
            let _ = SigSet::from(Signal::SIGXFSZ).thread_block();
            for task in tasks {
                task();
            }
        })?;
        Ok(Self(sender))
    }

    /// Tasks run one at a time, in order.
    pub fn run(&self, task: impl FnOnce() + Send + 'static) {
        let _ = self.0.send(Box::new(task));
    }

    pub fn say(&self, message: String) {
        self.run(move || say(message));
    }

    /// Waits for the tasks given so far.
    pub fn wait(&self) {
        let (running, ended) = bounded::<()>(0);
        self.run(move || drop(running));
        let _ = ended.recv();
    }
}
