use std::collections::BTreeSet;

use proptest::prelude::*;

use super::*;
use crate::rpc::protocol::bind::Extension;
use crate::rpc::protocol::wire::reply_header;

fn bound(extended: bool) -> Calls {
    let mut result = Vec::new();
    5u32.encode(&mut result);
    if extended {
        Extension { version: bind::HIGHEST, clt_nonce: 1 << 31 }.encode(&mut result);
    }
    let mut calls = Calls::new(7);
    let bind = calls.begin(0, wire::BIND, &calls.bind_argument()).unwrap();
    calls.finish(bind);
    calls.bound(Answer { status: 0, body: &result }).unwrap();
    calls
}

/// Begins a call, and returns the header of the reply that answers it too.
fn begin(calls: &mut Calls, tag: Tag) -> (Ticket, RequestHeader, ReplyHeader) {
    let ticket = calls.begin(tag, 9, &()).unwrap();
    let (request, _) = wire::split_frame::<RequestHeader>(calls.frame(ticket));
    let lane =
        if calls.is_extended() { wire::swap_lane_and_xid_rep(request.xid, request.xid_rep) } else { 0 };
    (ticket, request, reply_header(request.xid, lane, 0))
}

#[test]
fn a_lane_is_retired_before_its_xid_wraps() {
    let mut calls = bound(true);
    calls.lanes[0].xid = Xid::MAX - 2;
    let used = [(); 4].map(|()| {
        let (ticket, _, reply) = begin(&mut calls, 1);
        assert_eq!(calls.find(&reply), Some(ticket));
        calls.finish(ticket);
        (reply.lane, reply.xid)
    });
    assert_eq!(used, [(0, Xid::MAX - 1), (0, Xid::MAX), (1, 1), (1, 2)]);
}

#[test]
fn a_classic_client_stops_before_its_xid_wraps() {
    let mut calls = bound(false);
    calls.numbering = Numbering::Classic { last_xid: Xid::MAX - 1, pending: BTreeMap::new() };
    let (last, ..) = begin(&mut calls, 1);
    calls.finish(last);
    assert_eq!(calls.begin(2, 9, &()).unwrap_err().kind(), ErrorKind::Limit);
}

#[test]
fn calls_past_the_limit_are_refused_until_one_ends() {
    let mut calls = bound(true);
    let tickets: Vec<_> = (0..MAX_CALLS_PER_CLIENT).map(|_| calls.begin(1, 9, &()).unwrap()).collect();
    assert_eq!(calls.begin(2, 9, &()).unwrap_err().kind(), ErrorKind::Limit);
    calls.finish(tickets[77]);
    assert_eq!(calls.begin(2, 9, &()), Ok(tickets[77]));
}

#[test]
fn a_late_copy_of_binds_reply_answers_no_call() {
    let mut calls = bound(true);
    begin(&mut calls, 1);
    assert_eq!(calls.find(&reply_header(1, 0, 0)), None);
}

proptest! {
    #![proptest_config(crate::rpc::seeded())]

    #[test]
    fn a_reply_finds_its_own_pending_call_and_no_other(extended: bool, steps: Vec<Option<prop::sample::Index>>) {
        let mut calls = bound(extended);
        let (mut pending, mut ended) = (Vec::<(Tag, Ticket, ReplyHeader)>::new(), Vec::new());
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
                prop_assert!(extended || request.xid_rep + 1 == pending[0].2.xid);
            }
            prop_assert!(pending.iter().all(|(_, ticket, reply)| calls.find(reply) == Some(*ticket)));
            prop_assert!(ended.iter().all(|reply| calls.find(reply).is_none()));
            prop_assert!(calls.pending().iter().eq(pending.iter().map(|(_, ticket, _)| ticket)));
        }
    }
}
