//! What a handler knows of its call, which calls get a thread, and what the server counts.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::mpsc::channel;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use yfs::ErrorKind;
use yfs::rpc::{Call, Client, ProcedureMetrics, Server};

use crate::raw::{BIND, ClassicClient, Wire, frame, word, words};
use crate::support::*;

const OWN: u32 = 40;
const FORGET: u32 = 0xffff_ff01;
const LIMIT: u32 = ErrorKind::Limit as i32 as u32;

/// Makes one call on each lane, by hand.
struct LaneClient {
    wire: Wire,
    nonces: [u32; 2],
}

impl LaneClient {
    fn bind(address: &str) -> Self {
        let mut wire = Wire::connect(address);
        let bound = wire.exchange(&frame([1, BIND, 7, 0, 0], b"yfs\x03"));
        Self { wire, nonces: [word(&bound[29..], 0), word(&bound, 6)] }
    }

    /// The argument is the lane. A time of zero is for ever.
    fn send(&mut self, lane: u32, procedure: u32, milliseconds: u32) {
        let ([client, server], xid_rep) = (self.nonces, 1u32.wrapping_sub(milliseconds << 16 | lane));
        self.wire.send(&frame([2, procedure, client, server, xid_rep], &words(&[lane])));
    }

    /// The lane and the status of the next reply.
    fn receive(&mut self) -> (u32, u32) {
        let reply = self.wire.receive();
        (word(&reply, 3), word(&reply, 2))
    }
}

fn metrics(server: &Server, procedure: u32) -> ProcedureMetrics {
    server.metrics().unwrap().into_iter().find(|metrics| metrics.procedure == procedure).unwrap()
}

#[test]
fn a_handler_knows_how_long_its_caller_waits_and_when_it_has_given_up() {
    let fixture = Fixture::new();
    let mut client = LaneClient::bind(&fixture.address());
    client.send(0, HOLD, 0);
    let patient = fixture.next_held();
    assert_eq!((patient.time_left(), patient.is_abandoned()), (None, false));
    assert_eq!(patient.peer_address(), client.wire.0.local_addr().unwrap().to_string());
    assert_eq!((patient.peer_name(), patient.peer_uid(), patient.peer_pid()), (None, None, None));

    client.send(1, HOLD, 1_000);
    let hasty = fixture.next_held();
    assert!(hasty.time_left().unwrap() <= Duration::from_secs(1));
    wait_until(|| hasty.is_abandoned());
    assert_eq!((hasty.time_left(), patient.is_abandoned()), (Some(Duration::ZERO), false));

    client.send(0, FORGET, 0);
    wait_until(|| patient.is_abandoned());
}

#[test]
fn a_classic_callers_acknowledgement_is_no_deadline_but_gives_up_the_call() {
    let fixture = Fixture::new();
    let mut client = ClassicClient::bind(&fixture.address(), 7);
    client.send(100_000, 1, HOLD, &[]);
    let call = fixture.next_held();
    assert_eq!((call.time_left(), call.is_abandoned()), (None, false));
    client.call(100_001, 100_000, COUNT, &[]);
    assert!(call.is_abandoned());
}

#[test]
fn a_handler_knows_the_user_and_process_on_a_unix_socket() {
    let directory = tempfile::tempdir().unwrap();
    let fixture = Fixture::at(&format!("unix:{}/socket", directory.path().display()));
    let who = |call: Call| {
        let who = (call.peer_address(), call.peer_uid(), call.peer_pid());
        call.reply(0, &who)
    };
    fixture.server.register(OWN, who).unwrap();
    let uid = std::os::unix::fs::MetadataExt::uid(&directory.path().metadata().unwrap());
    assert_eq!(
        call(&fixture.client(), OWN, &()),
        Ok(("unix".to_string(), Some(uid), Some(std::process::id())))
    );
}

#[test]
fn calls_past_the_cap_queue_and_those_that_are_given_up_never_start() {
    let server = Server::listen("0?handlers=2").unwrap();
    let ((open, gate), (start, started)) = (crossbeam::channel::unbounded::<()>(), channel());
    serve(&server, OWN, move |lane: u32| {
        start.send(lane).unwrap();
        let _ = gate.recv();
    });
    let mut client = LaneClient::bind(&server.address());
    for (lane, milliseconds) in [(0, 0), (1, 0), (2, 0), (3, 1), (4, 0)] {
        client.send(lane, OWN, milliseconds);
    }
    client.send(2, FORGET, 0);
    // Its refusal comes after the cancel has been read.
    client.send(5, 0xffff_ff03, 0);
    assert_eq!(client.receive().0, 5);
    wait_until(|| metrics(&server, OWN).running == 2);
    assert_eq!(metrics(&server, OWN).queued, 3);

    drop(open);
    let replies = BTreeMap::from([(); 4].map(|()| client.receive()));
    assert_eq!(replies, BTreeMap::from([(0, 0), (1, 0), (3, LIMIT), (4, 0)]));
    // The refusal stands, although there is time and a thread now.
    client.send(3, OWN, 0);
    assert_eq!(client.receive(), (3, LIMIT));
    wait_until(|| metrics(&server, OWN).queued == 0);
    let counted = metrics(&server, OWN);
    assert_eq!([counted.calls, counted.abandoned, counted.time_count, counted.running], [5, 2, 3, 0]);
    assert_eq!(started.try_iter().count(), 3);
}

#[test]
fn a_call_that_cannot_finish_in_time_is_refused_while_the_thread_is_still_busy() {
    let server = Server::listen("0?handlers=1").unwrap();
    let (open, gate) = crossbeam::channel::unbounded::<()>();
    serve(&server, OWN, move |lane: u32| match lane {
        0 => thread::sleep(Duration::from_millis(100)),
        _ => _ = gate.recv(),
    });
    let mut client = LaneClient::bind(&server.address());
    client.send(0, OWN, 0);
    client.send(1, OWN, 0);
    wait_until(|| matches!(metrics(&server, OWN), ProcedureMetrics { time_count: 1, running: 1, .. }));
    for lane in 13..300 {
        client.send(lane, OWN, 0);
    }
    client.send(12, OWN, 500);
    assert_eq!([client.receive(), client.receive()], [(0, 0), (12, LIMIT)]);
    assert_eq!(metrics(&server, OWN).refusals, 1);

    for lane in 13..300 {
        client.send(lane, FORGET, 0);
    }
    client.send(300, OWN, 4_000);
    wait_until(|| metrics(&server, OWN).calls == 291);
    let counted = metrics(&server, OWN);
    assert_eq!([counted.refusals, counted.abandoned], [1, 287]);
    drop(open);
}

#[test]
fn a_handler_that_has_replied_is_not_in_its_callers_way() {
    let server = Server::listen("0?handlers=1").unwrap();
    let (open, gate) = crossbeam::channel::unbounded::<()>();
    let lingers = move |call: Call| {
        let is_first = call.decode() == Ok(0u32);
        call.reply(0, &());
        if is_first { thread::sleep(Duration::from_millis(300)) } else { _ = gate.recv() }
    };
    server.register(OWN, lingers).unwrap();
    let mut client = LaneClient::bind(&server.address());
    for lane in 0..2 {
        client.send(lane, OWN, 0);
        assert_eq!(client.receive(), (lane, 0));
    }
    client.send(2, OWN, 400);
    client.send(3, 0xffff_ff03, 0);
    assert_eq!((client.receive().0, metrics(&server, OWN).queued), (3, 1));
    drop(open);
}

#[test]
fn a_server_that_stops_refuses_its_queue_as_not_run() {
    let server = Server::listen("0?handlers=1").unwrap();
    let (open, gate) = crossbeam::channel::unbounded::<()>();
    serve(&server, OWN, move |_: u32| _ = gate.recv());
    let mut client = LaneClient::bind(&server.address());
    for lane in 0..3 {
        client.send(lane, OWN, 0);
    }
    wait_until(|| matches!(metrics(&server, OWN), ProcedureMetrics { running: 1, queued: 2, .. }));
    assert_fails(server.stop(Duration::ZERO), ErrorKind::Timeout, "still run");
    let stopping = ErrorKind::Unreachable as i32 as u32;
    assert_eq!([client.receive(), client.receive()], [(1, stopping), (2, stopping)]);
    drop(open);
}

#[test]
fn more_replies_than_can_be_saved_reach_a_caller_that_reads_them_late() {
    const CALLS: u32 = 20;
    let fixture = Fixture::new();
    let mut client = LaneClient::bind(&fixture.address());
    for lane in 0..CALLS {
        client.send(lane, HOLD, 0);
    }
    for call in Vec::from_iter((0..CALLS).map(|_| fixture.next_held())) {
        let lane: u32 = call.decode().unwrap();
        call.reply_bytes(0, vec![lane as u8; 8 << 20]);
    }
    for _ in 0..CALLS {
        let reply = client.wire.receive();
        assert!(reply[24..] == vec![word(&reply, 3) as u8; 8 << 20]);
    }
}

/// Requests, copies, cancels and new connections come in a seeded order, faster than two threads serve them.
/// The simulation plays the pool's threads itself, and here they are real.
#[test]
fn no_refusal_cancel_or_deadline_runs_a_call_twice_or_disowns_one_that_ran() {
    const CALLS: u32 = 600;
    let server = Server::listen("0?handlers=2").unwrap();
    let runs = Arc::new(Mutex::new(vec![0; CALLS as usize]));
    let counted = runs.clone();
    serve(&server, OWN, move |lane: u32| {
        counted.lock().unwrap()[lane as usize] += 1;
        thread::sleep(Duration::from_millis(1));
    });
    let (mut client, mut rng) = (LaneClient::bind(&server.address()), fastrand::Rng::with_seed(7749));
    let mut cancelled = vec![false; CALLS as usize];
    for lane in 0..CALLS {
        client.send(lane, OWN, rng.u32(..60));
        let earlier = rng.u32(lane.saturating_sub(20)..=lane);
        match rng.u32(..20) {
            0..4 => client.send(earlier, OWN, rng.u32(..60)),
            4..7 => {
                client.send(earlier, FORGET, 0);
                cancelled[earlier as usize] = true;
            }
            7 => client.wire = Wire::connect(&server.address()),
            8 => thread::sleep(Duration::from_millis(3)),
            _ => {}
        }
    }
    let (mut statuses, wanted) = (BTreeMap::new(), (0..CALLS).filter(|&lane| !cancelled[lane as usize]));
    for lane in wanted {
        client.send(lane, OWN, 0);
        while !statuses.contains_key(&lane) {
            let (lane, status) = client.receive();
            let first = *statuses.entry(lane).or_insert(status);
            assert!(first == status || cancelled[lane as usize], "call {lane} got two answers");
        }
    }
    let counted = metrics(&server, OWN);
    server.stop(LONG).unwrap();
    for (lane, &runs) in (0..).zip(runs.lock().unwrap().iter()) {
        match statuses.get(&lane) {
            Some(0) => assert_eq!(runs, 1, "call {lane}"),
            Some(&LIMIT) => assert_eq!(runs, 0, "call {lane}"),
            _ => assert!(runs <= 1 && cancelled[lane as usize], "call {lane}"),
        }
    }
    assert!(counted.time_count > 0 && counted.refusals > 0 && counted.abandoned > 0, "{counted:?}");
}

fn metrics_after_some_calls() -> String {
    let fixture = Fixture::new();
    let client = fixture.client();
    assert_works(&client);
    assert_fails(call::<i32>(&client, INCREMENT, &()), ErrorKind::BadArguments, "");
    let unknown = [0x999, 0x998].map(|procedure| client.call_async::<()>(procedure, &(), LONG));
    wait_until(|| fixture.server.metrics_text().unwrap().contains("\nyfs_rpc_unknown_calls_total 2\n"));
    drop(unknown);
    fixture.server.metrics_text().unwrap()
}

#[test]
fn the_metrics_come_as_text_too() {
    let text = metrics_after_some_calls();
    for (name, value) in [
        ("calls_total", 2),
        ("errors_total", 1),
        ("refusals_total", 0),
        ("queued_calls", 0),
        ("call_seconds_count", 2),
    ] {
        assert!(
            text.contains(&format!("\nyfs_rpc_{name}{{procedure=\"0x17\"}} {value}\n")),
            "{name}: {text}"
        );
    }
    for bucket in ["0x17\",le=\"100\"} 2", "0x17\",le=\"+Inf\"} 2", "0x16\",le=\"0.0001\"} 0"] {
        assert!(
            text.contains(&format!("\nyfs_rpc_call_seconds_bucket{{procedure=\"{bucket}\n")),
            "{bucket}: {text}"
        );
    }
}

#[test]
#[ignore = "needs promtool: make test-tools"]
fn the_metrics_satisfy_promtool() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, metrics_after_some_calls()).unwrap();
    let checked =
        Command::new("promtool").args(["check", "metrics"]).stdin(file.reopen().unwrap()).output().unwrap();
    assert!(checked.status.success(), "{checked:?}");
}

#[test]
fn an_inline_handler_runs_on_the_network_thread_and_may_panic_defer_or_stop_the_server() {
    let (server, (keep, kept)) = (Arc::new(Server::listen("0").unwrap()), channel());
    let its_server = Arc::downgrade(&server);
    let handler = move |call: Call| match call.decode::<u8>().unwrap() {
        0 => call.reply(0, thread::current().name().unwrap()),
        1 => panic!("as intended"),
        2 => keep.send(call).unwrap(),
        _ => {
            its_server.upgrade().unwrap().stop(LONG).unwrap();
            call.reply(0, &());
        }
    };
    server.register_inline(OWN, handler).unwrap();
    let client = Client::connect(&server.address(), LONG).unwrap();
    assert_fails(call::<()>(&client, OWN, &1u8), ErrorKind::Handler, "without a reply");
    thread::scope(|scope| {
        let deferred = scope.spawn(|| call(&client, OWN, &2u8));
        let kept = kept.recv_timeout(LONG).unwrap();
        assert_eq!(call(&client, OWN, &0u8), Ok("yfs-server".to_string()));
        kept.reply(0, &7);
        assert_eq!(deferred.join().unwrap(), Ok(7));
    });
    let counted = metrics(&server, OWN);
    assert_eq!([counted.calls, counted.errors, counted.time_count, counted.time_buckets[6].1], [3, 1, 3, 3]);
    assert_eq!(call(&client, OWN, &3u8), Ok(()));
    wait_until(|| server.metrics().unwrap().is_empty());
    server.stop(LONG).unwrap();
}

#[test]
fn a_handler_that_ran_is_never_said_not_to_have() {
    let (fixture, behind) = (Fixture::new(), Fixture::new());
    let (client, nested) = (fixture.client(), behind.client());
    fixture.server.register(OWN, |call| call.reply(-libc::ENOENT, &())).unwrap();
    assert_fails(call::<()>(&client, OWN, &()), ErrorKind::Handler, "returned -2");
    let passes_on = move |own: Call| own.fail(call::<i32>(&nested, INCREMENT, &()).unwrap_err());
    fixture.server.register(OWN, passes_on).unwrap();
    assert_fails(call::<()>(&client, OWN, &()), ErrorKind::Handler, "4 bytes are needed");
    assert_eq!(metrics(&fixture.server, OWN).errors, 2);
}

#[test]
fn a_bad_limit_is_named() {
    for option in ["handlers=0", "handlers=5000", "handlers=many", "stack=512", "stack=2GiB", "stack=big"] {
        let (name, _) = option.split_once('=').unwrap();
        assert_fails(Server::listen(&format!("0?{option}")), ErrorKind::Invalid, name);
    }
}
