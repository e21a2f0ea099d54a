//! One fault at a time.

use std::thread;
use std::time::Duration;

use nix::sys::signal::Signal;
use yfs::ErrorKind;
use yfs::lock::{Client, Mode, Query};

use crate::cluster::{Cluster, Node};
use crate::network::Network;
use crate::support::{assert_contains, wait_for, wait_until};

const LONG: Duration = Duration::from_secs(90);

pub fn try_lock(client: &Client, name: &str) -> Result<(), ErrorKind> {
    client.acquire(&[(name.into(), Mode::Exclusive)], Duration::ZERO).map(drop).map_err(|error| error.kind())
}

fn wait_for_grants(client: &Client) {
    client.acquire(&[("free".into(), Mode::Exclusive)], LONG).unwrap().release().unwrap();
}

/// Returns the successor's log.
fn holder_and_waiter_outlive(fault: impl FnOnce(&mut Node)) -> String {
    let mut cluster = Cluster::start(2);
    let (holder, waiter) = (cluster.client(), cluster.client());
    let token = holder.lock("a").unwrap().keep();
    let waiting =
        thread::spawn(move || waiter.acquire(&[("a".into(), Mode::Exclusive)], LONG).unwrap().token());
    let status = || holder.status(&Query::named("a")).ok()?.pop().filter(|lock| lock.waiter_count > 0);
    wait_until("the waiter", || status().is_some());

    let old = cluster.active();
    fault(&mut cluster.servers[old]);
    let new = cluster.active_besides(old);
    wait_for_grants(&holder);
    wait_until("the waiter to queue again", || status().is_some());
    assert_eq!(status().unwrap().holders[0].token, token);
    assert_eq!(holder.token(&"a".into()), Ok(token));
    holder.release(&["a".into()], Some(token)).unwrap();
    assert!(waiting.join().unwrap() > token);
    cluster.servers[new].log()
}

#[test]
fn holders_and_waiters_outlive_a_killed_server() {
    assert_contains(&holder_and_waiter_outlive(Node::kill), "has gone silent");
}

#[test]
fn a_terminated_server_hands_over_without_being_waited_out() {
    assert_contains(&holder_and_waiter_outlive(Node::terminate), "has handed over");
}

#[test]
fn a_standby_points_to_the_active_server() {
    let cluster = Cluster::start(2);
    let standby = &cluster.servers[1 - cluster.active()];
    let holder = cluster.client();
    let _held = holder.lock("a").unwrap();
    let client = Client::connect(&format!("{}?timeout=60s", standby.address())).unwrap();
    assert_eq!(try_lock(&client, "a"), Err(ErrorKind::Retry));
}

#[test]
fn a_client_that_knows_only_a_standby_keeps_its_lock_when_the_active_server_stops() {
    let cluster = Cluster::start(2);
    let old = cluster.active();
    let holder = Client::connect(&format!("{}?lease=30s&timeout=60s", cluster.servers[1 - old].address()));
    let holder = holder.unwrap();
    let held = holder.lock("a").unwrap();
    cluster.servers[old].signal(Signal::SIGSTOP);
    cluster.active_besides(old);
    wait_for_grants(&holder);
    held.check().unwrap();
}

#[test]
fn a_server_cut_off_from_etcd_stops_before_its_successor_starts() {
    let cluster = Cluster::start(2);
    let index = cluster.active();
    let old = &cluster.servers[index];
    old.host.cut_from(Network::Etcd);
    let new = &cluster.servers[cluster.active_besides(index)];
    old.assert_standby();
    old.host.reconnect();
    old.wait_for_log(&format!("standing by for {:?}", new.address()));
}

#[test]
fn a_paused_server_wakes_as_a_standby_and_grants_nothing() {
    let cluster = Cluster::start(2);
    let old = cluster.active();
    // It knows only the old server, and has no lease that would end its request.
    let loyal =
        Client::connect(&format!("{}?lease=off&timeout=60s", cluster.servers[old].address())).unwrap();
    // With the name in use, granting it again takes no write that etcd could refuse.
    let shared = [("a".into(), Mode::Shared)];
    loyal.acquire(&shared, LONG).unwrap().keep();
    cluster.servers[old].signal(Signal::SIGSTOP);

    let new = cluster.active_besides(old);
    let holder = Client::connect(&cluster.servers[new].address()).unwrap();
    holder.break_lock(&"a".into()).unwrap();
    let held = holder.lock("a").unwrap();
    loyal.start(&shared, Duration::from_secs(2)).unwrap();
    cluster.servers[old].signal(Signal::SIGCONT);
    cluster.servers[old].assert_standby();
    let finished = wait_for("the request to end", || loyal.next().unwrap());
    assert!(finished.result.is_err());
    held.check().unwrap();
}

#[test]
fn without_etcd_the_service_refuses_and_then_recovers_with_its_locks() {
    let mut cluster = Cluster::start(2);
    let holder = Client::connect(&cluster.address("lease=2m")).unwrap();
    let held = holder.lock("a").unwrap();
    for member in &mut cluster.members[..2] {
        member.kill();
    }
    for server in &cluster.servers {
        server.wait_for_log("not serving: cannot use etcd");
        wait_until("a standby", || server.is_active() == Some(false));
    }
    let refusal = Client::connect(&cluster.address("timeout=1s")).err().unwrap();
    assert_eq!(refusal.kind(), ErrorKind::Standby, "{refusal}");

    for member in &mut cluster.members {
        member.heal();
    }
    let rival = cluster.client();
    wait_for_grants(&rival);
    assert_eq!(try_lock(&rival, "a"), Err(ErrorKind::Retry));
    held.release().unwrap();
}

#[test]
fn an_evicted_holder_cannot_reclaim_from_the_next_server() {
    let mut cluster = Cluster::start(2);
    // With such a lease it would not notice by itself, and the next server would wait for it.
    let holder = Client::connect(&cluster.address("lease=1h")).unwrap();
    let held = holder.lock("a").unwrap();
    let operator = cluster.client();
    operator.force_break(&"a".into()).unwrap();
    assert_eq!(cluster.keys("/yfs/state/session/"), [""; 0]);
    let old = cluster.active();
    cluster.servers[old].kill();
    let next = operator.acquire(&[("a".into(), Mode::Exclusive)], LONG).unwrap();
    assert!(next.token() > held.token());
    wait_until("the holder to hear", || held.check().is_err());
}
