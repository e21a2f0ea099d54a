//! The store's thread, over a store whose every write the test decides.

use crossbeam::channel::{Receiver, Sender, unbounded};

use super::super::link::ChangeQueue;
use super::super::state::Change;
use super::*;
use crate::lock::protocol::messages::SessionId;
use crate::lock::protocol::name::Token;

const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
enum Outcome {
    Succeed,
    Fail,
    Panic,
}

struct Scripted {
    attempts: Sender<Vec<Change>>,
    outcomes: Receiver<Outcome>,
}

impl Store for Scripted {
    fn begin_term(&mut self) -> Result<Snapshot> {
        Ok(Snapshot::default())
    }

    fn write(&mut self, batch: &Batch) -> Result<()> {
        self.attempts.send(batch.changes().cloned().collect()).unwrap();
        match self.outcomes.recv().unwrap() {
            Outcome::Succeed => Ok(()),
            Outcome::Fail => Err(ErrorKind::Store.because("the disk is full")),
            Outcome::Panic => panic!("injected panic"),
        }
    }
}

struct Rig {
    queue: ChangeQueue,
    attempts: Receiver<Vec<Change>>,
    outcomes: Sender<Outcome>,
    events: Receiver<StoreEvent>,
    reporter: Reporter,
    thread: JoinHandle<()>,
}

impl Rig {
    fn start() -> Self {
        let ((attempt, attempts), (outcomes, outcome)) = (unbounded(), unbounded());
        let (reporter, events) = Reporter::new(|| {});
        let store = Box::new(Scripted { attempts: attempt, outcomes: outcome });
        let thread = start(store, &reporter).unwrap();
        assert!(matches!(events.try_recv(), Ok(StoreEvent::ServeUntil(Time::NEVER))));
        let Ok(StoreEvent::TermBegan(Some((_, queue)))) = events.try_recv() else { panic!("no term began") };
        Self { queue, attempts, outcomes, events, reporter, thread }
    }

    fn attempt(&self) -> Vec<Change> {
        self.attempts.recv_timeout(PATIENCE).unwrap()
    }

    fn decide(&self, outcome: Outcome) -> StoreEvent {
        self.outcomes.send(outcome).unwrap();
        self.events.recv_timeout(PATIENCE).unwrap()
    }

    fn stop(self) {
        self.reporter.stop();
        drop(self.queue);
        self.thread.join().unwrap();
    }
}

#[test]
fn each_kind_of_change_is_stored_after_a_failure_or_a_panic() {
    let changes = [
        Change::TokenCeiling(Token(9)),
        Change::PutSession(SessionId(1), Box::default()),
        Change::EndSession(SessionId(1)),
        Change::Pin("a".into()),
        Change::Unpin("a".into()),
    ];
    let rig = Rig::start();
    for change in &changes {
        rig.queue.push(change.clone());
        for outcome in [Outcome::Fail, Outcome::Panic] {
            assert_eq!(rig.attempt(), std::slice::from_ref(change));
            assert!(
                matches!(rig.decide(outcome), StoreEvent::Wrote(Err(error)) if error.kind() == ErrorKind::Store)
            );
        }
        assert_eq!(rig.attempt(), std::slice::from_ref(change));
        assert!(matches!(rig.decide(Outcome::Succeed), StoreEvent::Wrote(Ok(1))));
    }
    rig.stop();
}

#[test]
fn a_retry_takes_in_later_changes_and_counts_them_all() {
    let rig = Rig::start();
    rig.queue.push(Change::PutSession(SessionId(1), Box::default()));
    rig.attempt();
    rig.queue.push(Change::EndSession(SessionId(1)));
    rig.queue.push(Change::TokenCeiling(Token(9)));
    rig.decide(Outcome::Fail);
    assert_eq!(rig.attempt(), [Change::TokenCeiling(Token(9)), Change::EndSession(SessionId(1))]);
    assert!(matches!(rig.decide(Outcome::Succeed), StoreEvent::Wrote(Ok(3))));
    rig.stop();
}

#[test]
fn the_last_changes_are_written_at_a_stop_and_a_failing_store_does_not_prevent_it() {
    for outcome in [Outcome::Succeed, Outcome::Fail] {
        let rig = Rig::start();
        let attempts = rig.attempts.clone();
        rig.outcomes.send(outcome).unwrap();
        rig.queue.push(Change::EndSession(SessionId(1)));
        rig.stop();
        assert_eq!(attempts.try_recv().unwrap(), [Change::EndSession(SessionId(1))]);
    }
}
