//! A server with a state directory, when it is short of descriptors or of disk.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::symlink;
use std::process::{Command, Stdio};

use yfs::ErrorKind;

use crate::actor::Actor;
use crate::shim;
use crate::support::*;

#[test]
fn with_no_descriptor_to_spare_a_dead_holders_lock_passes_on_and_that_is_stored() {
    let mut daemon = Daemon::with_state();
    let mut holder = Actor::start(&format!("{}?{SHORT_LEASE}", daemon.address));
    let first = holder.lock("a");
    let waiter = client(&daemon.address, "lease=1h");
    shim::take_spare_descriptors(daemon.process.0.id());
    holder.process.kill();
    let guard = lock_soon(&waiter, "a");
    assert!(guard.token() > first);

    // The waiter's session was stored during the shortage, or it could not reclaim.
    daemon.restart();
    let rival = client(&daemon.address, "");
    lock_soon(&rival, "b").release().unwrap();
    assert_eq!(kind(try_lock(&rival, "a")), ErrorKind::Retry);
    guard.release().unwrap();
}

#[test]
fn a_dead_holders_lock_waits_for_a_failing_store_and_the_log_says_when_it_heals() {
    let directory = tempfile::tempdir().unwrap();
    let (log, draft) = (directory.path().join("log"), directory.path().join("state/state.new"));
    let mut command = Command::new(env!("CARGO_BIN_EXE_lock_server"));
    command.args(["127.0.0.1:0", "--state", "state"]).current_dir(&directory);
    let mut server =
        Process(command.stdout(Stdio::piped()).stderr(File::create(&log).unwrap()).spawn().unwrap());
    let banner = BufReader::new(server.0.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
    let address = banner.rsplit(' ').next().unwrap();
    let logged = |words: &str| fs::read_to_string(&log).unwrap().matches(words).count();

    let waiter = client(address, "lease=1h");
    waiter.lock("b").unwrap().release().unwrap();
    let mut holder = Actor::start(&format!("{address}?{SHORT_LEASE}"));
    let first = holder.lock("a");
    symlink("/dev/full", &draft).unwrap();
    holder.process.kill();
    eventually("the log names the failure", || logged("No space left") > 0);
    // After a restart its session could still reclaim the lock.
    assert_eq!(kind(try_lock(&waiter, "a")), ErrorKind::Retry);
    assert!(waiter.condition().unwrap().store_failure.unwrap().contains("No space left"));

    fs::remove_file(&draft).unwrap();
    assert!(lock_soon(&waiter, "a").token() > first);
    assert_eq!(waiter.condition().unwrap().store_failure, None);
    eventually("the log says that it has healed", || logged("can be written again") > 0);
    assert_eq!((logged("No space left"), logged("can be written again")), (1, 1));
}
