//! The safety rules, judged from what servers answer and what programs are told.

use super::coverage::Path;
use super::env::{Env, Micros, Pid};
use crate::Map;
use crate::lock::protocol::messages::{Message, NOENT, OK};
use crate::lock::protocol::name::{Mode, Name, Token};
use crate::lock::server::manager::Outcome;
use crate::rpc::protocol::wire::{Nonce, Xid};
use crate::rpc::server::reply_cache::{CallId, Caller};

/// A program counts on a grant: it is using the lock, or has yet to flush.
#[derive(Clone, Debug)]
pub struct Claim {
    pub pid: Pid,
    pub name: Name,
    pub mode: Mode,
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
    /// Holders without a lease are not consulted when an operator breaks these.
    broken_below: Token,
}

#[derive(Default)]
pub struct Oracle {
    pub claims: Vec<Claim>,
    executed: Vec<bool>,
    /// No later grant may have a lower one.
    next_token: Token,
    first_token_of_term: Token,
    /// Granted by a server that then restarted without a store.
    forgotten_below: Token,
    histories: Map<Name, History>,
    classic_tokens: Map<(Nonce, Xid), Token>,
    /// By `clt` and lock id: the last grant, and how many releases are still to come.
    classic_holds: Map<(u32, u64), (Token, u32)>,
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
                self.classic_holds.entry((*clt, *lid)).and_modify(|(_, owed)| *owed = owed.saturating_sub(1));
            }
            _ => {}
        }
    }

    pub fn term_began(&mut self, durable: bool) {
        self.first_token_of_term = self.next_token;
        if !durable {
            self.forgotten_below = self.next_token;
        }
    }

    pub fn classic_token(&self, nonce: Nonce, xid: Xid) -> Token {
        self.classic_tokens[&(nonce, xid)]
    }

    /// Whether the service promises nothing about this grant.
    pub fn is_void(&self, name: &Name, token: Token, leased: bool) -> bool {
        token < self.forgotten_below
            || (!leased && self.histories.get(name).is_some_and(|history| token < history.broken_below))
    }

    pub fn drop_claim(&mut self, pid: Pid, name: &Name, token: Token) {
        self.claims.retain(|claim| (claim.pid, claim.token, &claim.name) != (pid, token, name));
    }

    pub fn forget_process(&mut self, pid: Pid) {
        self.claims.retain(|claim| claim.pid != pid);
    }

    fn grant_classic(&mut self, call: CallId, clt: u32, lid: u64) -> Token {
        let (last, owed) = self.classic_holds.get(&(clt, lid)).copied().unwrap_or_default();
        // The lab's release names no grant, so that of a broken one can free the same client's next.
        let token = if owed > 0 && self.is_void(&lid.into(), last, false) { last } else { self.next_token };
        self.classic_holds.insert((clt, lid), (token, owed + 1));
        let Caller::Client(nonce) = call.caller else { unreachable!("every client has a nonce") };
        self.classic_tokens.insert((nonce, call.xid), token);
        self.next_token += 1;
        self.next_token - 1
    }
}

impl Env {
    pub fn server_answers(&mut self, call: CallId, message: &Message, status: i32, result: &Outcome) {
        match (message, status, result) {
            (Message::Acquire { locks, .. }, OK, Outcome::Granted(granted)) => {
                let token = granted.token;
                assert!(token >= self.oracle.next_token, "token {token} is not above all before it");
                self.oracle.next_token = token + 1;
                self.coverage.reach(Path::Grant);
                self.coverage.reach_if(locks.len() > 1, Path::SeveralLocksGranted);
                locks.iter().for_each(|(name, mode)| self.check_unclaimed(name, *mode, token));
            }
            (&Message::ClassicAcquire { clt, lid }, OK, _) => {
                let token = self.oracle.grant_classic(call, clt, lid);
                self.coverage.reach(Path::ClassicGrant);
                self.check_unclaimed(&lid.into(), Mode::Exclusive, token);
            }
            (Message::Break { .. }, OK, &Outcome::Number(below)) => self.oracle.next_token = below,
            (Message::Break { name, below: Some(below) }, OK, _) => {
                self.coverage.reach(Path::BreakFinished);
                self.oracle.histories.entry(name.clone()).or_default().ended_below(*below);
                let survivor = self.standing_claims(name).find(|claim| claim.token < *below);
                assert!(survivor.is_none(), "a break left {survivor:?}");
            }
            (Message::Reclaim { claims, .. }, OK, _) => {
                self.coverage.reach_if(!claims.is_empty(), Path::LockReclaimed)
            }
            (Message::Reclaim { .. }, NOENT, _) => self.coverage.reach(Path::ReclaimRefused),
            _ => {}
        }
    }

    /// A program starts to work under a lock, as a store that checks tokens would see it.
    pub fn claim(&mut self, claim: Claim) {
        let Claim { ref name, mode, token, .. } = claim;
        if !self.oracle.is_void(name, token, claim.leased) {
            self.check_unclaimed(name, mode, token);
            let history = self.oracle.histories.entry(name.clone()).or_default();
            let lowest = if mode == Mode::Exclusive { history.used } else { history.used_exclusively };
            assert!(token >= lowest, "tokens went backwards: {claim:?} comes after {lowest}");
            history.used = history.used.max(token);
            if mode == Mode::Exclusive {
                history.used_exclusively = token;
            }
        }
        self.oracle.claims.push(claim);
    }

    fn check_unclaimed(&self, name: &Name, mode: Mode, token: Token) {
        let rival =
            self.standing_claims(name).find(|claim| claim.token != token && claim.mode.conflicts_with(mode));
        assert!(
            rival.is_none(),
            "token {token} was granted before a flush or news of a loss, against {rival:?}"
        );
    }

    /// A paused process cannot be told in time; its own token check must save it.
    fn standing_claims(&self, name: &Name) -> impl Iterator<Item = &Claim> {
        self.oracle.claims.iter().filter(move |claim| {
            claim.name == *name
                && claim.until > self.now
                && !(claim.leased && self.hosts[claim.pid].paused_until + 1 >= self.now)
                && !self.oracle.is_void(name, claim.token, claim.leased)
        })
    }
}

impl History {
    /// Once a break has returned, no work begins under the grants that it ended.
    fn ended_below(&mut self, below: Token) {
        (self.used, self.used_exclusively) = (self.used.max(below), self.used_exclusively.max(below));
    }
}
