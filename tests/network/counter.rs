//! A server whose procedures show how often a call has run.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use crossbeam::channel::{Receiver, unbounded};
use yfs::rpc::{Call, Client, Server};

use crate::support::PATIENCE;

/// Returns how often it has run.
pub const COUNT: u32 = 30;
/// Counts, and hands the call to the test.
pub const HOLD: u32 = 31;

pub struct Counter {
    pub server: Server,
    runs: Arc<AtomicU32>,
    held: Receiver<Call>,
}

impl Counter {
    pub fn at(address: &str) -> Self {
        let (server, runs, (hold, held)) = (Server::listen(address).unwrap(), Arc::default(), unbounded());
        let [counted, holding]: [Arc<AtomicU32>; 2] = [Arc::clone(&runs), Arc::clone(&runs)];
        server.register(COUNT, move |call| call.reply(0, &(counted.fetch_add(1, SeqCst) + 1))).unwrap();
        let keep = move |call| {
            holding.fetch_add(1, SeqCst);
            let _ = hold.send(call);
        };
        server.register(HOLD, keep).unwrap();
        Self { server, runs, held }
    }

    /// On a loopback address of its own, so that no other test can take its place while it restarts.
    pub fn apart() -> Self {
        Self::at(&format!("127.{}.{}.{}:0", fastrand::u8(1..255), fastrand::u8(..), fastrand::u8(1..255)))
    }

    pub fn runs(&self) -> u32 {
        self.runs.load(SeqCst)
    }

    pub fn next_held(&self) -> Call {
        self.held.recv_timeout(PATIENCE).unwrap()
    }
}

pub fn connect(address: &str) -> Client {
    Client::connect(address, PATIENCE).unwrap()
}

pub fn count(client: &Client) -> yfs::Result<u32> {
    client.call(COUNT, &(), PATIENCE).map(|reply| reply.value)
}
