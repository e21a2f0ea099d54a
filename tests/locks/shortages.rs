//! A holder that is short of threads or descriptors, or whose log blocks.

use std::fs;
use std::path::PathBuf;

use tempfile::TempDir;

use crate::actor::Actor;
use crate::proxy::Proxy;
use crate::shim;
use crate::support::*;

/// Decides whether an actor can start threads.
struct Threads(TempDir);

impl Threads {
    fn of_actor(address: &str) -> (Self, Actor) {
        let threads = Self(tempfile::tempdir().unwrap());
        let actor = Actor::spawn(shim::no_threads_while(&mut Actor::command(address), &threads.file()));
        (threads, actor)
    }

    fn file(&self) -> PathBuf {
        self.0.path().join("no-threads")
    }

    fn refuse(&self) {
        fs::write(self.file(), "").unwrap();
    }

    fn allow(&self) {
        fs::remove_file(self.file()).unwrap();
    }
}

#[test]
fn with_any_number_of_threads_or_descriptors_a_client_fails_before_the_grant_or_hears_of_its_loss() {
    let server = server();
    let (operator, address) = (client(&server.address(), ""), format!("{}?lease=1h", server.address()));
    // The loader needs one descriptor besides the standard three.
    for (allow, fewest) in [(shim::allow_threads as fn(&mut _, _) -> &mut _, 0), (shim::allow_descriptors, 4)]
    {
        let enough = (fewest..20).find_map(|count| {
            let mut holder = Actor::spawn(allow(&mut Actor::command(&address), count));
            match holder.ask("on_loss").as_str() {
                "System" => None,
                "0" => Some((count, holder)),
                other => panic!("{other}"),
            }
        });
        let (count, mut holder) = enough.unwrap();
        assert!(count > fewest);
        holder.lock("a");
        operator.break_lock(&"a".into()).unwrap();
        assert_eq!(holder.answer(), "lost a");
    }
}

#[test]
fn every_lock_of_a_lease_that_runs_out_is_reported_with_no_thread_descriptor_or_log() {
    let server = server();
    let proxy = Proxy::to(&server.address());
    let (threads, mut holder) = Threads::of_actor(&format!("{}?{SHORT_LEASE}", proxy.address));
    holder.tell("block_the_log");
    holder.tell("on_loss");
    let names = Vec::from_iter((100..300).map(|id| id.to_string()));
    for name in &names {
        holder.lock(name);
    }
    threads.refuse();
    shim::take_spare_descriptors(holder.process.0.id());
    proxy.go_silent();
    let mut heard = Vec::from_iter(names.iter().map(|_| holder.answer().replace("lost ", "")));
    heard.sort();
    assert_eq!(heard, names);
}

#[test]
fn a_loss_behind_a_slow_one_is_reported_once_a_thread_can_start() {
    let server = server();
    let operator = client(&server.address(), "");
    let (threads, mut holder) = Threads::of_actor(&format!("{}?lease=1h", server.address()));
    holder.tell("on_loss");
    holder.lock("slow");
    holder.lock("a");
    threads.refuse();
    // This break waits for the slow callback, until the test ends the server.
    let impatient = client(&server.address(), "");
    std::thread::spawn(move || impatient.break_lock(&"slow".into()));
    assert_eq!(holder.answer(), "lost slow");
    std::thread::scope(|scope| {
        scope.spawn(|| operator.break_lock(&"a".into()).unwrap());
        eventually("the library learns of the loss", || holder.ask("token a") == "Lost");
        threads.allow();
        assert_eq!(holder.answer(), "lost a");
    });
}

#[test]
fn a_cached_lock_goes_back_with_no_thread_and_a_stuck_flush_holds_up_no_loss() {
    let server = server();
    let other = client(&server.address(), "");
    let (threads, mut holder) = Threads::of_actor(&format!("{}?lease=1h&cache=on", server.address()));
    for name in ["idle", "slow"] {
        holder.lock(name);
        holder.tell(&format!("release {name}"));
    }
    holder.lock("held");
    threads.refuse();
    assert_eq!([holder.ask("on_return"), holder.ask("on_loss")], ["System", "System"]);
    threads.allow();
    holder.tell("on_return");
    holder.tell("on_loss");
    threads.refuse();

    lock_soon(&other, "idle").release().unwrap();
    assert_eq!(holder.answer(), "flushed idle");
    other.start(&exclusive("slow"), FOR_EVER).unwrap();
    assert_eq!(holder.answer(), "flushed slow");
    other.break_lock(&"held".into()).unwrap();
    assert_eq!(holder.answer(), "lost held");
}

#[test]
fn a_holder_reclaims_after_restarts_with_no_thread_or_descriptor_to_spare_and_a_blocked_log() {
    let mut daemon = Daemon::with_state();
    let threads = Threads(tempfile::tempdir().unwrap());
    let mut command = Actor::command(&format!("{}?lease=1h", daemon.address));
    let mut holder =
        Actor::spawn(shim::allow_descriptors(shim::no_threads_while(&mut command, &threads.file()), 32));
    holder.tell("block_the_log");
    let token = holder.lock("a");
    threads.refuse();
    holder.tell("take_descriptors");
    for _ in 0..2 {
        daemon.restart();
        // The server grants nothing until the holder is back.
        let other = client(&daemon.address, "");
        lock_soon(&other, "b").release().unwrap();
        assert_eq!(status(&other, "a").unwrap().holders[0].token, token);
    }
}

#[test]
fn a_blocked_log_holds_up_neither_a_loss_nor_the_next_session() {
    let mut daemon = Daemon::without_state();
    let mut holder = Actor::start(&format!("{}?lease=1h", daemon.address));
    holder.tell("block_the_log");
    holder.tell("on_loss");
    for _ in 0..2 {
        holder.lock("a");
        daemon.restart();
        assert_eq!(holder.answer(), "lost a");
    }
}

#[test]
fn a_search_that_has_no_descriptor_goes_on_once_there_is_one() {
    let (first, second) = (server(), server());
    let proxy = Proxy::to(&first.address());
    let address = format!("{},{}?{SHORT_LEASE}&timeout=1m", proxy.address, second.address());
    let mut holder = Actor::spawn(shim::allow_descriptors(&mut Actor::command(&address), 32));
    holder.tell("on_loss");
    holder.lock("a");
    holder.tell("take_descriptors");
    proxy.go_silent();
    assert_eq!(holder.answer(), "lost a");
    holder.tell("free_descriptors");
    holder.lock("b");
    assert_eq!(second.metrics().unwrap().grants, 1);
}

#[test]
fn a_client_with_no_descriptor_for_its_words_says_so_once_and_still_locks() {
    let daemon = Daemon::on_a_unix_socket();
    let mut holder = Actor::start(&daemon.address);
    holder.tell("show_warnings");
    holder.tell("take_descriptors");
    // The log has a thread of its own, so its line may come on either side of the answer.
    let mut said = [holder.ask("pairs a"), holder.answer()];
    said.sort();
    assert_eq!(said[0], "0");
    assert!(said[1].starts_with("cannot map the server's shared words"), "{said:?}");
    assert!(said[1].ends_with("no descriptor to spare"), "{said:?}");
    holder.tell("pairs a");
}
