//! Drives the election, and reads and writes the state, over a real etcd.

use std::thread::sleep;
use std::time::Duration;

use etcd_client::{Compare, CompareOp, GetOptions, Txn, TxnOp};

use super::election::{Election, GuardedWrite, LeaderValue, StandbyStep, TENURE, WriteAnswer};
use super::layout::{self, Layout};
use super::members::{Members, TxnAnswer};
use super::settings::EtcdSettings;
use crate::lock::server::store::batch::Batch;
use crate::lock::server::store::link::{Reporter, StoreEvent};
use crate::lock::server::store::state::Snapshot;
use crate::lock::server::store::writer::Store;
use crate::sys::{self, Time, log_later};
use crate::{Error, ErrorKind, Result};

/// How often a standby reads the leader key, and so the most that it adds to a hand-over.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Keys in one read of the state.
const PAGE_KEYS: i64 = 1_000;
/// About a day of renewals. An etcd that has dropped none of that many may never drop any.
const LONG_HISTORY: i64 = 200_000;
const HISTORY_CHECK_INTERVAL: Duration = Duration::from_secs(3600);

pub struct Etcd {
    members: Members,
    layout: Layout,
    election: Election,
    reporter: Reporter,
    /// One at which the leader key held this server's last write.
    revision: i64,
    history_check_at: Time,
}

impl Etcd {
    /// Checks the settings, but does not wait for etcd. `listening` is the server's own address.
    pub fn open(settings: &EtcdSettings, listening: &str, reporter: &Reporter) -> Result<Self> {
        Ok(Self {
            members: settings.members()?,
            layout: settings.layout(),
            election: Election::new(sys::random_u64(), settings.advertised(listening)?, TENURE),
            reporter: reporter.clone(),
            revision: 0,
            history_check_at: Time::ZERO,
        })
    }

    /// Returns the write that takes over, once no server can be serving.
    fn stand_by(&mut self) -> Result<GuardedWrite> {
        let (mut active, mut first_sequence, mut is_working) = (None, None, false);
        while !self.reporter.is_stopping() {
            let read = Txn::new().and_then([TxnOp::get(self.layout.leader_key(), None)]);
            let leader = leader_in(&self.members.ask(&read, Time::now() + TENURE)?)?;
            match self.election.observe(Time::now(), leader.as_ref(), sys::random_u64()) {
                StandbyStep::TakeOver(write) => return Ok(write),
                StandbyStep::Wait => {}
                StandbyStep::WentBack => return Err(went_back()),
            }
            // A read proves too little, since a full etcd allows those. Another server's write does.
            let sequence = leader.as_ref().map(|leader| leader.sequence);
            if !is_working && *first_sequence.get_or_insert(sequence) != sequence {
                is_working = true;
                self.reporter.report(StoreEvent::StandingBy(Ok(())));
            }
            let address = leader.map(|leader| leader.address);
            if address != active {
                if let Some(address) = &address {
                    log_later!(Info, "standing by for {address:?}");
                }
                self.reporter.report(StoreEvent::Leader(address.clone()));
                active = address;
            }
            sleep(POLL_INTERVAL);
        }
        Err(ErrorKind::Cancelled.into())
    }

    /// Keeps trying until the write's deadline, so an error is the end of the term.
    fn send(&mut self, write: GuardedWrite, mut operations: Vec<TxnOp>) -> Result<()> {
        let key = self.layout.leader_key();
        let guard = match &write.expected {
            Some(expected) => Compare::value(&*key, CompareOp::Equal, layout::encode(expected)),
            None => Compare::version(&*key, CompareOp::Equal, 0),
        };
        operations.push(TxnOp::put(&*key, layout::encode(&write.next), None));
        let txn = Txn::new().when([guard]).and_then(operations).or_else([TxnOp::get(key, None)]);
        let answer = self.members.ask(&txn, write.deadline)?;
        self.revision = answer.revision;
        let answer = if answer.succeeded {
            WriteAnswer::Applied
        } else {
            WriteAnswer::GuardFailed(leader_in(&answer).unwrap_or_default())
        };
        if !self.election.conclude(write, answer) {
            self.reporter.report(StoreEvent::ServeUntil(Time::ZERO));
            return Err(ErrorKind::Standby.because("the leader key in etcd was changed by another"));
        }
        Ok(())
    }

    fn extend_tenure(&mut self, operations: Vec<TxnOp>) -> Result<()> {
        let write = self.election.renew(Time::now(), sys::random_u64());
        self.send(write.ok_or_else(term_over)?, operations)
    }

    fn commit(&mut self, operations: Vec<TxnOp>) -> Result<()> {
        self.extend_tenure(operations)?;
        self.reporter.report(StoreEvent::ServeUntil(self.election.serve_until()));
        Ok(())
    }

    /// Each page is read at a revision when this server led, and it writes no state meanwhile.
    fn load(&mut self) -> Result<Snapshot> {
        let mut snapshot = Snapshot::default();
        let (mut from, end) = self.layout.state_range();
        loop {
            if self.election.renewal_due() <= Time::now() {
                self.extend_tenure(Vec::new())?;
            }
            let range =
                GetOptions::new().with_range(&*end).with_limit(PAGE_KEYS).with_revision(self.revision);
            let read = Txn::new().and_then([TxnOp::get(from, Some(range))]);
            let page = self.members.ask(&read, self.election.serve_until())?;
            for entry in &page.found {
                snapshot.apply(&self.layout.change_from(entry.key(), entry.value())?);
            }
            match page.found.last() {
                Some(last) if page.more => from = [last.key(), b"\0"].concat(),
                _ => return Ok(snapshot),
            }
        }
    }

    /// By default etcd keeps every revision until it is full, and then refuses all writes.
    fn check_history(&mut self) {
        let revision = self.revision;
        if revision < LONG_HISTORY || Time::now() < self.history_check_at {
            return;
        }
        self.history_check_at = Time::now() + HISTORY_CHECK_INTERVAL;
        let oldest = TxnOp::get(self.layout.leader_key(), Some(GetOptions::new().with_revision(1)));
        if self.members.ask_once(&Txn::new().and_then([oldest]), POLL_INTERVAL) {
            log_later!(
                Warn,
                "etcd has kept all its {revision} revisions and will fill up; start it with --auto-compaction-retention=1h"
            );
        }
    }
}

impl Store for Etcd {
    fn begin_term(&mut self) -> Result<Snapshot> {
        let vacated = self.stand_by();
        self.reporter.report(StoreEvent::Leader(None));
        let write = vacated?;
        let (last, epoch) = (write.expected.clone(), write.next.epoch);
        self.send(write, Vec::new())?;
        let snapshot = self.load()?;
        if let Some(last) = last.filter(|last| !self.election.is_own(last)) {
            let how = if last.resigned { "handed over" } else { "gone silent" };
            log_later!(Info, "{:?} has {how}", last.address);
        }
        log_later!(Info, "this server is now the active one, in epoch {epoch}");
        Ok(snapshot)
    }

    fn serve_until(&self) -> Time {
        self.election.serve_until()
    }

    fn write(&mut self, batch: &Batch) -> Result<()> {
        for edits in self.layout.transactions(batch.changes()) {
            let operations = edits.into_iter().map(|(key, value)| match value {
                Some(value) => TxnOp::put(key, value, None),
                None => TxnOp::delete(key, None),
            });
            self.commit(operations.collect())?;
        }
        Ok(())
    }

    fn renewal_due(&self) -> Time {
        self.election.renewal_due()
    }

    fn renew(&mut self) -> Result<()> {
        self.commit(Vec::new())?;
        self.check_history();
        Ok(())
    }

    fn end_term(&mut self) -> Result<()> {
        match self.election.resign(Time::now(), sys::random_u64()) {
            Some(write) => self.send(write, Vec::new()),
            None => Ok(()),
        }
    }
}

fn leader_in(answer: &TxnAnswer) -> Result<Option<LeaderValue>> {
    answer.found.first().map(|entry| layout::decode(entry.key(), entry.value())).transpose()
}

fn term_over() -> Error {
    ErrorKind::Standby.because("this server is no longer the active one")
}

fn went_back() -> Error {
    ErrorKind::Store.because(
        "etcd holds older state than this server has seen, as after a restore from a backup; stop every \
         lock server, and start them again once every client has stopped or outlived its lease",
    )
}
