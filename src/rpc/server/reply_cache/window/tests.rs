use std::collections::{BTreeMap, BTreeSet};

use proptest::prelude::*;

use super::*;
use crate::rpc::server::reply_cache::Body;

fn reply_to(xid: u32) -> SavedReply {
    SavedReply::new(0, Body::from_slice(&xid.to_be_bytes()))
}

#[test]
fn a_full_window_drops_its_oldest_reply_and_spares_a_long_call() {
    let mut window = Window::default();
    assert_eq!(window.check_and_record(Xid(1), Xid(0), drop), CallVerdict::New);
    let last = MAX_SAVED_PER_WINDOW as u32 + 10;
    for xid in 2..=last {
        assert_eq!(window.check_and_record(Xid(xid), Xid(0), drop), CallVerdict::New);
        window.save(Xid(xid), reply_to(xid), drop).unwrap();
        if xid == last - 5 {
            assert_eq!(window.check_and_record(Xid(1), Xid(0), drop), CallVerdict::InProgress);
            window.save(Xid(1), reply_to(1), drop).unwrap();
        }
    }
    assert_eq!(window.calls().len(), MAX_SAVED_PER_WINDOW);
    assert_eq!(window.check_and_record(Xid(1), Xid(0), drop), CallVerdict::Done(&reply_to(1)));
    assert_eq!(window.check_and_record(Xid(2), Xid(0), drop), CallVerdict::Forgotten);
    assert_eq!(window.check_and_record(Xid(last), Xid(0), drop), CallVerdict::Done(&reply_to(last)));
}

#[test]
fn a_window_full_of_running_calls_refuses_one_more_for_good() {
    let (mut window, most) = (Window::default(), (MAX_CALLS_PER_CLIENT + MAX_SAVED_PER_WINDOW) as u32);
    assert!((1..=most).all(|xid| window.check_and_record(Xid(xid), Xid(0), drop) == CallVerdict::New));
    assert_eq!(window.check_and_record(Xid(most + 1), Xid(0), drop), CallVerdict::Forgotten);
    assert_eq!(window.check_and_record(Xid(most + 1), Xid(9), drop), CallVerdict::Forgotten);
    assert_eq!(window.check_and_record(Xid(most + 2), Xid(9), drop), CallVerdict::New);
}

proptest! {
    #![proptest_config(crate::rpc::seeded())]

    #[test]
    fn the_verdict_follows_from_the_history(steps in prop::collection::vec((0..8, 1..24u32, 1..24u32), 0..80)) {
        let mut window = Window::default();
        // For each xid the window should know, whether it is done.
        let mut known = BTreeMap::new();
        let (mut ran, mut floor) = (BTreeSet::new(), 0);
        for (action, xid, lag) in steps {
            match action {
                0 => {
                    prop_assert_eq!(window.forget(Xid(xid)).is_some(), known.remove(&xid).is_some());
                    floor = floor.max(xid);
                }
                1..4 => {
                    let running = known.get_mut(&xid).is_some_and(|done| !std::mem::replace(done, true));
                    prop_assert_eq!(window.save(Xid(xid), reply_to(xid), drop).is_some(), running);
                }
                _ => {
                    let (xid_rep, saved) = (xid.saturating_sub(lag), reply_to(xid));
                    floor = floor.max(xid_rep);
                    known.retain(|&xid, _| xid > xid_rep);
                    let expected = match known.get(&xid) {
                        Some(true) => CallVerdict::Done(&saved),
                        Some(false) => CallVerdict::InProgress,
                        None if xid <= floor => CallVerdict::Forgotten,
                        None => CallVerdict::New,
                    };
                    prop_assert_eq!(&window.check_and_record(Xid(xid), Xid(xid_rep), drop), &expected);
                    if expected == CallVerdict::New {
                        prop_assert!(ran.insert(xid), "xid {} ran twice", xid);
                        known.insert(xid, false);
                    }
                }
            }
            prop_assert_eq!(window.saved as usize, known.values().filter(|&&done| done).count());
        }
    }
}
