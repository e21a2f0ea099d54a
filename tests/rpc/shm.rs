//! Shared memory under `unix:`. A test that counts mappings has a process of its own.

use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::{iter, thread};

use tempfile::TempDir;
use yfs::rpc::Client;

use crate::raw::{frame, receive, word, words};
use crate::support::*;

const SHARE_MEMORY: u32 = 0xffff_ff04;

fn local(options: &str) -> (Fixture, TempDir) {
    let directory = tempfile::tempdir().unwrap();
    (Fixture::at(&format!("unix:{}/socket?{options}", directory.path().display())), directory)
}

/// Its first call brings the memory, and the second goes through it.
fn connect(address: &str) -> Client {
    let client = Client::connect(address, LONG).unwrap();
    assert_works(&client);
    assert_works(&client);
    client
}

/// Both ends are in this process, so a connection has two.
fn mappings() -> Vec<Range<u64>> {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let address = |digits| u64::from_str_radix(digits, 16).unwrap();
    let ranges = maps.lines().filter(|line| line.contains("yfs-rings")).map(|line| {
        let (start, end) = line.split_once(' ').unwrap().0.split_once('-').unwrap();
        address(start)..address(end)
    });
    ranges.collect()
}

#[track_caller]
fn assert_carries_bulk(client: &Client) {
    let (left, right) = ("abcdefg".repeat(300_000), "xyz".repeat(100_001));
    assert!(call(client, JOIN, &(&left, &right)) == Ok(left + &right));
}

#[test]
fn a_connection_has_memory_while_it_lasts_unless_an_end_says_off() {
    in_own_process("", || {
        for (server, client, expected) in [
            ("", "", 2),
            ("poll=off", "poll=off", 2),
            ("shm=off", "", 0),
            ("", "shm=off", 0),
            ("", "retransmit=off", 0),
        ] {
            let (fixture, _directory) = local(server);
            let client = connect(&format!("{}?{client}", fixture.address()));
            assert_carries_bulk(&client);
            assert_eq!(mappings().len(), expected);
            drop(client);
            wait_until(|| mappings().is_empty());
        }
    });
}

#[test]
fn threads_and_more_clients_than_are_polled_get_their_own_replies() {
    let (fixture, _directory) = local("");
    let clients = Vec::from_iter((0..80).map(|_| connect(&fixture.address())));
    thread::scope(|scope| {
        for first in 0..8 {
            let clients = &clients;
            scope.spawn(move || {
                for (number, client) in (first * 1000..).zip(clients.iter().cycle().take(400)) {
                    assert_eq!(call(client, INCREMENT, &number), Ok(number + 1));
                    assert_eq!(call(&clients[0], INCREMENT, &-number), Ok(1 - number));
                }
                assert_eq!(call(&clients[0], FILL, &400_000), Ok(vec![b'x'; 400_000]));
            });
        }
    });
}

#[test]
fn overwritten_memory_costs_its_client_one_connection_and_others_nothing() {
    in_own_process("", || {
        let (fixture, _directory) = local("");
        let (bystander, theirs) = (connect(&fixture.address()), mappings());
        let client = connect(&fixture.address());
        let memory = File::options().write(true).open("/proc/self/mem").unwrap();
        for (runs, byte) in (1..).zip([0xff, 0x55, 1]) {
            wait_until(|| call::<i32>(&client, INCREMENT, &1).is_ok() && mappings().len() == 4);
            assert_works(&client);
            let ours = mappings().into_iter().find(|range| !theirs.contains(range)).unwrap();
            memory.write_all_at(&[byte; 4096], ours.start).unwrap();
            assert_works(&bystander);
            assert_eq!(call(&client, COUNT, &()), Ok(runs));
        }
        assert!(theirs.iter().all(|range| mappings().contains(range)));
    });
}

#[test]
fn calls_run_once_under_loss_and_each_new_connection_gets_memory() {
    in_own_process("export RPC_LOSSY=5", || {
        let (fixture, _directory) = local("");
        let client = fixture.client();
        for runs in 1..=500 {
            assert_eq!(call(&client, COUNT, &()), Ok(runs));
        }
        wait_until(|| call::<i32>(&client, INCREMENT, &1).is_ok() && mappings().len() == 2);
    });
}

#[test]
fn a_forwarded_socket_loses_the_descriptor_and_works() {
    in_own_process("", || {
        let (_fixture, directory) = local("");
        let [server, forwarded] = ["socket", "forwarded"].map(|name| directory.path().join(name));
        let listener = UnixListener::bind(&forwarded).unwrap();
        thread::spawn(move || {
            let (near, far) = (listener.accept().unwrap().0, UnixStream::connect(server).unwrap());
            thread::scope(|scope| {
                scope.spawn(|| io::copy(&mut &near, &mut &far));
                io::copy(&mut &far, &mut &near)
            })
        });
        let client = connect(&format!("unix:{}", forwarded.display()));
        assert_carries_bulk(&client);
        assert_eq!(mappings().len(), 1);
    });
}

#[test]
fn an_end_without_a_free_descriptor_stays_on_the_socket() {
    in_own_process("ulimit -n 64", || {
        let (fixture, _directory) = local("");
        let client = fixture.client();
        let hoard = Vec::from_iter(iter::from_fn(|| File::open("/dev/null").ok()));
        assert_works(&client);
        drop(hoard);
        assert_carries_bulk(&client);
        assert_eq!(mappings(), []);
    });
}

#[test]
fn a_limit_on_the_size_of_files_does_not_kill_the_server() {
    in_own_process("ulimit -f 1", || {
        let (fixture, _directory) = local("");
        assert_carries_bulk(&connect(&fixture.address()));
        assert_eq!(mappings(), []);
    });
}

#[test]
fn a_server_gives_only_the_sizes_that_it_knows_once_and_within_its_budget() {
    in_own_process("", || {
        let (_fixture, directory) = local("");
        let ask = |sizes: &[&[u32]]| {
            let mut socket = UnixStream::connect(directory.path().join("socket")).unwrap();
            for size in sizes {
                socket.write_all(&frame([1, SHARE_MEMORY, 0, 0, 0], &words(size))).unwrap();
                socket.write_all(&frame([2, INCREMENT, 0, 0, 0], &words(&[41]))).unwrap();
                assert_eq!(word(&receive(&mut socket), 6), 42);
            }
            socket
        };
        let _refused = ask(&[&[], &[0], &[4096], &[10_000], &[1 << 30], &[8192, 0]]);
        assert_eq!(mappings(), []);
        let mut sockets = Vec::from_iter((0..513).map(|_| ask(&[&[256 << 10], &[256 << 10]])));
        assert_eq!(mappings().len(), 512);
        sockets.swap_remove(0);
        wait_until(|| mappings().len() == 511);
        let _late = ask(&[&[256 << 10]]);
        assert_eq!(mappings().len(), 512);
    });
}

#[test]
fn a_stopping_server_sends_a_reply_that_is_larger_than_the_ring() {
    let (fixture, _directory) = local("");
    let client = connect(&fixture.address());
    thread::scope(|scope| {
        let calling = scope.spawn(|| call::<Vec<u8>>(&client, HOLD, &()));
        fixture.next_held().reply(0, &vec![7u8; 3 << 20]);
        fixture.server.stop(LONG).unwrap();
        assert!(calling.join().unwrap() == Ok(vec![7; 3 << 20]));
    });
}

#[test]
fn a_backlog_that_fills_the_ring_hundreds_of_times_needs_no_new_connection() {
    in_own_process("", || {
        let (fixture, _directory) = local("");
        let client = connect(&fixture.address());
        // Each line has its memory's inode, which a new connection's would not share.
        let rings = || {
            let maps = fs::read_to_string("/proc/self/maps").unwrap();
            Vec::from_iter(maps.lines().filter(|line| line.contains("yfs-rings")).map(String::from))
        };
        let (before, reply) = (rings(), vec![7u8; 8 << 20]);
        thread::scope(|scope| {
            let calls = [(); 12].map(|()| scope.spawn(|| call::<Vec<u8>>(&client, HOLD, &())));
            for held in [(); 12].map(|()| fixture.next_held()) {
                held.reply(0, &reply);
            }
            for calling in calls {
                assert!(calling.join().unwrap().as_ref() == Ok(&reply));
            }
        });
        assert_eq!(rings(), before);
    });
}
