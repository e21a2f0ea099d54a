//! The state store in etcd, which also chooses the one server that may serve.
//!
//! Every write replaces the leader key, and only if that still holds the value last seen. A write
//! that timed out thus lands before the next one or never, and a deposed server writes nothing.
//! Each success lets its writer serve for a [`TENURE`] from when it was sent. A standby takes over
//! once it has seen one value stand for longer than that.
//!
//! etcd's leases are not used: they end up to 500 ms late, start again at each etcd election, and
//! in some versions are revoked while live or renewed when revoked.

mod election;
mod layout;
mod members;
mod settings;

use std::thread::sleep;
use std::time::Duration;

use etcd_client::{Compare, CompareOp, GetOptions, Txn, TxnOp};

use self::election::{Candidate, Leader, TENURE, Verdict};
use self::layout::Layout;
use self::members::Members;
pub use self::settings::Settings;
use super::writer::Authority;
use super::{Change, Snapshot, Store};
use crate::sys::{self, Time};
use crate::{Error, ErrorKind, Result};

/// Leaves most of a tenure for etcd to elect a leader of its own, which takes a second or two.
const RENEWAL_INTERVAL: Duration = Duration::from_millis(500);
/// How often a standby reads the leader key, and so the most that it adds to a hand-over.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Keys in one read of the state.
const PAGE_KEYS: i64 = 1_000;
/// About a day of renewals. An etcd that has dropped none of that many may never drop any.
const LONG_HISTORY: i64 = 200_000;
const HISTORY_CHECK_INTERVAL: Duration = Duration::from_secs(3600);

/// This server's last write that is known to have landed.
struct Tenure {
    leader: Leader,
    sent: Time,
    revision: i64,
}

pub struct Etcd {
    members: Members,
    layout: Layout,
    candidate: Candidate,
    authority: Authority,
    tenure: Option<Tenure>,
    history_check_at: Time,
}

impl Etcd {
    /// Checks the settings, but does not wait for etcd. `listening` is the server's own address.
    pub fn open(settings: &Settings, listening: &str, authority: &Authority) -> Result<Self> {
        Ok(Self {
            members: Members::new(&settings.urls, settings.tls.clone())?,
            layout: Layout::new(&settings.prefix),
            candidate: Candidate::new(sys::random_u64(), settings.advertised(listening)?),
            authority: authority.clone(),
            tenure: None,
            history_check_at: Time::ZERO,
        })
    }

    /// Returns the value that this server may replace, once no server can be serving under it.
    fn stand_by(&mut self) -> Result<Option<Leader>> {
        let mut pointer = None;
        while !self.authority.is_stopping() {
            let read = Txn::new().and_then([TxnOp::get(self.layout.leader_key(), None)]);
            let answer = self.members.ask(&read, Time::now() + TENURE)?;
            let leader =
                answer.found.first().map(|entry| layout::decode(entry.key(), entry.value())).transpose()?;
            match self.candidate.observe(Time::now(), leader.as_ref()) {
                Verdict::TakeOver => {
                    if let Some(Leader { address, resigned, .. }) =
                        leader.as_ref().filter(|last| !self.candidate.is_own(last))
                    {
                        log::info!(
                            "{address:?} has {}",
                            if *resigned { "handed over" } else { "gone silent" }
                        );
                    }
                    return Ok(leader);
                }
                Verdict::Wait => {}
                Verdict::WentBack => return Err(went_back()),
            }
            let address = leader.map(|leader| leader.address);
            if address != pointer {
                address.iter().for_each(|address| log::info!("standing by for {address:?}"));
                self.authority.point_to(address.clone());
                pointer = address;
            }
            sleep(POLL_INTERVAL);
        }
        Err(ErrorKind::Cancelled.into())
    }

    /// Writes `next` and `operations` together, if the leader key still holds `last`.
    fn replace(
        &mut self,
        last: Option<&Leader>,
        next: Leader,
        mut operations: Vec<TxnOp>,
        deadline: Time,
    ) -> Result<()> {
        let (key, value) = (self.layout.leader_key(), layout::encode(&next));
        let guard = match last {
            Some(last) => Compare::value(&*key, CompareOp::Equal, layout::encode(last)),
            None => Compare::version(&*key, CompareOp::Equal, 0),
        };
        operations.push(TxnOp::put(&*key, &*value, None));
        let write = Txn::new().when([guard]).and_then(operations).or_else([TxnOp::get(key, None)]);
        let sent = Time::now();
        let answer = self.members.ask(&write, deadline)?;
        // The guard also fails when an earlier copy of this very write has landed.
        if !answer.succeeded && answer.found.first().is_none_or(|entry| entry.value() != value) {
            self.authority.serve_until(Time::ZERO);
            return Err(ErrorKind::Standby.because("the leader key in etcd was changed by another"));
        }
        self.candidate.wrote(&next);
        self.tenure = Some(Tenure { leader: next, sent, revision: answer.revision });
        Ok(())
    }

    /// Keeps trying while the tenure lasts, so an error is the end of the term.
    fn extend_tenure(&mut self, operations: Vec<TxnOp>, resigned: bool) -> Result<()> {
        let running = self.tenure.take().filter(|tenure| Time::now() < tenure.sent + TENURE);
        let Tenure { leader, sent, .. } = running.ok_or_else(term_over)?;
        let next = Leader { resigned, ..leader.renewed(sys::random_u64()) };
        self.replace(Some(&leader), next, operations, sent + TENURE)
    }

    fn commit(&mut self, operations: Vec<TxnOp>) -> Result<()> {
        self.extend_tenure(operations, false)?;
        self.authority.serve_until(self.tenure()?.sent + TENURE);
        Ok(())
    }

    fn tenure(&self) -> Result<&Tenure> {
        self.tenure.as_ref().ok_or_else(term_over)
    }

    /// Each page is read at a revision when this server led, and it writes no state meanwhile.
    fn load(&mut self) -> Result<Snapshot> {
        let mut snapshot = Snapshot::default();
        let (mut from, end) = self.layout.state_range();
        loop {
            if self.renewal_due() <= Time::now() {
                self.extend_tenure(Vec::new(), false)?;
            }
            let &Tenure { sent, revision, .. } = self.tenure()?;
            let range = GetOptions::new().with_range(&*end).with_limit(PAGE_KEYS).with_revision(revision);
            let page =
                self.members.ask(&Txn::new().and_then([TxnOp::get(from, Some(range))]), sent + TENURE)?;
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
    fn check_history(&mut self, revision: i64) {
        if revision < LONG_HISTORY || Time::now() < self.history_check_at {
            return;
        }
        self.history_check_at = Time::now() + HISTORY_CHECK_INTERVAL;
        let oldest = TxnOp::get(self.layout.leader_key(), Some(GetOptions::new().with_revision(1)));
        if self.members.ask(&Txn::new().and_then([oldest]), Time::now() + POLL_INTERVAL).is_ok() {
            log::warn!(
                "etcd has kept all its {revision} revisions and will fill up; start it with --auto-compaction-retention=1h"
            );
        }
    }
}

impl Store for Etcd {
    fn begin_term(&mut self, authority: &Authority) -> Result<Snapshot> {
        let vacated = self.stand_by();
        authority.point_to(None);
        let last = vacated?;
        let claim = self.candidate.claim(last.as_ref(), sys::random_u64());
        let epoch = claim.epoch;
        self.replace(last.as_ref(), claim, Vec::new(), Time::now() + TENURE)?;
        let snapshot = self.load()?;
        log::info!("this server is now the active one, in epoch {epoch}");
        authority.serve_until(self.tenure()?.sent + TENURE);
        Ok(snapshot)
    }

    fn write(&mut self, changes: &[Change]) -> Result<()> {
        self.layout.transactions(changes).into_iter().try_for_each(|edits| {
            let operations = edits.into_iter().map(|(key, value)| match value {
                Some(value) => TxnOp::put(key, value, None),
                None => TxnOp::delete(key, None),
            });
            self.commit(operations.collect())
        })
    }

    fn renewal_due(&self) -> Time {
        self.tenure.as_ref().map_or(Time::NEVER, |tenure| tenure.sent + RENEWAL_INTERVAL)
    }

    fn renew(&mut self) -> Result<()> {
        self.commit(Vec::new())?;
        self.check_history(self.tenure()?.revision);
        Ok(())
    }

    fn end_term(&mut self) {
        if self.tenure.is_some()
            && let Err(error) = self.extend_tenure(Vec::new(), true)
        {
            log::warn!("cannot hand over at once: {error}");
        }
        self.tenure = None;
    }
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
