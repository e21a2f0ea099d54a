//! What is kept in etcd, and what happens when that is not as the servers left it.

use std::io::{Read, Write, copy};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use yfs::ErrorKind;
use yfs::lock::{Client, Mode, Name};

use crate::cluster::Cluster;
use crate::failover::try_lock;
use crate::network::{Network, run};
use crate::support::wait_until;

fn single_member() -> Cluster {
    let mut cluster = Cluster::plan("http", 1);
    cluster.start_etcd();
    cluster
}

#[test]
fn lock_operations_change_no_state_in_etcd() {
    let cluster = Cluster::start(1);
    let client = cluster.client();
    let _session = client.lock("held").unwrap();
    let state = || {
        let fields = run(&mut cluster.etcdctl("get --prefix /yfs/state/ --write-out=fields"));
        Vec::from_iter(fields.lines().filter(|line| line.contains("ModRevision")).map(String::from))
    };
    let before = state();
    for name in 0..1_000u64 {
        client.lock(name).unwrap().release().unwrap();
    }
    assert_eq!((before.len(), state()), (2, before));
}

#[test]
fn state_larger_than_a_transaction_and_a_page_survives_a_failover() {
    let mut cluster = Cluster::start(2);
    let unleased = Client::connect(&cluster.address("lease=off&timeout=60s")).unwrap();
    let locks = Vec::from_iter((0..2_100u64).map(|id| (Name::from(id), Mode::Exclusive)));
    thread::scope(|scope| {
        for part in locks.chunks(50) {
            scope.spawn(|| unleased.acquire(part, Duration::MAX).unwrap().keep());
        }
    });
    let old = cluster.active();
    cluster.servers[old].terminate();
    let rival = cluster.client();
    rival.lock("free").unwrap().release().unwrap();
    assert!((0..2_100).all(|id| try_lock(&rival, &id.to_string()) == Err(ErrorKind::Retry)));
}

/// Passes connections on to etcd, and keeps all that was sent on each.
fn recording_relay(etcd: String) -> (String, Arc<Mutex<Vec<Vec<u8>>>>) {
    let listener = TcpListener::bind((Network::Etcd.address(Network::TEST), 0)).unwrap();
    let (url, recordings) =
        (format!("http://{}", listener.local_addr().unwrap()), Arc::new(Mutex::new(Vec::new())));
    let kept = recordings.clone();
    thread::spawn(move || {
        for (index, server) in listener.incoming().take(1_000).enumerate() {
            let (mut server, mut etcd, kept) =
                (server.unwrap(), TcpStream::connect(&etcd).unwrap(), kept.clone());
            let (mut answers, mut back) = (etcd.try_clone().unwrap(), server.try_clone().unwrap());
            kept.lock().unwrap().push(Vec::new());
            thread::spawn(move || copy(&mut answers, &mut back));
            thread::spawn(move || {
                let mut bytes = [0; 4096];
                while let Ok(count @ 1..) = server.read(&mut bytes) {
                    kept.lock().unwrap()[index].extend(&bytes[..count]);
                    let _ = etcd.write_all(&bytes[..count]);
                }
            });
        }
    });
    (url, recordings)
}

fn count(bytes: &[u8], part: &str) -> usize {
    memchr::memmem::find_iter(bytes, part).count()
}

#[test]
fn a_write_that_arrives_late_cannot_undo_a_later_one() {
    let mut cluster = single_member();
    let etcd = cluster.url(0).replace("http://", "");
    let (relay, recordings) = recording_relay(etcd.clone());
    cluster.add_server(&relay, &[]);
    let client = cluster.client();
    client.lock("a").unwrap().release().unwrap();
    let early = recordings.lock().unwrap().clone();
    assert!(early.iter().any(|sent| count(sent, "/yfs/state/session/") > 0));
    drop(client);
    wait_until("the session to end", || cluster.keys("/yfs/state/session/").is_empty());

    for sent in early.iter().filter(|sent| count(sent, "/yfs/state/session/") > 0) {
        let mut late = TcpStream::connect(&etcd).unwrap();
        late.set_read_timeout(Some(Duration::from_secs(2))).unwrap();
        late.write_all(sent).unwrap();
        let mut answers = Vec::new();
        wait_until("etcd to run the late requests", || {
            let _ = late.read_to_end(&mut answers);
            count(&answers, "/yfs/leader") > 0
        });
    }
    assert_eq!(cluster.keys("/yfs/state/session/"), [""; 0]);
}

#[test]
fn a_restored_backup_is_refused_until_the_servers_are_restarted() {
    let mut cluster = Cluster::start(2);
    run(&mut cluster.etcdctl_at(&cluster.url(0), "snapshot save backup.db"));
    // Both serve after the backup, so each has seen what it lacks.
    let first = cluster.active();
    cluster.servers[first].terminate();
    let token = cluster.client().lock("a").unwrap().token();
    cluster.servers[first].start();
    cluster.servers[first].wait_for_log("standing by");

    cluster.restore_etcd("backup.db");
    for server in &cluster.servers {
        server.wait_for_log("as after a restore from a backup");
        server.assert_standby();
    }
    for server in &mut cluster.servers {
        server.kill();
    }
    for server in &mut cluster.servers {
        server.start();
    }
    assert!(cluster.client().lock("a").unwrap().token() > token);
}

#[test]
fn each_prefix_is_a_service_of_its_own_and_foreign_keys_are_left_alone() {
    let mut cluster = single_member();
    run(&mut cluster.etcdctl("put /theirs/leader somebody"));
    for prefix in ["/one", "/one/more", "/theirs"] {
        cluster.add_server(&cluster.url(0), &["--etcd-prefix", prefix]);
    }
    wait_until("two services", || cluster.servers[..2].iter().all(|server| server.is_active() == Some(true)));
    cluster.servers[2].wait_for_log("\"/theirs/leader\" is damaged, or belongs to another program");
    assert_eq!(run(&mut cluster.etcdctl("get --print-value-only /theirs/leader")), "somebody\n");
}
