use std::collections::BTreeSet;

use proptest::prelude::*;

use super::*;
use crate::rpc::protocol::bind::Extension;

fn bind_result(extended: bool) -> Vec<u8> {
    let mut result = Vec::new();
    5u32.encode(&mut result);
    if extended {
        Extension { version: bind::HIGHEST, clt_nonce: Nonce(1 << 31) }.encode(&mut result);
    }
    result
}

fn bound(extended: bool) -> Calls<u64> {
    let mut calls = Calls::new(Nonce(7));
    let bind = calls.begin(Time::ZERO, 0, wire::BIND, &calls.bind_argument(), Time::NEVER).unwrap();
    calls.send(Time::ZERO, bind);
    calls.finish(bind);
    calls.bound(Answer { status: 0, body: &bind_result(extended) }).unwrap();
    calls
}

fn hold(calls: &mut Calls<u64>, tag: u64) -> Result<Ticket> {
    calls.begin(Time::ZERO, tag, 9, &(), Time::NEVER)
}

/// Begins and sends a call, and returns the header of the reply that answers it too.
fn begin(calls: &mut Calls<u64>, tag: u64) -> (Ticket, RequestHeader, ReplyHeader) {
    let ticket = hold(calls, tag).unwrap();
    let (request, _) = wire::split_frame::<RequestHeader>(calls.send(Time::ZERO, ticket));
    let lane = if calls.is_extended() { request.lane() } else { Lane::FIRST };
    (ticket, request, ReplyHeader { xid: request.xid, lane, status: 0 })
}

#[test]
fn a_late_reply_to_an_earlier_try_at_binding_answers_no_call() {
    let mut calls = Calls::new(Nonce(7));
    // Each try has ended by the next, so the server takes them all to be on its first lane.
    let spare = hold(&mut calls, 0).unwrap();
    let binds = [(); 3].map(|()| {
        let (bind, request, _) = begin(&mut calls, 0);
        calls.finish(bind);
        ReplyHeader { xid: request.xid, lane: request.lane(), status: 0 }
    });
    calls.finish(spare);
    calls.bound(Answer { status: 0, body: &bind_result(true) }).unwrap();
    for _ in binds {
        let (call, ..) = begin(&mut calls, 1);
        assert_eq!(binds.map(|reply| calls.find(&reply)), [None; 3]);
        calls.finish(call);
    }
}

#[test]
fn a_lane_is_retired_before_its_xid_wraps() {
    let mut calls = bound(true);
    calls.lanes[0].xid = Xid(u32::MAX - 2);
    let used = [(); 4].map(|()| {
        let (ticket, _, reply) = begin(&mut calls, 1);
        assert_eq!(calls.find(&reply), Some(ticket));
        calls.finish(ticket);
        (reply.lane.0, reply.xid.0)
    });
    assert_eq!(used, [(0, u32::MAX - 1), (0, u32::MAX), (1, 2), (1, 3)]);
}

#[test]
fn a_classic_client_stops_before_its_xid_wraps() {
    let mut calls = bound(false);
    calls.classic.last = Xid(u32::MAX - 1);
    let (last, ..) = begin(&mut calls, 1);
    calls.finish(last);
    assert_eq!(hold(&mut calls, 2).unwrap_err().kind(), ErrorKind::Limit);
}

#[test]
fn calls_past_the_limit_are_refused_until_one_ends() {
    let mut calls = bound(true);
    let tickets: Vec<_> = (0..MAX_CALLS_PER_CLIENT).map(|_| hold(&mut calls, 1).unwrap()).collect();
    assert_eq!(hold(&mut calls, 2).unwrap_err().kind(), ErrorKind::Limit);
    calls.finish(tickets[77]);
    assert_eq!(hold(&mut calls, 2).unwrap().lane(), tickets[77].lane());
    assert!(calls.get(tickets[77]).is_none());
}

#[test]
fn a_late_copy_of_binds_reply_answers_no_call() {
    let mut calls = bound(true);
    let ticket = hold(&mut calls, 1).unwrap();
    assert_eq!(calls.find(&ReplyHeader { xid: Xid(1), lane: Lane(0), status: 0 }), None);
    calls.send(Time::ZERO, ticket);
    assert_eq!(calls.find(&ReplyHeader { xid: Xid(1), lane: Lane(0), status: 0 }), None);
}

#[test]
fn each_copy_of_a_request_says_how_long_is_left_and_a_call_is_overdue_at_its_deadline() {
    let (mut calls, at) = (bound(true), |millis| Time::ZERO + Duration::from_millis(millis));
    let [late, early] = [900, 300].map(|millis| calls.begin(at(0), 1, 9, &(), at(millis)).unwrap());
    for (now, left) in [(0, 900), (200, 700)] {
        let (request, _) = wire::split_frame::<RequestHeader>(calls.send(at(now), late));
        assert_eq!((request.xid.0, request.time_left()), (2, Some(Duration::from_millis(left + 1))));
    }
    assert_eq!((calls.next_deadline(), calls.overdue(at(299))), (at(300), vec![]));
    assert_eq!((calls.overdue(at(300)), calls.next_deadline()), (vec![early], at(900)));
}

proptest! {
    #![proptest_config(crate::rpc::seeded())]

    #[test]
    fn a_reply_finds_its_own_pending_call_and_no_other(extended: bool, steps: Vec<Option<prop::sample::Index>>) {
        let mut calls = bound(extended);
        let (mut pending, mut ended) = (Vec::<(u64, Ticket, ReplyHeader)>::new(), Vec::new());
        let mut used = BTreeSet::new();
        for (tag, step) in (1..).zip(steps) {
            if let Some(index) = step.filter(|_| !pending.is_empty()) {
                let (tag, ticket, reply) = pending.remove(index.index(pending.len()));
                prop_assert_eq!(calls.finish(ticket), tag);
                ended.push(reply);
            } else {
                let (ticket, request, reply) = begin(&mut calls, tag);
                prop_assert!(used.insert((reply.lane, reply.xid)));
                pending.push((tag, ticket, reply));
                // Nothing that is pending is acknowledged, and everything older is.
                prop_assert!(extended || request.xid_rep.0 + 1 == pending[0].2.xid.0);
            }
            prop_assert!(pending.iter().all(|(_, ticket, reply)| calls.find(reply) == Some(*ticket)));
            prop_assert!(ended.iter().all(|reply| calls.find(reply).is_none()));
            prop_assert!(calls.tickets(&|_| true).iter().eq(pending.iter().map(|(_, ticket, _)| ticket)));
        }
    }
}
