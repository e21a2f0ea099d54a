//! A server with the lab's test procedures, and ways to wait.

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};
use std::{env, thread};

use yfs::rpc::{Call, Client, Decode, Encode, Server};
use yfs::{Error, ErrorKind, Result};

/// Reached only when a test fails.
pub const LONG: Duration = Duration::from_secs(60);
/// For calls that are meant to time out.
pub const SHORT: Duration = Duration::from_millis(50);

pub const JOIN: u32 = 22;
pub const INCREMENT: u32 = 23;
pub const FILL: u32 = 25;
/// Returns how often it has run.
pub const COUNT: u32 = 30;
/// Hands the call to the test, to answer when it likes.
pub const HOLD: u32 = 31;

pub struct Fixture {
    pub server: Server,
    runs: Arc<AtomicI32>,
    held: Receiver<Call>,
}

impl Fixture {
    pub fn new() -> Self {
        Self::at("0")
    }

    pub fn at(address: &str) -> Self {
        let server = Server::listen(address).unwrap();
        serve(&server, JOIN, |(left, right): (String, String)| left + &right);
        serve(&server, INCREMENT, |number: i32| number + 1);
        serve(&server, FILL, |length: u32| vec![b'x'; length as usize]);
        let runs = Arc::new(AtomicI32::new(0));
        let counter = runs.clone();
        serve(&server, COUNT, move |(): ()| counter.fetch_add(1, Ordering::SeqCst) + 1);
        let (hold, held) = channel();
        server.register(HOLD, move |call| drop(hold.send(call))).unwrap();
        Self { server, runs, held }
    }

    pub fn address(&self) -> String {
        self.server.address()
    }

    pub fn client(&self) -> Client {
        Client::connect(&self.address(), LONG).unwrap()
    }

    pub fn runs(&self) -> i32 {
        self.runs.load(Ordering::SeqCst)
    }

    pub fn next_held(&self) -> Call {
        self.held.recv_timeout(LONG).unwrap()
    }

    /// Waits for the running handlers first, so that none is missed.
    pub fn stop_and_assert_none_held(&self) {
        self.server.stop(LONG).unwrap();
        assert!(self.held.try_recv().is_err(), "a call ran twice");
    }

    pub fn assert_serves(&self) {
        assert_works(&self.client());
    }
}

pub fn serve<A: Decode, R: Encode>(
    server: &Server,
    procedure: u32,
    function: impl Fn(A) -> R + Send + Sync + 'static,
) {
    let handler = move |call: Call| match call.decode() {
        Ok(arguments) => call.reply(0, &function(arguments)),
        Err(error) => call.fail(error),
    };
    server.register(procedure, handler).unwrap();
}

pub fn call<R: Decode>(client: &Client, procedure: u32, arguments: &(impl Encode + ?Sized)) -> Result<R> {
    client.call(procedure, arguments, LONG).map(|reply| reply.value)
}

#[track_caller]
pub fn assert_works(client: &Client) {
    assert_eq!(call(client, INCREMENT, &41), Ok(42));
}

#[track_caller]
pub fn assert_fails<T>(result: Result<T>, kind: ErrorKind, words: &str) {
    let error: Error = result.err().expect("it should have failed");
    assert!(error.kind() == kind && error.to_string().contains(words), "not {kind:?} {words:?}: {error:?}");
}

#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < LONG, "the condition never came true");
        thread::sleep(Duration::from_millis(5));
    }
}

/// An address where nothing listens, and nothing can start to while the socket lives.
pub fn dead_address() -> (socket2::Socket, String) {
    let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    socket.bind(&"127.0.0.1:0".parse::<std::net::SocketAddr>().unwrap().into()).unwrap();
    let address = socket.local_addr().unwrap().as_socket().unwrap().to_string();
    (socket, address)
}

/// Runs the current test's `body` in a process of its own, after a line of shell that sets its
/// environment or limits. Returns what it printed, or `None` inside that process.
pub fn in_own_process(setup: &str, body: impl FnOnce()) -> Option<String> {
    run_in(own_process(setup), body)
}

pub fn own_process(setup: &str) -> Command {
    let mut command = Command::new("sh");
    command
        .args(["-c", &format!("{setup}\nexec \"$0\" --exact --include-ignored --nocapture \"$1\"")])
        .arg(env::current_exe().unwrap())
        .arg(thread::current().name().unwrap())
        .env("YFS_TEST_CHILD", "1");
    command
}

pub fn run_in(mut own_process: Command, body: impl FnOnce()) -> Option<String> {
    if env::var_os("YFS_TEST_CHILD").is_some() {
        body();
        return None;
    }
    let output = own_process.output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout).into_owned();
    let complaints = String::from_utf8_lossy(&output.stderr);
    assert!(printed.contains("ok. 1 passed"), "{}\n{printed}\n{complaints}", output.status);
    Some(printed)
}

pub fn resident_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}
