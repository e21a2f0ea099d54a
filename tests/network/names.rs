//! Names that fail, move, come late, or get no answer.

use std::fs::File;
use std::io::{self, Write};
use std::net::TcpListener;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use crossbeam::channel::bounded;
use nix::sched::{CloneFlags, unshare};
use nix::sys::resource::{Resource, setrlimit};
use yfs::lock::{Client, Guard};
use yfs::{ErrorKind, rpc};

use crate::counter::{Counter, connect, count};
use crate::isolation::in_a_network;
use crate::support::*;

const NAMED: &str = "locks.test:7749";
const DIRECT: &str = "127.0.0.1:7749";
/// Far above a timeout of a second, and far below the silent resolver's.
const SOON: Duration = Duration::from_secs(15);

/// A restarted server grants nothing until its holders are back, or their leases have run out.
#[track_caller]
fn assert_reclaimed(token: u64) {
    let other = client(DIRECT, "");
    lock_soon(&other, "b").release().unwrap();
    assert_eq!(status(&other, "a").expect("the lock is held").holders[0].token, token);
}

#[track_caller]
fn assert_usable(holder: &Client, guard: Guard<'_>) {
    lock_soon(holder, "c").release().unwrap();
    guard.release().unwrap();
}

fn yfs_lock(address: &str) -> (Option<i32>, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_yfs"));
    let output = command.args(["lock", "--server", address, "a", "true"]).output().unwrap();
    (output.status.code(), String::from_utf8(output.stderr).unwrap())
}

#[test]
#[ignore = "needs unshare, mount and ip: make test-tools"]
fn the_last_good_address_serves_while_lookups_fail_or_hang() {
    in_a_network(|network| {
        for hangs in [false, true] {
            network.name(&["127.0.0.1"]);
            let (server, counter) = (network.lock_server(), Counter::at("7750"));
            let (holder, caller) = (client(NAMED, ""), connect("locks.test:7750?rebind=on"));
            let guard = lock_soon(&holder, "a");
            network.name(&[]);
            let resolver = hangs.then(|| network.silence_resolver());
            drop((server, counter));
            eventually("a lookup has failed", || {
                let error = caller.call::<u32>(30, &(), Duration::from_millis(200)).unwrap_err().to_string();
                error.contains(if hangs {
                    "the resolver does not answer"
                } else {
                    "cannot resolve locks.test"
                })
            });

            let (_server, _counter) = (network.lock_server(), Counter::at("7750"));
            assert_reclaimed(guard.token());
            assert_usable(&holder, guard);
            assert_eq!(count(&caller), Ok(1));
            let closing = Instant::now();
            drop((holder, caller));
            assert!(closing.elapsed() < SOON);
            drop(resolver);
        }
    });
}

#[test]
#[ignore = "needs unshare, mount and ip: make test-tools"]
fn clients_follow_a_name_to_another_address_of_their_server() {
    in_a_network(|network| {
        network.add("10.0.0.1");
        network.name(&["10.0.0.1"]);
        let (_server, counter) = (network.lock_server(), Counter::at("0.0.0.0:7750"));
        let (holder, caller) = (client(NAMED, ""), connect("locks.test:7750"));
        let guard = lock_soon(&holder, "a");
        assert_eq!(count(&caller), Ok(1));

        network.add("10.0.0.2");
        network.name(&["10.0.0.2"]);
        network.remove("10.0.0.1");
        assert_eq!((count(&caller), counter.runs()), (Ok(2), 2));
        assert_usable(&holder, guard);
    });
}

#[test]
#[ignore = "needs unshare, mount and ip: make test-tools"]
fn a_holder_moves_to_another_entry_of_its_list_for_the_same_server() {
    in_a_network(|network| {
        network.add("10.0.0.1");
        let _server = network.lock_server();
        let holder = client(&format!("10.0.0.1:7749,{DIRECT}"), "");
        let guard = lock_soon(&holder, "a");
        network.remove("10.0.0.1");
        assert_usable(&holder, guard);
    });
}

#[test]
#[ignore = "needs unshare, mount and ip: make test-tools"]
fn every_address_of_a_name_is_tried() {
    in_a_network(|network| {
        let addresses = ["10.0.0.1", "10.0.0.2", "10.0.0.3"];
        // The resolver would put a local address first, so the live one appears after the lookup.
        network.name(&addresses);
        let (_server, _counter) = (network.lock_server(), Counter::at("0.0.0.0:7750"));
        for live in addresses {
            let caller = rpc::Client::new("locks.test:7750").unwrap();
            assert_eq!(kind(caller.bind(Duration::from_millis(100))), ErrorKind::Unreachable);
            thread::scope(|scope| {
                let connecting = scope.spawn(|| client(NAMED, "timeout=1m"));
                network.add(live);
                caller.bind(PATIENCE).unwrap();
                lock_soon(&connecting.join().unwrap(), "a").release().unwrap();
            });
            network.remove(live);
        }
        // The others refuse, and no timeout asks for patience.
        network.name(&["127.0.0.1", "127.0.0.2", "127.0.0.3"]);
        for live in 1..=3 {
            let server = yfs::lock::Server::listen(&format!("127.0.0.{live}:7751?no_state=on")).unwrap();
            lock_soon(&client("locks.test:7751", ""), "a").release().unwrap();
            assert_eq!(server.metrics().unwrap().grants, 1);
        }
    });
}

#[test]
#[ignore = "needs unshare, mount and ip: make test-tools"]
fn a_name_that_appears_late_is_waited_for() {
    in_a_network(|network| {
        let _server = network.lock_server();
        thread::scope(|scope| {
            let waiting = [
                scope.spawn(|| drop(client(NAMED, "timeout=1m"))),
                scope.spawn(|| drop(connect(NAMED))),
                scope.spawn(|| assert_eq!(yfs_lock(&format!("{NAMED}?timeout=1m")).0, Some(0))),
            ];
            // Meanwhile a client with no timeout waits its second, and gives up.
            assert_eq!(Client::connect(NAMED).err().unwrap().kind(), ErrorKind::Unreachable);
            assert!(waiting.iter().all(|thread| !thread.is_finished()));
            network.name(&["127.0.0.1"]);
        });
    });
}

#[test]
#[ignore = "needs unshare, mount and ip: make test-tools"]
fn a_name_that_fails_or_gets_no_answer_is_an_unreachable_server_within_the_timeout() {
    in_a_network(|network| {
        let _server = network.lock_server();
        for (hangs, words) in [(false, "cannot resolve locks.test"), (true, "the resolver does not answer")] {
            let _resolver = hangs.then(|| network.silence_resolver());
            let (started, address) = (Instant::now(), format!("{NAMED}?timeout=1s"));
            let refusals =
                [Client::connect(&address).err(), rpc::Client::connect(NAMED, Duration::from_secs(1)).err()];
            for error in refusals.map(Option::unwrap) {
                assert_eq!(error.kind(), ErrorKind::Unreachable);
                assert!(error.to_string().contains(words), "{error}");
            }
            let (status, printed) = yfs_lock(&address);
            assert!(status == Some(68) && printed.contains(words), "{status:?} {printed}");

            // No bad entry keeps a live one from being used.
            let bad = format!("{NAMED},other.test:7749,10.0.0.9:7749,1,unix:/{}", "x".repeat(200));
            assert_eq!(yfs_lock(&format!("{bad},{DIRECT}?timeout=2s")), (Some(0), String::new()));
            assert!(started.elapsed() < 2 * SOON);
        }
    });
}

#[test]
#[ignore = "needs unshare, mount and ip: make test-tools"]
fn a_holder_with_no_descriptor_for_a_lookup_reclaims_from_a_named_server() {
    in_a_network(|network| {
        setrlimit(Resource::RLIMIT_NOFILE, 128, 128).unwrap();
        let mut server = network.lock_server();
        let ((granted, token), (done, finish)) = (bounded(0), bounded::<()>(0));
        let holder = thread::spawn(move || {
            // The test itself still needs descriptors.
            unshare(CloneFlags::CLONE_FILES).unwrap();
            let holder = client("localhost:7749", "lease=1h");
            let guard = lock_soon(&holder, "a");
            let _hoard = Vec::from_iter(std::iter::from_fn(|| File::open("/dev/null").ok()));
            granted.send(guard.token()).unwrap();
            let _ = finish.recv();
            guard.release().unwrap();
        });
        let token = token.recv().unwrap();
        // A lookup that hung would keep the only descriptor.
        network.name(&[]);
        let _resolver = network.silence_resolver();
        for _ in 0..2 {
            drop(server);
            server = network.lock_server();
            assert_reclaimed(token);
        }
        drop(done);
        holder.join().unwrap();
    });
}

#[test]
#[ignore = "needs unshare, mount and ip: make test-tools"]
fn an_address_that_refuses_decides_nothing_while_another_may_serve() {
    in_a_network(|network| {
        network.name(&["127.0.0.2", "127.0.0.3"]);
        for (refusing, serving, port) in [("127.0.0.2", "127.0.0.3", 7001), ("127.0.0.3", "127.0.0.2", 7002)]
        {
            refuse_all(TcpListener::bind((refusing, port)).unwrap());
            let address = format!("locks.test:{port}");
            assert_eq!(yfs_lock(&address).0, Some(77));
            let _server = yfs::lock::Server::listen(&format!("{serving}:{port}?no_state=on")).unwrap();
            assert_eq!(yfs_lock(&address), (Some(0), String::new()));
        }
    });
}

#[test]
#[ignore = "needs unshare, mount and ip: make test-tools"]
fn a_bound_client_hears_of_a_denial_although_another_address_is_silent() {
    in_a_network(|network| {
        network.name(&["127.0.0.2", "127.0.0.3"]);
        let counter = Counter::at("127.0.0.2:7750");
        let caller = connect("locks.test:7750?rebind=on");
        let _silent = TcpListener::bind("127.0.0.3:7750").unwrap();
        drop(counter);
        refuse_all(TcpListener::bind("127.0.0.2:7750").unwrap());
        assert_eq!(caller.call::<u32>(30, &(), SOON).unwrap_err().kind(), ErrorKind::Denied);
    });
}

fn refuse_all(listener: TcpListener) {
    let refusal = [24, 0, ErrorKind::Denied.code(), 0, 0, 0].map(i32::to_be_bytes).concat();
    thread::spawn(move || {
        for mut connection in listener.incoming().take(100).flatten() {
            let _ = connection.write_all(&refusal);
            let _ = io::copy(&mut connection, &mut io::sink());
        }
    });
}
