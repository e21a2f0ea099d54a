//! A server that is short of threads, descriptors or memory, or whose log is not read.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::sync::{Mutex, mpsc};
use std::{env, iter};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use yfs::ErrorKind;
use yfs::rpc::{Client, Server};

use crate::raw::{ClassicClient, Wire, frame, reply, word, words};
use crate::shim;
use crate::support::*;

#[test]
fn a_thread_that_cannot_start_fails_only_what_needed_it() {
    let directory = tempfile::tempdir().unwrap();
    let mut command = own_process("");
    shim::no_threads_while(&mut command, &directory.path().join("no-threads"));
    run_in(command, || {
        let file = PathBuf::from(env::var_os("NO_THREADS_FILE").unwrap());
        let address = format!("unix:{}", file.with_file_name("socket").display());
        let fixture = Fixture::new();
        fs::write(&file, "").unwrap();
        assert_fails(Server::listen(&address), ErrorKind::System, "start a server's thread");
        let client = fixture.client();
        assert_fails(call::<i32>(&client, COUNT, &()), ErrorKind::System, "start a thread");
        fs::remove_file(&file).unwrap();
        assert_eq!(call(&client, COUNT, &()), Ok(1));
        Fixture::at(&address).assert_serves();
    });
}

#[test]
fn a_server_that_lacks_any_of_its_descriptors_fails_to_start_and_keeps_none() {
    in_own_process("ulimit -n 64", || {
        let take_all = || Vec::from_iter(iter::from_fn(|| File::open("/dev/null").ok()));
        let (mut hoard, mut spare) = (take_all(), 0);
        while let Err(error) = Server::listen("0") {
            assert_fails(Err::<(), _>(error), ErrorKind::System, "Too many open files");
            assert_eq!(take_all().len(), spare);
            hoard.pop().unwrap();
            spare += 1;
        }
        assert!(spare >= 4);
    });
}

#[test]
fn a_newcomer_that_cannot_even_be_turned_away_is_served_once_descriptors_return() {
    in_own_process("", || {
        let fixture = Fixture::new();
        let established = fixture.client();
        let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
        let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
        setrlimit(Resource::RLIMIT_NOFILE, 3, hard).unwrap();
        socket.connect(&fixture.address().parse::<std::net::SocketAddr>().unwrap().into()).unwrap();
        for _ in 0..10 {
            assert_works(&established);
        }
        setrlimit(Resource::RLIMIT_NOFILE, soft, hard).unwrap();
        let request = frame([1, INCREMENT, 0, 0, 0], &words(&[1]));
        assert_eq!(Wire(socket.into()).exchange(&request), reply(1, 0, &[2]));
    });
}

/// Says that a line has come, and then blocks for as long as the gate is held.
struct StuckLog(mpsc::Sender<()>);

static GATE: Mutex<()> = Mutex::new(());

impl log::Log for StuckLog {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, _: &log::Record<'_>) {
        let _ = self.0.send(());
        drop(GATE.lock());
    }

    fn flush(&self) {}
}

#[test]
fn a_log_that_blocks_holds_up_neither_end() {
    in_own_process("", || {
        let (line, lines) = mpsc::channel();
        log::set_logger(Box::leak(Box::new(StuckLog(line)))).unwrap();
        log::set_max_level(log::LevelFilter::Debug);
        let fixture = Fixture::new();
        let _held = GATE.lock();
        for _ in 0..300 {
            let mut wire = Wire::connect(&fixture.address());
            assert_eq!(word(&wire.exchange(&words(&[3])), 2) as i32, -2);
        }
        lines.recv_timeout(LONG).unwrap();
        let client = Client::connect(&fixture.address(), LONG).unwrap();
        client.set_reachable(false).unwrap();
        client.set_reachable(true).unwrap();
        assert_works(&client);
    });
}

#[test]
fn half_sent_frames_share_a_limit_that_spares_small_callers_and_the_first_comers() {
    in_own_process("", || {
        let fixture = Fixture::new();
        let mut bystander = ClassicClient::bind(&fixture.address(), 7);
        let (before, request) = (resident_bytes(), frame([1, INCREMENT, 0, 0, 0], &vec![0; (10 << 20) - 24]));
        let (most, last) = request.split_at(request.len() - 100);
        let (mut first, mut others) = (Wire::connect(&fixture.address()), Vec::new());
        first.send(most);
        for (xid, byte) in (2..).zip(&last[..80]) {
            let mut wire = Wire::connect(&fixture.address());
            // The server closes those that it has no room for.
            let _ = wire.0.write_all(most);
            others.push(wire);
            first.send(&[*byte]);
            assert_eq!(bystander.call(xid, xid - 1, INCREMENT, &[1]), reply(xid, 0, &[2]));
        }
        assert!(resident_bytes() < before + (640 << 20));
        assert_eq!(first.exchange(&last[80..]), reply(1, -2, &[]));
    });
}
