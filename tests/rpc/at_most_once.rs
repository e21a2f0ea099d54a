//! No request runs twice, whatever is repeated, lost or forgotten.

use std::collections::BTreeSet;
use std::io::Write;
use std::sync::{Arc, Mutex};
use std::thread;

use yfs::ErrorKind;

use crate::raw::{BIND, ClassicClient, Wire, frame, reply, word, words};
use crate::support::*;

#[test]
fn a_request_is_new_then_done_then_forgotten() {
    let fixture = Fixture::new();
    let mut client = ClassicClient::bind(&fixture.address(), 7);
    assert_eq!(client.call(2, 1, COUNT, &[]), reply(2, 0, &[1]));
    assert_eq!(client.call(2, 1, COUNT, &[]), reply(2, 0, &[1]));
    assert_eq!(client.call(3, 2, COUNT, &[]), reply(3, 0, &[2]));
    // `xid_rep` is inclusive, and the stale one in this replay does not lower it.
    assert_eq!(client.call(2, 1, COUNT, &[]), reply(2, -4, &[]));
    assert_eq!(fixture.runs(), 2);
}

#[test]
fn a_request_in_progress_is_answered_once_on_the_newest_connection() {
    let fixture = Fixture::new();
    let mut client = ClassicClient::bind(&fixture.address(), 7);
    client.send(2, 1, HOLD, &[]);
    let held = fixture.next_held();
    client.wire = Wire::connect(&fixture.address());
    client.send(2, 1, HOLD, &[]);
    assert_eq!(client.call(3, 1, INCREMENT, &[1]), reply(3, 0, &[2]));
    held.reply(0, &9);
    assert_eq!(client.wire.receive(), reply(2, 0, &[9]));
    assert_eq!(client.call(4, 3, INCREMENT, &[1]), reply(4, 0, &[2]));
    fixture.stop_and_assert_none_held();
}

#[test]
fn a_reply_that_was_lost_is_sent_again_without_a_second_run() {
    let fixture = Fixture::new();
    let mut client = ClassicClient::bind(&fixture.address(), 7);
    client.send(2, 1, COUNT, &[]);
    wait_until(|| fixture.runs() == 1);
    client.wire = Wire::connect(&fixture.address());
    assert_eq!(client.call(2, 1, COUNT, &[]), reply(2, 0, &[1]));
    assert_eq!(fixture.runs(), 1);
}

#[test]
fn nonce_zero_turns_duplicate_detection_off_and_may_leave_during_its_call() {
    let fixture = Fixture::new();
    let mut client = ClassicClient::bind(&fixture.address(), 0);
    assert_eq!(client.call(2, 1, COUNT, &[]), reply(2, 0, &[1]));
    assert_eq!(client.call(2, 1, COUNT, &[]), reply(2, 0, &[2]));
    client.send(3, 2, HOLD, &[]);
    let held = fixture.next_held();
    drop(client);
    fixture.assert_serves();
    held.reply(0, &());
    fixture.assert_serves();
}

#[test]
fn a_reply_that_comes_after_its_call_gave_up_is_not_the_next_calls() {
    let fixture = Fixture::new();
    for options in ["", "?retransmit=off"] {
        let client = yfs::rpc::Client::connect(&(fixture.address() + options), LONG).unwrap();
        assert_fails(client.call::<String>(HOLD, &(), SHORT), ErrorKind::Timeout, "may have run");
        let abandoned = fixture.next_held();
        thread::scope(|scope| {
            let next = scope.spawn(|| call::<String>(&client, HOLD, &()));
            let held = fixture.next_held();
            abandoned.reply(0, "late");
            held.reply(0, "its own");
            assert_eq!(next.join().unwrap().unwrap(), "its own");
        });
    }
}

#[test]
fn a_call_is_never_resent_into_a_restarted_server() {
    let directory = tempfile::tempdir().unwrap();
    let address = format!("unix:{}/socket", directory.path().display());
    let first = Fixture::at(&address);
    let client = first.client();
    thread::scope(|scope| {
        let calling = scope.spawn(|| call::<()>(&client, HOLD, &()));
        let _unanswered = first.next_held();
        drop(first);
        let second = Fixture::at(&address);
        assert_fails(calling.join().unwrap(), ErrorKind::ServerRestarted, "may have run");
        assert_fails(call::<()>(&client, HOLD, &()), ErrorKind::ServerRestarted, "");
        second.assert_serves();
        second.stop_and_assert_none_held();
    });
}

#[test]
fn a_resend_after_its_reply_was_pushed_out_is_refused() {
    let fixture = Fixture::new();
    let mut client = ClassicClient::bind(&fixture.address(), 7);
    assert_eq!(client.call(2, 1, COUNT, &[]), reply(2, 0, &[1]));
    // Binds need no handler thread, and like any call each leaves an unacknowledged reply.
    let batch: Vec<u8> = (3..5_000).flat_map(|xid| client.request(xid, 1, BIND, &[0])).collect();
    let mut writer = client.wire.0.try_clone().unwrap();
    let writing = thread::spawn(move || writer.write_all(&batch).unwrap());
    for xid in 3..5_000 {
        assert_eq!(word(&client.wire.receive(), 1), xid);
    }
    writing.join().unwrap();
    assert_eq!(client.call(2, 1, COUNT, &[]), reply(2, -4, &[]));
    assert_eq!(client.call(5_000, 1, COUNT, &[]), reply(5_000, 0, &[2]));
}

#[test]
fn bulky_replies_of_departed_clients_are_dropped_before_small_ones() {
    let fixture = Fixture::new();
    let mut patient = ClassicClient::bind(&fixture.address(), 1);
    assert_eq!(patient.call(2, 1, COUNT, &[]), reply(2, 0, &[1]));
    for nonce in 2..12 {
        let mut departing = ClassicClient::bind(&fixture.address(), nonce);
        assert_eq!(departing.call(2, 1, FILL, &[8 << 20]).len(), 28 + (8 << 20));
    }
    assert_eq!(patient.call(2, 1, COUNT, &[]), reply(2, 0, &[1]));
    patient.nonce = 2;
    assert_eq!(patient.call(2, 1, FILL, &[8 << 20]), reply(2, -4, &[]));
}

#[test]
fn an_extended_client_has_lanes_and_can_have_itself_forgotten() {
    let fixture = Fixture::new();
    let mut wire = Wire::connect(&fixture.address());
    let bound = wire.exchange(&frame([1, BIND, 7, 0, 0], b"yfs\x01"));
    assert_eq!((bound.len(), bound[28]), (33, 1));
    let (server_nonce, nonce) = (word(&bound, 6), word(&bound[29..], 0));
    let request = |xid: u32, lane: u32, procedure| {
        frame([xid, procedure, nonce, server_nonce, (xid - 1).wrapping_sub(lane)], &[])
    };
    let answer =
        |xid, lane, status: i32, result: &[u32]| frame([xid, status as u32, lane, 0, 0], &words(result));

    assert_eq!(wire.exchange(&request(1, 3, COUNT)), answer(1, 3, 0, &[1]));
    assert_eq!(wire.exchange(&request(2, 0, COUNT)), answer(2, 0, 0, &[2]));
    assert_eq!(wire.exchange(&request(1, 3, COUNT)), answer(1, 3, 0, &[1]));
    wire.send(&request(1, 3, 0xffff_ff01));
    assert_eq!(wire.exchange(&request(1, 3, COUNT)), answer(1, 3, -4, &[]));
    wire.send(&request(1, 0, 0xffff_ff02));
    assert_eq!(wire.exchange(&request(3, 0, COUNT)), answer(3, 0, -4, &[]));
    assert_eq!(fixture.runs(), 2);
}

/// Each call carries a number of its own, which the handler must not have seen before.
pub fn hammer(fixture: &Fixture, clients: &[yfs::rpc::Client]) {
    const THREADS: u32 = 12;
    const CALLS: u32 = 150;
    let seen = Arc::new(Mutex::new(BTreeSet::new()));
    let recorded = seen.clone();
    serve(&fixture.server, 40, move |(number, bulk): (u32, Vec<u8>)| {
        (recorded.lock().unwrap().insert(number), number, bulk)
    });
    thread::scope(|scope| {
        for (thread, client) in (0..THREADS).zip(clients.iter().cycle()) {
            scope.spawn(move || {
                for number in thread * CALLS..(thread + 1) * CALLS {
                    let bulk = vec![number as u8; if number % 97 == 0 { 300_000 } else { 10 }];
                    let answer: (bool, u32, Vec<u8>) = call(client, 40, &(number, &bulk)).unwrap();
                    assert!(answer == (true, number, bulk));
                }
            });
        }
    });
    assert_eq!(seen.lock().unwrap().len() as u32, THREADS * CALLS);
}

#[test]
fn many_threads_share_clients_and_each_gets_its_own_reply() {
    let fixture = Fixture::new();
    hammer(&fixture, &[fixture.client(), fixture.client()]);
}

#[test]
fn under_loss_every_call_runs_exactly_once() {
    in_own_process("export RPC_LOSSY=5", || {
        let fixture = Fixture::new();
        hammer(&fixture, &[fixture.client(), fixture.client()]);
    });
}
