//! A holder's value, and those who read or watch it.

use std::time::Duration;

use yfs::ErrorKind;
use yfs::lock::{Client, Guard, MAX_VALUE_BYTES, Mode, Request, Watch};

use crate::proxy::Proxy;
use crate::support::*;

fn candidacy(value: &str) -> Request {
    Request::new().lock("api", Mode::Exclusive).value(value).timeout(PATIENCE)
}

fn lead<'a>(client: &'a Client, value: &str) -> Guard<'a> {
    client.request(&candidacy(value)).unwrap()
}

fn next(client: &Client, watch: &mut Watch) -> Option<String> {
    client.next_leader(watch, PATIENCE).unwrap().map(|leader| String::from_utf8(leader.value).unwrap())
}

#[test]
fn anyone_reads_the_value_with_its_token() {
    let server = server();
    let (holder, reader) = (client(&server.address(), "cache=on"), client(&server.address(), ""));
    assert_eq!(reader.leader(&"api".into()).unwrap(), None);
    let guard = lead(&holder, "a:1");
    let leader = reader.leader(&"api".into()).unwrap().unwrap();
    assert_eq!((leader.token, &*leader.value), (guard.token(), &b"a:1"[..]));

    guard.set_value(&[0xff; MAX_VALUE_BYTES]).unwrap();
    assert_eq!(kind(guard.set_value(&[0; MAX_VALUE_BYTES + 1])), ErrorKind::Limit);
    assert_eq!(reader.leader(&"api".into()).unwrap().unwrap().value, [0xff; MAX_VALUE_BYTES]);
    drop(guard);
    assert_eq!(reader.leader(&"api".into()).unwrap(), None, "a grant with a value was cached");
}

#[test]
fn an_event_loop_hears_of_each_change_and_can_cancel() {
    let server = server();
    let (holder, watcher) = (client(&server.address(), ""), client(&server.address(), ""));
    let mut watch = Watch::new("api");
    assert_eq!(next(&watcher, &mut watch), None);
    assert_eq!(kind(watcher.next_leader(&mut watch, Duration::from_millis(20))), ErrorKind::Retry);

    let request = watcher.start_watch(&mut watch, FOR_EVER).unwrap();
    assert_eq!(kind(watcher.start_watch(&mut watch, FOR_EVER)), ErrorKind::Invalid);
    let guard = lead(&holder, "a");
    let news = finished(&watcher);
    assert_eq!((news.request, news.result), (request, Ok(guard.token())));
    // News that was never looked at comes again.
    assert_eq!(next(&watcher, &mut watch).unwrap(), "a");

    watcher.start_watch(&mut watch, FOR_EVER).unwrap();
    guard.set_value(b"b").unwrap();
    finished(&watcher).result.unwrap();
    assert_eq!(watch.leader().unwrap().value, b"b");

    let request = watcher.start_watch(&mut watch, FOR_EVER).unwrap();
    eventually("it waits at the server", || server.metrics().unwrap().watchers == 1);
    watcher.cancel_request(request).unwrap();
    assert_eq!(kind(finished(&watcher).result), ErrorKind::Cancelled);
    eventually("the server forgets it", || server.metrics().unwrap().watchers == 0);
}

#[test]
fn a_candidate_whose_lease_ends_gets_an_error_and_never_a_victory() {
    let server = server();
    let proxy = Proxy::to(&server.address());
    let (leader, candidate) = (client(&server.address(), ""), client(&proxy.address, SHORT_LEASE));
    let guard = lead(&leader, "a");
    candidate.start_request(&candidacy("b")).unwrap();
    await_waiters(&leader, "api", 1);
    proxy.go_silent();
    await_waiters(&leader, "api", 0);
    drop(guard);
    proxy.heal();
    assert_eq!(kind(finished(&candidate).result), ErrorKind::Lost);
    assert_eq!(leader.leader(&"api".into()).unwrap(), None);
}

#[test]
fn a_leader_that_resigns_keeps_the_lock_until_it_releases() {
    let server = server();
    let (leader, successor) = (client(&server.address(), ""), client(&server.address(), ""));
    let guard = lead(&leader, "a");
    assert!(!guard.has_waiters().unwrap());
    successor.start_request(&candidacy("b")).unwrap();
    eventually("it learns of the waiter", || guard.has_waiters().unwrap());

    guard.set_value(b"").unwrap();
    assert_eq!(kind(leader.cancel(&"api".into())), ErrorKind::NotFound);
    assert_eq!(successor.leader(&"api".into()).unwrap().unwrap().token, guard.token());
    assert!(successor.next().unwrap().is_none());
    guard.release().unwrap();
    finished(&successor).result.unwrap();
}

#[test]
fn watchers_hear_of_a_dead_leaders_vacancy() {
    let server = server();
    let proxy = Proxy::to(&server.address());
    let (leader, watcher) = (client(&proxy.address, SHORT_LEASE), client(&server.address(), ""));
    let (_guard, mut watch) = (lead(&leader, "a"), Watch::new("api"));
    assert_eq!(next(&watcher, &mut watch).unwrap(), "a");
    proxy.go_silent();
    assert_eq!(next(&watcher, &mut watch), None);
}

#[test]
fn a_watcher_cut_off_through_two_changes_ends_at_the_present_leader() {
    let server = server();
    let proxy = Proxy::to(&server.address());
    let (holder, watcher) = (client(&server.address(), ""), client(&proxy.address, "timeout=5s"));
    let (first, mut watch) = (lead(&holder, "a"), Watch::new("api"));
    assert_eq!(next(&watcher, &mut watch).unwrap(), "a");
    proxy.go_silent();
    watcher.start_watch(&mut watch, FOR_EVER).unwrap();
    drop(first);
    drop(lead(&holder, "b"));
    let _third = lead(&holder, "c");
    proxy.heal();
    finished(&watcher).result.unwrap();
    assert_eq!(watch.leader().unwrap().value, b"c");
}

#[test]
fn a_restart_shows_a_watcher_no_vacancy_and_keeps_the_latest_value() {
    let mut daemon = Daemon::with_state();
    let (holder, watcher) = (client(&daemon.address, "lease=100s"), client(&daemon.address, ""));
    let (guard, mut watch) = (lead(&holder, "a"), Watch::new("api"));
    guard.set_value(b"b").unwrap();
    assert_eq!(next(&watcher, &mut watch).unwrap(), "b");
    watcher.start_watch(&mut watch, FOR_EVER).unwrap();
    daemon.restart();
    assert_eq!(watcher.leader(&"api".into()).unwrap().unwrap().value, b"b");
    guard.set_value(b"c").unwrap();
    finished(&watcher).result.unwrap();
    assert_eq!(watch.leader().unwrap().value, b"c");
}

#[test]
fn no_number_of_minimum_holds_hides_the_leader() {
    let server = server();
    let client = client(&server.address(), "");
    let shared = || Request::new().lock("api", Mode::Shared).timeout(PATIENCE);
    for _ in 0..1100 {
        client.request(&shared().at_least(Duration::from_secs(3600))).unwrap().release().unwrap();
    }
    assert_eq!(client.leader(&"api".into()).unwrap(), None);
    let guard = client.request(&shared().value("a")).unwrap();
    assert_eq!(client.leader(&"api".into()).unwrap().unwrap().token, guard.token());
}
