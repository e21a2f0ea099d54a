//! A server on etcd, when it is short of descriptors or threads.

use std::time::Duration;

use yfs::lock::Mode;

use crate::cluster::{Cluster, program};
use crate::network::Network;
use crate::shim;
use crate::support::{LOCK_SERVER, Process, YFS, assert_contains, wait_for};

/// Starts a holder, calls `starve`, and kills the holder.
fn a_dead_holders_lock_passes_on(cluster: &Cluster, starve: impl FnOnce()) {
    let waiter = cluster.client();
    let mut command = program(YFS, &cluster.directory);
    command.args([
        "lock",
        "--server",
        &cluster.address("lease=3s"),
        "a",
        "sh",
        "-c",
        "echo held; exec sleep 600",
    ]);
    let holder = Process::start(&mut command);
    wait_for("the holder", || holder.stdout().find("held"));
    starve();
    drop(holder);
    waiter.acquire(&[("a".into(), Mode::Exclusive)], Duration::from_secs(90)).unwrap().release().unwrap();
}

#[test]
fn with_no_descriptor_to_spare_a_dead_holders_lock_passes_on() {
    let cluster = Cluster::start(1);
    a_dead_holders_lock_passes_on(&cluster, || shim::take_spare_descriptors(cluster.servers[0].pid()));
}

#[test]
fn with_no_thread_to_spare_a_dead_holders_lock_passes_on() {
    let mut cluster = Cluster::start(1);
    let switch = cluster.directory.path().join("no-threads");
    shim::no_threads_while(&mut cluster.servers[0].command, &switch);
    cluster.servers[0].start();
    cluster.active();
    a_dead_holders_lock_passes_on(&cluster, || std::fs::write(&switch, "").unwrap());
}

#[test]
fn each_failed_thread_start_is_a_refusal_that_names_it() {
    Network::create_both();
    let directory = tempfile::tempdir().unwrap();
    for threads in 0..20 {
        let mut command = program(LOCK_SERVER, &directory);
        command.args(["127.0.0.1:0", "--etcd", "http://127.0.0.1:1"]);
        let server = Process::start(shim::allow_threads(&mut command, threads));
        let started = || server.stdout().contains("listening");
        wait_for("a start or a refusal", || (started() || server.stderr().contains("cannot")).then_some(()));
        if started() {
            assert!(threads >= 3, "the network, the store and its lookups each need a thread");
            return;
        }
        assert_contains(&server.stderr(), "thread");
        assert!(!server.stderr().contains("panicked"), "{}", server.stderr());
    }
    panic!("it never started");
}
