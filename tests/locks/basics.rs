//! Acquire, release, modes and several locks, with nothing going wrong.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use yfs::ErrorKind;
use yfs::lock::{Mode, Name, Query, Server};

use crate::support::*;

#[test]
fn one_holder_at_a_time_among_clients_and_their_threads() {
    let server = server();
    let clients =
        ["", "", "cache=on", "lease=off", "poll=off"].map(|options| client(&server.address(), options));
    let inside = AtomicBool::new(false);
    thread::scope(|scope| {
        for client in clients.iter().chain(&clients) {
            scope.spawn(|| {
                for _ in 0..200 {
                    let guard = client.lock("one").unwrap();
                    assert!(!inside.swap(true, SeqCst), "granted twice");
                    thread::yield_now();
                    inside.store(false, SeqCst);
                    guard.release().unwrap();
                }
            });
        }
    });
}

#[test]
fn any_number_of_waiters_are_served_in_order() {
    let server = server();
    let (holder, waiter) = (client(&server.address(), ""), client(&server.address(), ""));
    let guard = holder.lock("queue").unwrap();
    let requests: Vec<_> = (0..2000).map(|_| waiter.start(&exclusive("queue"), FOR_EVER).unwrap()).collect();
    await_waiters(&holder, "queue", 2000);
    let mut last_token = guard.token();
    guard.release().unwrap();
    for request in requests {
        let finished = loop {
            wait_until_readable(&waiter);
            if let Some(finished) = waiter.next().unwrap() {
                break finished;
            }
        };
        assert_eq!(finished.request, request);
        let token = finished.result.unwrap();
        assert!(std::mem::replace(&mut last_token, token) < token);
        waiter.release(&["queue".into()], Some(token)).unwrap();
    }
    assert!(!is_readable(&waiter, Duration::ZERO));
}

fn wait_until_readable(client: &yfs::lock::Client) {
    assert!(is_readable(client, PATIENCE), "the descriptor never became readable");
}

fn is_readable(client: &yfs::lock::Client, timeout: Duration) -> bool {
    use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
    let mut entry = [PollFd::new(client.fd().unwrap(), PollFlags::POLLIN)];
    poll(&mut entry, PollTimeout::try_from(timeout).unwrap()).unwrap() == 1
}

#[test]
fn releasing_what_is_not_held_changes_nothing() {
    let server = server();
    let (holder, other) = (client(&server.address(), ""), client(&server.address(), ""));
    let guard = holder.lock("a").unwrap();
    assert_eq!(kind(other.release(&["a".into()], None)), ErrorKind::NotHeld);
    assert_eq!(kind(holder.release(&["a".into(), "b".into()], None)), ErrorKind::NotHeld);
    assert_eq!(kind(holder.release(&["a".into()], Some(guard.token() + 1))), ErrorKind::NotHeld);
    assert_eq!(kind(try_lock(&other, "a")), ErrorKind::Retry);
    guard.check().unwrap();
}

#[test]
fn the_holder_is_the_client_and_any_thread_may_release() {
    let server = server();
    let client = client(&server.address(), "");
    let token = client.lock(42).unwrap().keep();
    assert_eq!(kind(try_lock(&client, "42")), ErrorKind::Retry);
    assert_eq!(client.token(&"42".into()), Ok(token));
    thread::scope(|scope| scope.spawn(|| client.release(&[42.into()], None)).join()).unwrap().unwrap();
    assert_eq!(kind(client.token(&42.into())), ErrorKind::NotHeld);
    assert!(try_lock(&client, "42").unwrap().token() > token);
    assert_eq!(client.stat(0), Ok(2));
}

#[test]
fn readers_share_and_a_writer_is_not_starved() {
    let server = server();
    let [first, second, writer] = [""; 3].map(|options| client(&server.address(), options));
    let readers =
        [&first, &first, &second].map(|client| client.acquire(&shared("data"), Duration::ZERO).unwrap());
    writer.start(&exclusive("data"), FOR_EVER).unwrap();
    await_waiters(&first, "data", 1);
    assert_eq!(kind(second.acquire(&shared("data"), Duration::ZERO)), ErrorKind::Retry);
    drop(readers);
    finished(&writer).result.unwrap();
}

#[test]
fn several_locks_are_taken_all_or_none() {
    let server = server();
    let (holder, other) = (client(&server.address(), ""), client(&server.address(), ""));
    let both = [exclusive("a"), exclusive("b")].concat();
    let guard = holder.lock("b").unwrap();
    assert_eq!(kind(other.acquire(&both, Duration::from_millis(20))), ErrorKind::Retry);
    try_lock(&holder, "a").unwrap().release().unwrap();
    drop(guard);
    let guard = other.acquire(&both, Duration::ZERO).unwrap();
    assert_eq!(other.token(&"a".into()), other.token(&"b".into()));
    guard.release().unwrap();
    assert_eq!(holder.status(&Query::default()).unwrap(), []);
}

#[test]
fn opposite_orders_do_not_deadlock() {
    let server = server();
    thread::scope(|scope| {
        for (names, options) in [(["a", "b", "c"], ""), (["c", "b", "a"], ""), (["b", "c", "a"], "cache=on")]
        {
            let client = client(&server.address(), options);
            let locks = names.map(|name| (Name::from(name), Mode::Exclusive));
            scope.spawn(move || {
                for _ in 0..200 {
                    client.acquire(&locks, PATIENCE).unwrap().release().unwrap();
                }
            });
        }
    });
}

#[test]
fn names_used_once_leave_nothing_behind_and_their_tokens_still_rise() {
    let server = server();
    let client = client(&server.address(), "");
    let batch = |first: u64| Vec::from_iter((first..first + 50).map(|id| (Name::from(id), Mode::Exclusive)));
    let first_token = client.lock(0).unwrap().token();
    for round in 0..1000 {
        client.acquire(&batch(round * 50), PATIENCE).unwrap().release().unwrap();
    }
    assert_eq!(server.metrics().unwrap().held_locks, 0);
    assert!(client.lock(0).unwrap().token() > first_token + 1000);
}

#[test]
fn status_pages_through_every_lock_in_order() {
    let server = server();
    let client = client(&server.address(), "label=night%20job");
    let mut names: Vec<_> = (0..2500).map(Name::from).collect();
    for names in names.chunks(100) {
        let locks: Vec<_> = names.iter().map(|name| (name.clone(), Mode::Shared)).collect();
        client.acquire(&locks, PATIENCE).unwrap().keep();
    }
    let (mut listed, mut pages) = (Vec::<Name>::new(), 0);
    let mut query = Query::default();
    while let page @ [_, ..] = &*client.status(&query).unwrap() {
        assert_eq!(
            (&*page[0].holders[0].label, page[0].holders[0].pid),
            (&b"night job"[..], std::process::id())
        );
        listed.extend(page.iter().map(|lock| lock.name.clone()));
        query.after = listed.last().cloned();
        pages += 1;
    }
    names.sort();
    assert_eq!((listed, pages), (names, 3));
}

#[test]
fn the_lock_procedures_attach_to_a_programs_own_server() {
    let rpc = yfs::rpc::Server::listen("127.0.0.1:0").unwrap();
    rpc.register(22, |call| call.reply(0, &7)).unwrap();
    let locks = Server::attach(&rpc, "").unwrap();
    client(&rpc.address(), "").lock("a").unwrap().release().unwrap();
    assert_eq!(Server::attach(&rpc, "").err().map(|error| error.kind()), Some(ErrorKind::Invalid));

    drop(locks);
    let caller = Classic::connect(&rpc.address());
    assert_eq!(kind(caller.call(0x7001, 1, PATIENCE)), ErrorKind::Standby);
    assert_eq!(caller.0.call::<i32>(22, &(), PATIENCE).unwrap().value, 7);
}
