//! Gives idle cached locks back at a normal exit, for programs that never free their client.

use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use once_cell::race::OnceBox;

use super::driver::Shared;
use crate::Result;
use crate::sys::{self, Origin, Time};

/// An exit is never held up for longer; what is not back by then passes on with its lease.
const EXIT_TIME: Duration = Duration::from_secs(2);

/// The caching clients of one process. A forked child starts a list of its own, since a thread
/// of the parent may have held this one's lock.
struct Registry {
    origin: Origin,
    clients: Mutex<Vec<Weak<Shared>>>,
    child: OnceBox<Registry>,
}

static FIRST: OnceBox<Registry> = OnceBox::new();

fn registry() -> &'static Registry {
    let create = || {
        sys::at_exit(return_cached_locks);
        Box::new(Registry { origin: Origin::here(), clients: Mutex::default(), child: OnceBox::new() })
    };
    let mut registry = FIRST.get_or_init(create);
    while !registry.origin.is_here() {
        registry = registry.child.get_or_init(create);
    }
    registry
}

pub fn register(shared: &Arc<Shared>) {
    let mut clients = registry().clients.lock().unwrap_or_else(PoisonError::into_inner);
    clients.retain(|client| client.strong_count() > 0);
    clients.push(Arc::downgrade(shared));
}

extern "C" fn return_cached_locks() {
    let _ = std::panic::catch_unwind(|| {
        let _no_cancel = sys::NoCancel::enter();
        let clients = std::mem::take(&mut *registry().clients.lock().unwrap_or_else(PoisonError::into_inner));
        let until = Time::now() + EXIT_TIME;
        clients.iter().filter_map(Weak::upgrade).for_each(|shared| _ = empty_cache(&shared, until));
    });
}

fn empty_cache(shared: &Shared, until: Time) -> Result<bool> {
    let mut state = shared.board.lock()?;
    state.drive(|session| session.stop_caching(Time::now()));
    state.await_until(until, |driver| driver.session.is_quiet() && !driver.session.is_returning())
}
