//! Transports, and what handlers and callers are free to do.

use std::os::unix::net::UnixListener;
use std::sync::{Arc, Barrier};
use std::thread;

use yfs::ErrorKind;
use yfs::rpc::Client;

use crate::support::*;

#[test]
fn a_bare_port_is_loopback_and_names_and_ipv6_work() {
    let fixture = Fixture::at("0?poll=off");
    let port = fixture.server.port().unwrap();
    assert_eq!(fixture.address(), format!("127.0.0.1:{port}"));
    for address in [format!("{port}"), format!("localhost:{port}?poll=off")] {
        assert_works(&Client::connect(&address, LONG).unwrap());
    }
    let fixture = Fixture::at("[::1]:0");
    assert!(fixture.address().starts_with("[::1]:"));
    fixture.assert_serves();
}

#[test]
fn a_unix_socket_replaces_an_abandoned_file_and_removes_its_own() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("socket");
    // Bound and never listening, as the file of a killed server is.
    let abandoned = socket2::Socket::new(socket2::Domain::UNIX, socket2::Type::STREAM, None).unwrap();
    abandoned.bind(&socket2::SockAddr::unix(&path).unwrap()).unwrap();
    let fixture = Fixture::at(&format!("unix:{}", path.display()));
    assert_eq!(fixture.server.port(), None);
    assert_eq!(call::<Vec<u8>>(&fixture.client(), FILL, &3_000_000).unwrap().len(), 3_000_000);
    drop(fixture);
    UnixListener::bind(&path).unwrap();
}

#[test]
fn handlers_that_block_do_not_starve_the_one_that_frees_them() {
    const CALLERS: usize = 64;
    let fixture = Fixture::new();
    let barrier = Barrier::new(CALLERS);
    serve(&fixture.server, 40, move |(): ()| barrier.wait().is_leader());
    let client = fixture.client();
    thread::scope(|scope| {
        let callers: Vec<_> = (0..CALLERS).map(|_| scope.spawn(|| call::<bool>(&client, 40, &()))).collect();
        let leaders = callers.into_iter().map(|caller| caller.join().unwrap().unwrap());
        assert_eq!(leaders.filter(|&leader| leader).count(), 1);
    });
}

#[test]
fn handlers_call_back_to_their_callers_to_any_depth() {
    let (ping, pong) = (Fixture::new(), Fixture::new());
    let (to_ping, to_pong) = (Arc::new(ping.client()), Arc::new(pong.client()));
    for (fixture, other) in [(&ping, to_pong), (&pong, to_ping.clone())] {
        serve(&fixture.server, 40, move |depth: u32| match depth {
            0 => 0,
            _ => depth + call::<u32>(&other, 40, &(depth - 1)).unwrap(),
        });
    }
    assert_eq!(call(&to_ping, 40, &40), Ok(820));
}

#[test]
fn a_procedure_can_be_replaced_and_removed() {
    let fixture = Fixture::new();
    let client = fixture.client();
    serve(&fixture.server, INCREMENT, |number: i32| number + 100);
    assert_eq!(call(&client, INCREMENT, &1), Ok(101));
    fixture.server.unregister(INCREMENT).unwrap();
    assert_fails(call::<i32>(&client, INCREMENT, &1), ErrorKind::NoProcedure, "");
    assert_fails(fixture.server.unregister(INCREMENT), ErrorKind::NotFound, "not registered");
}

/// The lab's `rpctest` calls from such threads.
pub fn assert_works_on_a_small_stack(address: String) {
    let caller = thread::Builder::new().stack_size(32 << 10).spawn(move || {
        let client = Client::connect(&address, LONG).unwrap();
        assert_eq!(call::<Vec<u8>>(&client, FILL, &200_000).unwrap().len(), 200_000);
    });
    caller.unwrap().join().unwrap();
}

#[test]
fn a_thread_with_a_32_kib_stack_can_call() {
    let fixture = Fixture::new();
    assert_works_on_a_small_stack(fixture.address());
}

#[test]
fn two_handlers_can_stop_their_server_at_once() {
    let server = Arc::new(yfs::rpc::Server::listen("127.0.0.1:0").unwrap());
    let (both_running, (report, stops)) = (Barrier::new(2), crossbeam::channel::unbounded());
    let own = Arc::downgrade(&server);
    let stop = move |call: yfs::rpc::Call| {
        both_running.wait();
        call.reply(0, &());
        report.send(own.upgrade().unwrap().stop(std::time::Duration::MAX)).unwrap();
    };
    server.register(22, stop).unwrap();
    let patience = std::time::Duration::from_secs(60);
    let client = yfs::rpc::Client::connect(&server.address(), patience).unwrap();
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| client.call::<()>(22, &(), patience));
        }
    });
    for _ in 0..2 {
        assert_eq!(stops.recv_timeout(patience), Ok(Ok(())));
    }
}
