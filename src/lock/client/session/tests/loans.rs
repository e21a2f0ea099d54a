//! Cached locks that are used from the shelf.

use std::sync::Arc;

use super::*;

/// Lock 7 is in use from the shelf.
fn borrowed() -> (Script, Arc<Shelf>) {
    let mut script = Script::holding(true);
    let shelf = script.session.shelf().unwrap();
    assert_eq!(reuse(&shelf, 0), None);
    script.release(7);
    assert_eq!(reuse(&shelf, 0), Some(10));
    (script, shelf)
}

fn reuse(shelf: &Shelf, millis: u64) -> Option<Token> {
    shelf.reuse(7.into(), Mode::Exclusive, Some(THREAD), |_| Time::ZERO + Duration::from_millis(millis))
}

fn put_back(shelf: &Shelf, token: Option<Token>, millis: u64) -> bool {
    shelf.put_back((&Name::from("7")).into(), token, |_| Time::ZERO + Duration::from_millis(millis)).is_some()
}

#[test]
fn a_loan_serves_one_user_with_its_token_until_the_lease_ends() {
    let (_script, shelf) = borrowed();
    assert_eq!(reuse(&shelf, 0), None);
    assert_eq!(shelf.token(7.into(), None, || Time::ZERO), Some(10));
    assert!(!put_back(&shelf, Some(9), 0) && !put_back(&shelf, None, 800));
    assert!(put_back(&shelf, None, 799) && !put_back(&shelf, None, 799));
    assert_eq!(shelf.token(7.into(), None, || Time::ZERO), None);
    assert_eq!(reuse(&shelf, 800), None);
}

#[test]
fn a_recall_waits_for_the_user_of_a_loan() {
    let (mut script, shelf) = borrowed();
    script.recall(10, false);
    script.answer(|call| matches!(call, Message::Busy { .. }), ());
    assert!(script.told().is_empty() && !put_back(&shelf, None, 0));
    script.release(7);
    script.answer(is_release, ());
    assert_eq!(reuse(&shelf, 0), None);
}

#[test]
fn a_thread_that_waits_for_a_loan_gets_it_at_its_release() {
    let (mut script, shelf) = borrowed();
    assert!(matches!(script.acquire(7), Ok(Acquired::Later(_))));
    assert!(!put_back(&shelf, None, 0));
    script.release(7);
    assert_eq!(script.told(), ["Token(10)"]);
}

#[test]
fn the_user_of_a_loan_hears_of_its_loss() {
    for broken in [false, true] {
        let (mut script, shelf) = borrowed();
        if broken {
            script.recall(10, true);
        } else {
            script.tick_at(800);
        }
        assert_eq!(script.told(), ["lost 7"]);
        assert!(!put_back(&shelf, None, 0));
        let release = script.run(|session, now| session.release(now, &[7.into()], None, THREAD));
        assert_eq!(release.unwrap().lost, Some(7.into()));
    }
}
