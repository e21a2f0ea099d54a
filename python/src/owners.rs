//! Which of a lock object's grants a `release()` or the end of a block means. Many threads, tasks and
//! generators may use one object at once, and neither call names its grant.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use pyo3::intern;
use pyo3::prelude::*;
use yfs::ErrorKind;

use crate::convert::raise;
use crate::grant::BaseGrant;
use crate::interpreter::{briefly, calling_frame, loaded};

// Flags of a code object.
const GENERATOR: u32 = 0x20;
const COROUTINE: u32 = 0x80;
const ASYNC_GENERATOR: u32 = 0x200;

/// Who is running.
#[derive(Clone, Copy, PartialEq)]
enum Runner {
    /// Numbered by us, since the system gives a dead thread's number to the next.
    Thread(usize),
    /// An asyncio task or a greenlet, by its address.
    Task(usize),
}

impl Runner {
    fn current(py: Python<'_>) -> Self {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static THREAD: usize = THREADS.fetch_add(1, Ordering::Relaxed));
        match current_task(py).or_else(|| current_greenlet(py)) {
            Some(task) => Self::Task(task.as_ptr().addr()),
            None => Self::Thread(THREAD.with(|number| *number)),
        }
    }
}

fn current_task(py: Python<'_>) -> Option<Bound<'_, PyAny>> {
    let asyncio = loaded(intern!(py, "asyncio"))?;
    // Unlike `current_task`, this one does not raise where no loop runs, which is slow.
    asyncio.call_method0(intern!(py, "_get_running_loop")).ok().filter(|running| !running.is_none())?;
    asyncio.call_method0(intern!(py, "current_task")).ok().filter(|task| !task.is_none())
}

/// A thread's main greenlet counts as the thread, which it was before the module was imported.
fn current_greenlet(py: Python<'_>) -> Option<Bound<'_, PyAny>> {
    let greenlet = loaded(intern!(py, "greenlet"))?.call_method0(intern!(py, "getcurrent")).ok()?;
    if greenlet.getattr(intern!(py, "parent")).ok()?.is_none() { None } else { Some(greenlet) }
}

/// The grants of `acquire()`, oldest first.
#[derive(Default)]
pub struct Acquired(Mutex<Vec<(Runner, Py<BaseGrant>)>>);

impl Acquired {
    pub fn push(&self, grant: Bound<'_, BaseGrant>) {
        let owner = Runner::current(grant.py());
        self.forget_released();
        briefly(&self.0).push((owner, grant.unbind()));
    }

    /// The caller's latest. One that has none, such as a thread that releases for another, gets the oldest.
    pub fn pop(&self, py: Python<'_>) -> Option<Py<BaseGrant>> {
        let owner = Runner::current(py);
        self.forget_released();
        let mut grants = briefly(&self.0);
        let index = grants.iter().rposition(|(other, _)| *other == owner).unwrap_or(0);
        if grants.is_empty() { None } else { Some(grants.remove(index).1) }
    }

    fn forget_released(&self) {
        // Dropped outside the mutex, since the last user of a connection lets go of the GIL.
        let _released: Vec<_> =
            briefly(&self.0).extract_if(.., |(_, grant)| grant.get().is_released()).collect();
    }
}

struct Block {
    owner: Runner,
    /// Where `__enter__` was called. Kept, so that no other frame gets its address.
    frame: Py<PyAny>,
    grant: Py<BaseGrant>,
}

/// The blocks that are open, oldest first.
///
/// A `with` statement leaves from the frame that it entered from. A helper such as `ExitStack` does not,
/// and may leave in any order, so its block has to stay its owner's latest.
#[derive(Default)]
pub struct Blocks(Mutex<Vec<Block>>);

impl Blocks {
    pub fn enter(&self, frame: Bound<'_, PyAny>, grant: &Bound<'_, BaseGrant>) -> PyResult<()> {
        let (py, owner) = (frame.py(), Runner::current(frame.py()));
        let mut blocks = briefly(&self.0);
        let latest = blocks.iter().rfind(|block| block.owner == owner && !block.grant.get().is_inherited());
        if let Some(latest) = latest.map(|block| block.frame.clone_ref(py)) {
            drop(blocks);
            if has_returned(&latest.into_bound(py), owner)? {
                return Err(raise(ErrorKind::Conflict.because(
                    "this lock object is already entered through an ExitStack or the like, so the end of a \
                     second block could not be told from the first; call client.lock() for each",
                )));
            }
            blocks = briefly(&self.0);
        }
        blocks.push(Block { owner, frame: frame.unbind(), grant: grant.clone().unbind() });
        Ok(())
    }

    pub fn leave(&self, frame: &Bound<'_, PyAny>) -> PyResult<Py<BaseGrant>> {
        let mut left = self.take_latest(|block| block.frame.is(frame));
        if left.is_none() {
            let owner = Runner::current(frame.py());
            left = self.take_latest(|block| block.owner == owner);
        }
        if let Some(block) = left {
            return Ok(block.grant);
        }
        // A helper was handed to another thread or task.
        let count = briefly(&self.0).len();
        if count > 1 {
            return Err(raise(ErrorKind::Conflict.because(format!(
                "{count} blocks of this lock object are open, and none of them here; release the grant itself"
            ))));
        }
        let only = self.take_latest(|_| true).map(|block| block.grant);
        only.ok_or_else(|| raise(ErrorKind::NotHeld.because("no block of this lock object is open")))
    }

    fn take_latest(&self, matches: impl Fn(&Block) -> bool) -> Option<Block> {
        let mut blocks = briefly(&self.0);
        let index = blocks.iter().rposition(matches)?;
        Some(blocks.remove(index))
    }
}

/// For a frame of the running owner's: it is neither on the stack, nor of a kind that may be suspended.
fn has_returned(frame: &Bound<'_, PyAny>, owner: Runner) -> PyResult<bool> {
    let py = frame.py();
    let mut running = calling_frame(py);
    while !running.is_none() {
        if running.is(frame) {
            return Ok(false);
        }
        running = running.getattr(intern!(py, "f_back"))?;
    }
    if frame.is_none() {
        return Ok(true);
    }
    let flags: u32 = frame.getattr(intern!(py, "f_code"))?.getattr(intern!(py, "co_flags"))?.extract()?;
    // While a task runs, all its coroutines are on the stack.
    let may_suspend = match owner {
        Runner::Task(_) => GENERATOR | ASYNC_GENERATOR,
        Runner::Thread(_) => GENERATOR | ASYNC_GENERATOR | COROUTINE,
    };
    Ok(flags & may_suspend == 0)
}
