//! The safety rules, judged from what servers answer and what programs are told.

use std::collections::BTreeSet;

use super::event::{Micros, Pid};
use super::host::Host;
use super::promises::{Minimum, Promises, Share};
use crate::Map;
use crate::lock::protocol::messages::{Message, OK, RequestNumber, SessionId};
use crate::lock::protocol::name::{Grants, Mode, Name, Token};
use crate::lock::server::manager::Outcome;
use crate::lock::server::store::Snapshot;
use crate::rpc::protocol::wire::{Nonce, Xid};
use crate::rpc::server::reply_cache::CallId;
use crate::sys::Time;

#[derive(Clone, Copy)]
pub struct Moment<'a> {
    pub now: Micros,
    pub hosts: &'a [Host],
    pub stored: &'a Snapshot,
}

/// A program counts on a grant: it is using the lock, or has yet to flush.
#[derive(Clone, Debug)]
pub struct Claim {
    pub pid: Pid,
    pub name: Name,
    pub share: Share,
    /// For a classic client, the one that it would have been told.
    pub token: Token,
    pub leased: bool,
    /// After news of a loss, how long its callback has to act.
    pub until: Micros,
}

#[derive(Default)]
struct History {
    /// The highest tokens that programs have worked under.
    used: Token,
    used_exclusively: Token,
    used_in_slot: [Token; u8::BITS as usize],
    /// Holders without a lease are not consulted when an operator breaks these.
    broken_below: Token,
}

#[derive(Default)]
pub struct Oracle {
    pub claims: Vec<Claim>,
    pub promises: Promises,
    executed: Vec<bool>,
    /// No later grant may have a lower one.
    next_token: Token,
    first_token_of_term: Token,
    /// The server breaks these by itself.
    with_maximum: BTreeSet<Token>,
    /// Granted by a server that then restarted without a store.
    forgotten_below: Token,
    is_durable: bool,
    histories: Map<Name, History>,
    classic_tokens: Map<(Nonce, Xid), Token>,
    /// By `clt` and lock id: the last grant, and how many releases are still to come.
    classic_holds: Map<(u32, u64), (Token, u32)>,
    grantees: Map<Token, SessionId>,
    /// Their grants can be withdrawn, minimum hold and all, until a program has used them.
    sessions_with_files: BTreeSet<SessionId>,
    used_tokens: BTreeSet<Token>,
    /// For each token from an upgrade, the one that its hold began with.
    first_tokens: Map<Token, Token>,
    /// Sessions that an operator wants to evict, and that were in the store when last looked for.
    to_evict: BTreeSet<SessionId>,
    /// Those that were not. Only then may their locks pass on.
    evicted: BTreeSet<SessionId>,
    /// Those whose eviction a server has confirmed.
    confirmed: BTreeSet<SessionId>,
    /// Released by a program, and not yet at a server: the session, and the first request after it.
    releases_on_their_way: Vec<(SessionId, RequestNumber, (Name, Token))>,
    /// The last server that had the right to serve, and until when by its own clock.
    active: Option<(Pid, Time)>,
}

impl Oracle {
    pub fn new_call(&mut self) -> usize {
        self.executed.push(false);
        self.executed.len() - 1
    }

    pub fn call_runs(&mut self, serial: usize, message: &Message) {
        assert!(!std::mem::replace(&mut self.executed[serial], true), "a call ran twice: {message:?}");
        match message {
            // After a restart, nobody knows when a holder without a lease got its lock.
            Message::Break { name, below: Some(below) } => {
                let history = self.histories.entry(name.clone()).or_default();
                history.broken_below = history.broken_below.max(*below).max(self.first_token_of_term);
            }
            Message::ClassicRelease { clt, lid } => {
                if let Some((_, owed)) = self.classic_holds.get_mut(&(*clt, *lid)) {
                    *owed = owed.saturating_sub(1);
                }
            }
            Message::Evict { session } => _ = self.to_evict.insert(*session),
            Message::Release { grants, .. } => {
                self.releases_on_their_way.retain(|(.., grant)| !grants.contains(grant));
            }
            Message::Acquire { session, request, releases, .. } => {
                self.releases_on_their_way.retain(|(.., grant)| !releases.contains(grant));
                let mut on_their_way = self.releases_on_their_way.iter();
                let overtaken = on_their_way.find(|(owner, later, _)| owner == session && later <= request);
                assert!(overtaken.is_none(), "{message:?} overtook the release of {overtaken:?}");
            }
            // What it does not claim is free.
            Message::Reclaim { session, claims, .. } => {
                self.releases_on_their_way.retain(|(owner, _, grant)| {
                    owner != session
                        || claims.iter().any(|(name, _, token)| (name, token) == (&grant.0, &grant.1))
                })
            }
            _ => {}
        }
    }

    /// No acquire from `request` on may reach a server before these releases do.
    pub fn expect_release(&mut self, session: SessionId, request: RequestNumber, grants: Grants) {
        self.releases_on_their_way.extend(grants.into_iter().map(|grant| (session, request, grant)));
    }

    /// To be called after a call begins or the store changes, and before any answer.
    pub fn note_evictions(&mut self, stored: &Snapshot) {
        self.evicted.extend(self.to_evict.iter().filter(|session| !stored.sessions.contains_key(session)));
        self.to_evict.retain(|session| stored.sessions.contains_key(session));
    }

    pub fn is_evicted(&self, session: SessionId) -> bool {
        self.evicted.contains(&session) || self.to_evict.contains(&session)
    }

    pub fn is_of_evicted(&self, token: Token) -> bool {
        self.grantees.get(&token).is_some_and(|session| self.evicted.contains(session))
    }

    /// A time in the past gives up the right.
    pub fn may_serve(&mut self, Moment { now, hosts, .. }: Moment<'_>, pid: Pid, until: Time) {
        if let Some((other, other_until)) = self.active.filter(|&(other, _)| other != pid) {
            if until <= hosts[pid].clock(now) {
                return;
            }
            let other_serves = hosts[other].alive && hosts[other].clock(now) < other_until;
            assert!(!other_serves, "p{pid} and p{other} may both serve");
        }
        self.active = Some((pid, until));
    }

    pub fn term_began(&mut self, durable: bool) {
        self.first_token_of_term = self.next_token;
        self.is_durable = durable;
        self.promises.term_began();
        if !durable {
            self.forgotten_below = self.next_token;
        }
    }

    pub fn classic_token(&self, nonce: u32, xid: Xid) -> Token {
        self.classic_tokens[&(Nonce(nonce), xid)]
    }

    /// Whether the service promises nothing about this grant.
    pub fn is_void(&self, name: &Name, token: Token, leased: bool) -> bool {
        token < self.forgotten_below
            || self.is_of_evicted(token)
            || (!leased && self.with_maximum.contains(&token))
            || (!leased
                && self
                    .histories
                    .get(name)
                    .is_some_and(|history| self.first_token(token) < history.broken_below))
    }

    fn first_token(&self, token: Token) -> Token {
        self.first_tokens.get(&token).copied().unwrap_or(token)
    }

    pub fn drop_claim(&mut self, pid: Pid, name: &Name, token: Token) {
        self.claims.retain(|claim| (claim.pid, claim.token, &claim.name) != (pid, token, name));
    }

    pub fn downgrade_claim(&mut self, pid: Pid, name: &Name, token: Token) {
        for claim in self.claims.iter_mut().filter(|it| (it.pid, it.token, &it.name) == (pid, token, name)) {
            claim.share.mode = Mode::Shared;
        }
    }

    pub fn forget_process(&mut self, pid: Pid) {
        self.claims.retain(|claim| claim.pid != pid);
    }

    fn grant_classic(&mut self, call: CallId, clt: u32, lid: u64) -> Token {
        let (last, owed) = self.classic_holds.get(&(clt, lid)).copied().unwrap_or_default();
        // The lab's release names no grant, so that of a broken one can free the same client's next.
        let token = if owed > 0 && self.is_void(&lid.into(), last, false) { last } else { self.next_token };
        self.classic_holds.insert((clt, lid), (token, owed + 1));
        self.classic_tokens.insert((call.caller.nonce(), call.xid), token);
        let next = self.next_token + 1;
        std::mem::replace(&mut self.next_token, next)
    }

    pub fn server_answers(
        &mut self,
        moment: Moment<'_>,
        call: CallId,
        message: &Message,
        status: i32,
        result: &Outcome,
    ) {
        if status != OK {
            self.promises.acquire_ends(moment.now, message, None);
            return;
        }
        if let Message::Reclaim { session, .. }
        | Message::Renew { session }
        | Message::Acquire { session, .. } = message
        {
            assert!(!self.confirmed.contains(session), "a session outlived its eviction: {message:?}");
        }
        match (message, result) {
            (Message::Open { file: Some(_), .. }, &Outcome::Number(id)) => {
                _ = self.sessions_with_files.insert(SessionId(id))
            }
            (_, Outcome::Granted(granted)) => self.granted(moment, message, granted.token, &[]),
            (Message::Acquire { session, .. }, Outcome::Lent(granted, offer)) => {
                self.granted(moment, message, granted.token, &[]);
                self.next_token = granted.token + u64::from(offer.tokens);
                self.grantees
                    .extend((granted.token.0..self.next_token.0).map(|token| (Token(token), *session)));
            }
            (_, Outcome::Slots(granted, slots)) => self.granted(moment, message, granted.token, slots),
            (Message::Observe { name, seen, .. }, Outcome::Leader(leader)) => {
                let newest = leader
                    .as_ref()
                    .map_or(seen.map_or(0, |seen| seen.newest.0.0.saturating_sub(1)), |it| it.stamp.0.0);
                let is_sure =
                    |claim: &&Claim| claim.leased && claim.until == Micros::MAX && claim.share.is_exclusive();
                let missed = self
                    .standing_claims(moment, name)
                    .filter(is_sure)
                    .find(|claim| claim.token > Token(newest));
                assert!(missed.is_none(), "a watcher was told of {leader:?}, and not of {missed:?}");
            }
            (&Message::ClassicAcquire { clt, lid }, _) => {
                let token = self.grant_classic(call, clt, lid);
                self.check_grant(moment, &lid.into(), Share::new(Mode::Exclusive, &[]), token);
            }
            (Message::Break { .. }, &Outcome::Number(below)) => self.next_token = Token(below),
            (Message::Break { name, below: Some(below) }, _) => {
                self.histories.entry(name.clone()).or_default().ended_below(*below);
                let survivor =
                    self.standing_claims(moment, name).find(|claim| self.first_token(claim.token) < *below);
                assert!(survivor.is_none(), "a break left {survivor:?}");
            }
            (Message::Evict { session }, _) => {
                assert!(
                    !moment.stored.sessions.contains_key(session),
                    "{message:?} was confirmed before it was stored"
                );
                self.confirmed.insert(*session);
            }
            _ => {}
        }
    }

    fn granted(&mut self, moment: Moment<'_>, message: &Message, token: Token, slots: &[Vec<u16>]) {
        let Message::Acquire { session, request, locks, terms, .. } = message else {
            unreachable!("it is a grant")
        };
        let terms = terms.as_deref().cloned().unwrap_or_default();
        // One with a time limit waits for the store, and so may be overtaken.
        let lowest = if terms.has_time_limit() { self.first_token_of_term } else { self.next_token };
        if terms.at_most.is_some() {
            self.with_maximum.insert(token);
        }
        assert!(token >= lowest, "token {token} is not above all before it");
        self.next_token = self.next_token.max(token + 1);
        assert!(self.grantees.insert(token, *session).is_none(), "token {token} was given twice");
        self.promises.acquire_ends(moment.now, message, Some(token));
        if let Some(old) = terms.upgrades {
            self.first_tokens.insert(token, self.first_token(old));
        }
        for (index, (name, mode)) in locks.iter().enumerate() {
            let share = Share::new(*mode, slots.get(index).map_or(&[], Vec::as_slice));
            let (count, take) = terms.slots_of(index).map_or((0, 0), |slots| (slots.count, slots.take));
            assert!(
                share.slots >> count == 0 && share.slots.count_ones() == u32::from(take),
                "{share:?} was not asked for"
            );
            self.check_grant(moment, name, share, terms.upgrades.unwrap_or(token));
            if !terms.at_least.is_zero() {
                let stored = moment.stored.timed.get(&(token, name.clone()));
                assert!(
                    stored.is_some() || !self.is_durable,
                    "a minimum hold was granted before it was stored"
                );
                // A server's clock may run fast.
                let length = terms.at_least.as_micros() as Micros * 9 / 10;
                let until = moment.now + length;
                let until_by_date = stored.map_or(until, |record| record.written.micros + length);
                let acquire = (*session, *request);
                self.promises.minimums.push(Minimum {
                    name: name.clone(),
                    share,
                    token,
                    acquire,
                    until,
                    until_by_date,
                });
            }
        }
    }

    fn check_grant(&mut self, moment: Moment<'_>, name: &Name, share: Share, token: Token) {
        self.check_unclaimed(moment, name, share, token);
        self.promises.minimums.retain(|minimum| minimum.until > moment.now);
        let ended_below =
            self.forgotten_below.max(self.histories.get(name).map_or(Token(0), |it| it.broken_below));
        let is_in_the_way =
            |it: &&Minimum| it.name == *name && it.token >= ended_below && it.share.conflicts_with(share);
        let is_binding = |it: &&Minimum| {
            !self.sessions_with_files.contains(&it.acquire.0) || self.used_tokens.contains(&it.token)
        };
        let cut_short = self.promises.minimums.iter().filter(is_binding).find(is_in_the_way);
        assert!(cut_short.is_none(), "token {token} was granted at {} against {cut_short:?}", moment.now);
    }

    /// A program starts to work under a lock, as a store that checks tokens would see it.
    pub fn claim(&mut self, moment: Moment<'_>, claim: Claim) {
        let Claim { ref name, share, token, .. } = claim;
        self.used_tokens.insert(token);
        if !self.is_void(name, token, claim.leased) {
            self.check_unclaimed(moment, name, share, token);
            let history = self.histories.entry(name.clone()).or_default();
            let lowest = if share.is_exclusive() { history.used } else { history.used_exclusively };
            assert!(token >= lowest, "tokens went backwards: {claim:?} comes after {lowest}");
            history.used = history.used.max(token);
            for (slot, used) in history.used_in_slot.iter_mut().enumerate() {
                if share.slots & 1 << slot != 0 {
                    assert!(
                        token > std::mem::replace(used, token),
                        "slot {slot}'s token went back: {claim:?}"
                    );
                }
            }
            if share.is_exclusive() {
                history.used_exclusively = token;
            }
        }
        self.claims.push(claim);
    }

    fn check_unclaimed(&self, moment: Moment<'_>, name: &Name, share: Share, token: Token) {
        let rival = self
            .standing_claims(moment, name)
            .find(|claim| claim.token != token && claim.share.conflicts_with(share));
        assert!(
            rival.is_none(),
            "token {token} was granted before a flush or news of a loss, against {rival:?}"
        );
    }

    /// A paused process cannot be told in time; its own token check must save it.
    fn standing_claims(&self, moment: Moment<'_>, name: &Name) -> impl Iterator<Item = &Claim> {
        self.claims.iter().filter(move |claim| {
            claim.name == *name
                && claim.until > moment.now
                && !(claim.leased && moment.hosts[claim.pid].paused_until + 1 >= moment.now)
                && !self.is_void(name, claim.token, claim.leased)
        })
    }
}

impl History {
    /// Once a break has returned, no work begins under the grants that it ended.
    fn ended_below(&mut self, below: Token) {
        (self.used, self.used_exclusively) = (self.used.max(below), self.used_exclusively.max(below));
    }
}
