//! The oracle's rules for minimum holds and deadlock errors, judged from what servers are asked and answer.

use super::event::Micros;
use crate::lock::protocol::messages::{Message, RequestNumber, SessionId};
use crate::lock::protocol::name::{Mode, Name, Token};
use crate::lock::protocol::terms::Amendment;

/// How a lock is held.
#[derive(Clone, Copy, Debug)]
pub struct Share {
    pub mode: Mode,
    /// A bit for each slot; none for a plain hold.
    pub slots: u8,
}

impl Share {
    pub fn new(mode: Mode, slots: &[u16]) -> Self {
        Self { mode, slots: slots.iter().fold(0, |bits, slot| bits | 1 << slot) }
    }

    pub fn is_exclusive(self) -> bool {
        self.mode == Mode::Exclusive && self.slots == 0
    }

    pub fn conflicts_with(self, other: Self) -> bool {
        if self.slots != 0 && other.slots != 0 {
            return self.slots & other.slots != 0;
        }
        self.mode.conflicts_with(other.mode)
    }
}

#[derive(Debug)]
pub struct Minimum {
    pub name: Name,
    pub share: Share,
    pub token: Token,
    pub acquire: (SessionId, RequestNumber),
    pub until: Micros,
    /// A later term counts from the grant, and not from the answer, which had to wait for the store.
    pub until_by_date: Micros,
}

/// A session's wait for a lock, or its hold, on the server of this term.
struct Stake {
    session: SessionId,
    name: Name,
    is_shared: bool,
    what: What,
    ended: Micros,
}

#[derive(Clone, Copy, PartialEq)]
enum What {
    /// Only with `deadlock=fail`: no other wait may be part of a cycle.
    Wait {
        request: RequestNumber,
        is_upgrade: bool,
        has_time_limit: bool,
        began: Micros,
    },
    Hold(Token),
}

#[derive(Default)]
pub struct Promises {
    pub minimums: Vec<Minimum>,
    /// In order of arrival.
    stakes: Vec<Stake>,
}

impl Promises {
    pub fn term_began(&mut self) {
        self.stakes.clear();
        for minimum in &mut self.minimums {
            minimum.until = minimum.until_by_date;
        }
    }

    pub fn call_runs(&mut self, now: Micros, message: &Message) {
        match message {
            Message::Acquire { session, request, locks, releases, terms, .. } => {
                self.end_holds(now, releases);
                // Its client never heard of the earlier grant.
                self.minimums.retain(|minimum| minimum.acquire != (*session, *request));
                if let Some(terms) = terms.as_ref().filter(|terms| terms.fails_on_deadlock) {
                    let (is_upgrade, has_time_limit) = (terms.upgrades.is_some(), terms.has_time_limit());
                    let wait = What::Wait { request: *request, is_upgrade, has_time_limit, began: now };
                    for (name, mode) in locks {
                        self.add(*session, name, *mode, wait);
                    }
                }
            }
            Message::Release { grants, .. } => self.end_holds(now, grants),
            Message::Reclaim { session, claims, .. } => {
                for (name, mode, token) in claims {
                    self.add(*session, name, *mode, What::Hold(*token));
                }
            }
            Message::Amend { name, token, amendment: Amendment::Decline, .. } => {
                self.minimums.retain(|minimum| (&minimum.name, minimum.token) != (name, *token));
            }
            _ => {}
        }
    }

    /// With a token if it was granted.
    pub fn acquire_ends(&mut self, now: Micros, message: &Message, token: Option<Token>) {
        let Message::Acquire { session, request, locks, terms: Some(_), .. } = message else { return };
        // A copy from an earlier term is refused as it comes, and the acquire that came before it waits on.
        let is_open = |stake: &&mut Stake| stake.is_wait_of(*session, *request) && stake.ended == Micros::MAX;
        for stake in self.stakes.iter_mut().rev().filter(is_open).take(locks.len()) {
            stake.ended = now;
        }
        for (name, mode) in locks {
            if let Some(token) = token {
                self.add(*session, name, *mode, What::Hold(token));
            }
        }
    }

    /// Since the acquire arrived, its client must have waited for itself by way of clients that all asked.
    pub fn check_deadlock(&self, message: &Message) {
        let Message::Acquire { session, request, .. } = *message else { panic!("{message:?} is no acquire") };
        let is_victim = |stake: &Stake| stake.is_wait_of(session, request);
        let Some(What::Wait { began, .. }) = self.stakes.iter().find(|it| is_victim(it)).map(|it| it.what)
        else {
            panic!("{message:?} did not ask to fail in a deadlock")
        };
        let stakes = Vec::from_iter(self.stakes.iter().filter(|stake| stake.ended >= began));
        let mut reached = vec![false; stakes.len()];
        let mut waits = Vec::from_iter((0..stakes.len()).filter(|&index| is_victim(stakes[index])));
        while let Some(at) = waits.pop() {
            let wait = stakes[at];
            for (index, rival) in stakes.iter().enumerate() {
                if index == at || rival.name != wait.name || (rival.is_shared && wait.is_shared) {
                    continue;
                }
                // A wait that is ahead hinders by itself, and a hold by all the waits of its client.
                let hinders = |other: &Stake| match rival.what {
                    What::Wait { request, is_upgrade, has_time_limit, .. } => {
                        // A grant with a time limit is answered only later, and may have passed a suspended waiter.
                        let may_hold = has_time_limit && rival.session == other.session && other.is_wait();
                        may_hold || ((index < at || is_upgrade) && other.is_wait_of(rival.session, request))
                    }
                    What::Hold(_) => other.session == rival.session && other.is_wait(),
                };
                for next in (0..stakes.len()).filter(|&next| hinders(stakes[next])) {
                    if !std::mem::replace(&mut reached[next], true) {
                        waits.push(next);
                    }
                }
            }
        }
        let is_cycle = stakes.iter().zip(reached).any(|(stake, reached)| reached && is_victim(stake));
        assert!(is_cycle, "{message:?} was failed, and is in no cycle");
    }

    fn add(&mut self, session: SessionId, name: &Name, mode: Mode, what: What) {
        let is_shared = mode == Mode::Shared;
        self.stakes.push(Stake { session, name: name.clone(), is_shared, what, ended: Micros::MAX });
    }

    fn end_holds(&mut self, now: Micros, grants: &[(Name, Token)]) {
        for (name, token) in grants {
            for stake in self.stakes.iter_mut().filter(|it| it.what == What::Hold(*token) && it.name == *name)
            {
                stake.ended = now;
            }
        }
    }
}

impl Stake {
    fn is_wait(&self) -> bool {
        matches!(self.what, What::Wait { .. })
    }

    fn is_wait_of(&self, session: SessionId, meant: RequestNumber) -> bool {
        self.session == session && matches!(self.what, What::Wait { request, .. } if request == meant)
    }
}
