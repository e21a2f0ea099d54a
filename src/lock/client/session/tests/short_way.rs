//! Kept locks that are used without the session.

use std::sync::Arc;

use super::*;

/// Lock 7 has been taken the short way.
fn taken() -> (Script, Arc<LockRecords>) {
    let mut script = Script::holding(true);
    let table = script.session.holds().records().clone();
    assert_eq!(take(&table, 0), None);
    script.release(7);
    assert_eq!(take(&table, 0), Some(Token(10)));
    (script, table)
}

fn at(millis: u64) -> impl records::Clock {
    move |_: &mut _| Time::ZERO + Duration::from_millis(millis)
}

fn take(table: &LockRecords, millis: u64) -> Option<Token> {
    table.take(Lookup::Id(7), Mode::Exclusive, Some(WAITING), at(millis))
}

fn put_back(table: &LockRecords, token: Option<Token>, millis: u64) -> bool {
    table.put_back((&Name::from("7")).into(), Asker { token, ..OWN }, at(millis))
}

#[test]
fn a_kept_lock_serves_one_user_with_its_token_until_the_lease_ends() {
    let (_script, table) = taken();
    assert_eq!(take(&table, 0), None);
    assert_eq!(table.check(Lookup::Id(7), OWN, at(0)), Some(Token(10)));
    assert!(!put_back(&table, Some(Token(9)), 0) && !put_back(&table, None, 800));
    assert!(put_back(&table, None, 799) && !put_back(&table, None, 799));
    assert_eq!(table.check(Lookup::Id(7), OWN, at(0)), None);
    assert_eq!(take(&table, 800), None);
    assert_eq!(take(&table, 799), Some(Token(10)));
}

#[test]
fn a_recall_waits_for_the_user_of_a_kept_lock() {
    let (mut script, table) = taken();
    script.recall(Token(10), false);
    script.answer(|call| matches!(call, Message::Busy { .. }), ());
    assert!(script.told().is_empty() && !put_back(&table, None, 0));
    script.release(7);
    script.answer(is_release, ());
    assert_eq!(take(&table, 0), None);
}

#[test]
fn a_thread_that_waits_for_a_kept_lock_gets_it_at_its_release() {
    let (mut script, table) = taken();
    assert!(script.acquire(7).is_ok() && script.told().is_empty());
    assert!(!put_back(&table, None, 0));
    script.release(7);
    assert_eq!(script.told(), ["Token(10)"]);
}

#[test]
fn the_user_of_a_kept_lock_hears_of_its_loss() {
    for broken in [false, true] {
        let (mut script, table) = taken();
        if broken {
            script.recall(Token(10), true);
        } else {
            script.tick_at(800);
        }
        assert_eq!(script.told(), ["lost 7"]);
        assert!(!put_back(&table, None, 0));
        let release = script.run(|session, now| session.release(now, &[7.into()], OWN, CALLER));
        assert_eq!(release.unwrap().loss.map(|error| error.kind()), Some(ErrorKind::Lost));
    }
}
