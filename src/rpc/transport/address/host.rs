//! Where a client finds one server: its addresses, whose turn it is, and looking its name up.
//!
//! Nothing here blocks. A resolver may never answer and cannot be interrupted, so each lookup has a
//! thread that nobody waits for. Until one succeeds, the last good addresses serve.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use socket2::SockAddr;

use super::{Endpoint, SocketPath, look_up};
use crate::sys::{self, Event, Time, locked, log_later};
use crate::{Error, ErrorKind, Result};

/// From the end of a lookup to the next. It is halved while there is no address at all.
const LOOKUP_PAUSE: Duration = Duration::from_millis(500);
/// How long a silent address keeps the others waiting. It doubles each time that all have failed.
pub const FIRST_TURN: Duration = Duration::from_millis(250);
const MAX_TURN_DOUBLINGS: usize = 4;
/// A lookup may keep a descriptor for long, so it leaves two: a connection's and a probe's.
const DESCRIPTORS_TO_SPARE: usize = 3;

pub const NO_LOOKUP_ANSWER: &str = "the resolver does not answer";

pub struct Host {
    endpoint: Endpoint,
    /// Otherwise its one address never changes.
    is_name: bool,
    _path: Option<SocketPath>,
    state: Mutex<Lookups>,
}

#[derive(Default)]
struct Lookups {
    /// The first is the one to dial.
    addresses: Vec<SockAddr>,
    /// Since an address last worked.
    failures: usize,
    lookup_began: Option<Time>,
    next_lookup: Time,
    lookup_error: Option<Error>,
}

pub enum Next {
    Dial(SockAddr),
    /// There is no address until this lookup ends.
    Lookup {
        began: Time,
        ask_again: Time,
    },
    Unresolved(Error),
}

impl Host {
    /// Begins to look a name up, so that its addresses are known before they are needed.
    pub fn new(endpoint: Endpoint) -> Result<Arc<Self>> {
        let (mut state, mut path) = (Lookups::default(), None);
        match &endpoint {
            Endpoint::Unix(given) => {
                let address = SockAddr::unix(path.insert(SocketPath::new(given)?).path());
                state.addresses.push(address.map_err(|cause| endpoint.unresolvable(&cause))?);
            }
            Endpoint::Tcp { host, port } => {
                if let Ok(ip) = host.parse::<IpAddr>() {
                    state.addresses.push(SocketAddr::new(ip, *port).into());
                }
            }
        }
        let is_name = state.addresses.is_empty();
        let host = Arc::new(Self { endpoint, is_name, _path: path, state: Mutex::new(state) });
        host.look_up_again(Time::now());
        Ok(host)
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    pub fn is_name(&self) -> bool {
        self.is_name
    }

    pub fn address_count(&self) -> usize {
        self.state().addresses.len()
    }

    pub fn next(self: &Arc<Self>, now: Time) -> Next {
        if self.address_count() == 0 {
            self.look_up_again(now);
        }
        let state = self.state();
        match (state.addresses.first(), state.lookup_began) {
            (Some(address), _) => Next::Dial(address.clone()),
            // Asking again needs no descriptor to be woken by, and adds an eighth to the wait.
            (None, Some(began)) => {
                let pause = ((now - began) / 8).clamp(Duration::from_micros(50), Duration::from_millis(50));
                Next::Lookup { began, ask_again: now + pause }
            }
            (None, None) => Next::Unresolved(state.lookup_error.clone().expect("a lookup has failed")),
        }
    }

    pub fn worked(&self, address: &SockAddr) {
        let mut state = self.state();
        state.failures = 0;
        if let Some(index) = state.addresses.iter().position(|known| known == address) {
            state.addresses.swap(0, index);
        }
    }

    pub fn failed(self: &Arc<Self>, now: Time, address: &SockAddr) {
        let mut state = self.state();
        // Another connection of this client may have moved on already.
        if state.addresses.first() == Some(address) {
            let first = state.addresses.remove(0);
            state.addresses.push(first);
            state.failures = state.failures.saturating_add(1);
        }
        drop(state);
        self.look_up_again(now);
    }

    /// Whether an address that has been silent for so long should make way for another.
    pub fn has_better(&self, address: &SockAddr, waited: Duration) -> bool {
        let Lookups { addresses, failures, .. } = &*self.state();
        let turn = FIRST_TURN * (1 << MAX_TURN_DOUBLINGS.min(failures / addresses.len()));
        addresses[0] != *address || (addresses.len() > 1 && waited >= turn)
    }

    /// Does nothing while a lookup is under way, or if one has just ended.
    pub fn look_up_again(self: &Arc<Self>, now: Time) {
        let mut state = self.state();
        if !self.is_name || state.lookup_began.is_some() || now < state.next_lookup {
            return;
        }
        let host = self.clone();
        let needed = if state.addresses.is_empty() { 1 } else { DESCRIPTORS_TO_SPARE };
        match check_descriptors(needed).and_then(|()| sys::spawn("yfs-lookup", move || host.look_up())) {
            Ok(_) => state.lookup_began = Some(now),
            Err(cause) => state.take(now, Err(Error::system("look up its name", cause))),
        }
    }

    fn look_up(&self) {
        let Endpoint::Tcp { host, port } = &self.endpoint else { return };
        let found = look_up(host, *port).map_err(|cause| {
            let cause = cause.to_string();
            let cause = cause.trim_start_matches("failed to lookup address information: ");
            ErrorKind::Unreachable.because(format!("cannot resolve {host}: {cause}"))
        });
        if let Err(error) = &found {
            log_later!(Debug, "{error}");
        }
        self.state().take(Time::now(), found);
    }

    /// Why the last lookup failed, if it did, or why the present one is taken to.
    pub fn lookup_trouble(&self, now: Time) -> Option<String> {
        let state = self.state();
        let is_late = |began| state.addresses.is_empty() || now - began >= LOOKUP_PAUSE;
        match &state.lookup_error {
            Some(error) => Some(error.to_string()),
            None if state.lookup_began.is_some_and(is_late) => Some(NO_LOOKUP_ANSWER.into()),
            None => None,
        }
    }

    fn state(&self) -> MutexGuard<'_, Lookups> {
        locked(&self.state)
    }
}

impl Lookups {
    /// Takes the end of a lookup. Addresses that stay keep their order, so that each gets its turn.
    fn take(&mut self, now: Time, found: Result<Vec<SockAddr>>) {
        (self.lookup_began, self.lookup_error) = (None, found.as_ref().err().cloned());
        if let Ok(found) = found {
            self.addresses.retain(|known| found.contains(known));
            // New ones go ahead of those that are failing.
            let mut place = if self.failures > 0 { 0 } else { self.addresses.len() };
            for address in found {
                if !self.addresses.contains(&address) {
                    self.addresses.insert(place, address);
                    place += 1;
                }
            }
        }
        self.next_lookup = now + if self.addresses.is_empty() { LOOKUP_PAUSE / 2 } else { LOOKUP_PAUSE };
    }
}

fn check_descriptors(count: usize) -> io::Result<()> {
    if count > 0 {
        let _held = Event::new()?;
        check_descriptors(count - 1)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn addresses<const N: usize>(ports: [u16; N]) -> Vec<SockAddr> {
        ports.map(|port| SocketAddr::from(([127, 0, 0, 1], port)).into()).into()
    }

    /// It looks nothing up by itself.
    fn host<const N: usize>(ports: [u16; N]) -> Arc<Host> {
        let host = Host::new(Endpoint::parse("1").unwrap()).unwrap();
        host.state().addresses = addresses(ports);
        host
    }

    #[test]
    fn a_lookup_keeps_the_turns_puts_news_first_and_loses_nothing_by_failing() {
        let host = host([1, 2, 3]);
        host.failed(Time::ZERO, &addresses([1])[0]);
        let mut state = host.state();
        state.take(Time::ZERO, Ok(addresses([1, 2, 4, 4])));
        assert_eq!(state.addresses, addresses([4, 2, 1]));
        state.take(Time::ZERO, Err(ErrorKind::Unreachable.into()));
        assert_eq!(state.addresses, addresses([4, 2, 1]));
    }

    #[test]
    fn a_turn_doubles_once_every_address_has_had_one() {
        let (host, both) = (host([1, 2]), addresses([1, 2]));
        for turn in [FIRST_TURN, 2 * FIRST_TURN] {
            for address in &both {
                assert!(!host.has_better(address, turn / 2) && host.has_better(address, turn));
                host.failed(Time::ZERO, address);
            }
        }
        host.worked(&both[1]);
        assert!(host.has_better(&both[0], Duration::ZERO) && host.has_better(&both[1], FIRST_TURN));
    }
}
