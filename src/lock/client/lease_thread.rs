//! A client's one thread: it keeps the session's time, and reads when no caller does.

use std::sync::Arc;
use std::time::Duration;

use super::driver::{Driver, LEASE_THREAD, Shared};
use super::search::{self, Found, PAUSE_BETWEEN_ROUNDS};
use crate::Result;
use crate::rpc::client::shared_connection::{Locked, Role};
use crate::sys::{self, Time};

/// While callers come and go they read their own replies, which saves waking a thread for each.
/// The lease thread looks this often whether they have stopped.
const STAND_BACK: Duration = Duration::from_millis(40);
const MAX_SEARCH_PAUSE: Duration = Duration::from_millis(250);

/// Ends when the client closes, or has failed.
pub fn run(shared: &Arc<Shared>) -> Result<()> {
    let mut state = shared.board.lock()?;
    let mut seen_waits = 0;
    while !state.user.stopped {
        crate::fault::Site::LeaseThread.pass();
        let now = Time::now();
        state.drive(|session| session.tick(now));
        if state.user.wants_search(now) && !state.user.searching {
            // On a thread of its own, since a look-up or a silent server would delay news of a loss.
            let searcher = shared.clone();
            state.user.searching = sys::spawn("yfs-search", move || keep_searching(&searcher)).is_ok();
        }
        let driver = &mut state.user;
        // Recalls and non-blocking acquires have no caller to read for them.
        let needed = shared.settings.profile.cache || !driver.started.is_empty();
        let callers_active = std::mem::replace(&mut seen_waits, driver.caller_waits) != driver.caller_waits;
        let due = driver.session.next_deadline();
        let (role, due) = match callers_active && !needed {
            true => (Role::Bystander, due.min(now + STAND_BACK)),
            false => (Role::Listener, due),
        };
        driver.lease_thread_due = due;
        driver.lease_thread_yields = role == Role::Listener && !needed;
        state.wait(LEASE_THREAD, role, due)?;
    }
    Ok(())
}

impl Driver {
    /// A classic server has no successor, and can take only so many connections.
    fn wants_search(&self, now: Time) -> bool {
        let on_classic_server = self.term.is_none() && self.session.is_linked();
        !self.stopped && !on_classic_server && self.session.wants_server(now)
    }
}

/// Looks for a server in another term, for as long as the present one is not heard from.
fn keep_searching(shared: &Shared) -> Result<()> {
    let mut pause = PAUSE_BETWEEN_ROUNDS;
    loop {
        let mut state = shared.board.lock()?;
        if !state.user.wants_search(Time::now()) {
            (state.user.searching, state.user.search_failure) = (false, None);
            return Ok(());
        }
        let suspect = state.connection.channel.endpoint().clone();
        drop(state);

        let found = search::search(&shared.settings, Some(&suspect));
        let mut state = shared.board.lock()?;
        match found {
            Ok(_) if state.user.stopped => {}
            // A restarted program that has yet to attach its lock server looks like a classic one.
            Ok(Found { term: None, .. }) if state.user.term.is_some() => {}
            Ok(found) => adopt(&mut state, found),
            Err(error) => state.user.search_failure = Some(error.to_string()),
        }
        drop(state);
        std::thread::sleep(pause);
        pause = MAX_SEARCH_PAUSE.min(pause + pause / 4);
    }
}

fn adopt(state: &mut Locked<'_, Driver>, Found { channel, link, term }: Found) {
    let now = Time::now();
    if term != state.user.term || !state.user.session.is_linked() {
        log::info!("now using the lock server at {}", channel.endpoint());
        state.user.term = term;
        state.connection.replace_channel(channel);
        state.drive(|session| session.connect(now, link));
    } else if state.user.session.wants_server(now) {
        // The server answers a new connection, so it is the old one that is dead.
        state.connection.channel.redial("the connection went silent");
    }
}
