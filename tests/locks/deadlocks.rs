//! Clients that ask to be failed in a deadlock.

use yfs::ErrorKind;
use yfs::lock::{Client, Request, Server};

use crate::support::*;

fn owners<const N: usize>(server: &Server, options: &str) -> [Client; N] {
    std::array::from_fn(|index| client(&server.address(), &format!("deadlock=fail&label=c{index}&{options}")))
}

fn wait_for(client: &Client, request: Request) {
    let name = request.names().next().unwrap().clone();
    let before = client.waiter_count(&name).unwrap();
    client.start_request(&request).unwrap();
    eventually("it queues", || client.waiter_count(&name).unwrap() > before);
}

fn writer(name: &str) -> Request {
    Request::new().lock(name, yfs::lock::Mode::Exclusive)
}

/// Returns once a search has seen all that waits now, by making a deadlock of its own.
fn await_a_search(server: &Server) {
    let [client] = owners(server, "");
    let _held = client.lock("searched").unwrap();
    assert_eq!(kind(client.lock("searched")), ErrorKind::Deadlock);
}

#[test]
fn a_cycle_fails_its_newest_waiter_alone_and_is_described() {
    for options in ["", "cache=on"] {
        let server = server();
        let [first, second, third, bystander] = owners(&server, options);
        let _held = [first.lock("a").unwrap(), second.lock("b").unwrap()];
        let last_held = third.lock("c").unwrap();
        wait_for(&first, writer("b"));
        wait_for(&second, writer("c"));
        wait_for(&bystander, writer("a"));
        let error = third.lock("a").unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Deadlock);
        let text = error.to_string();
        assert!(text.starts_with("deadlock: this client waits for lock a, held by client "), "{text}");
        assert!(text.contains("label c0), which waits for lock b, held by client "), "{text}");
        assert!(text.ends_with("label c1), which waits for lock c, held by this client"), "{text}");

        await_a_search(&server);
        assert_eq!(server.metrics().unwrap().deadlocks, 2);
        drop(last_held);
        finished(&second).result.unwrap();
    }
}

#[test]
fn threads_that_share_a_client_that_did_not_ask_are_no_cycle() {
    let server = server();
    let ([owner], shared_by_threads) = (owners(&server, ""), client(&server.address(), ""));
    let (_a, b) = (owner.lock("a").unwrap(), shared_by_threads.lock("b").unwrap());
    wait_for(&shared_by_threads, writer("a"));
    wait_for(&owner, writer("b"));
    await_a_search(&server);
    drop(b);
    finished(&owner).result.unwrap();
}

#[test]
fn a_cycle_through_a_place_in_a_queue_is_found() {
    let server = server();
    let [reader, queued, late_reader] = owners(&server, "");
    let _held = [reader.acquire(&shared("a"), PATIENCE).unwrap(), late_reader.lock("b").unwrap()];
    wait_for(&queued, writer("a"));
    wait_for(&reader, writer("b"));
    let text = late_reader.acquire(&shared("a"), PATIENCE).unwrap_err().to_string();
    assert!(text.starts_with("deadlock: this client waits for lock a, behind client "), "{text}");
}

#[test]
fn slots_are_a_deadlock_only_when_too_few_can_come_back() {
    let server = server();
    let [first, second, wanting] = owners(&server, "");
    let slot = Request::new().slots("pool", 2, 1);
    let _held = [first.request(&slot).unwrap(), second.request(&slot).unwrap(), wanting.lock("a").unwrap()];
    wait_for(&first, writer("a"));
    wait_for(&wanting, slot);
    await_a_search(&server);
    assert_eq!(server.metrics().unwrap().deadlocks, 1);
    assert_eq!(kind(second.lock("a")), ErrorKind::Deadlock);
}

#[test]
fn an_upgrade_can_close_a_cycle() {
    let server = server();
    let [upgrader, reader] = owners(&server, "");
    let mut guard = upgrader.acquire(&shared("a"), PATIENCE).unwrap();
    let _held = [reader.acquire(&shared("a"), PATIENCE).unwrap(), upgrader.lock("b").unwrap()];
    wait_for(&reader, writer("b"));
    assert_eq!(kind(guard.upgrade(PATIENCE)), ErrorKind::Deadlock);
    guard.check().unwrap();
}

#[test]
fn a_cycle_that_closes_during_an_outage_is_found_after_the_restart() {
    let mut daemon = Daemon::with_state();
    let clients = [(); 2].map(|()| client(&daemon.address, "deadlock=fail&lease=100s"));
    let _held = [clients[0].lock("a").unwrap(), clients[1].lock("b").unwrap()];
    daemon.process.kill();
    clients[0].start(&exclusive("b"), FOR_EVER).unwrap();
    clients[1].start(&exclusive("a"), FOR_EVER).unwrap();
    daemon.restart();
    let mut ended = None;
    eventually("one is failed", || {
        ended = clients.iter().find_map(|client| client.next().unwrap());
        ended.is_some()
    });
    assert_eq!(kind(ended.unwrap().result), ErrorKind::Deadlock);
}
