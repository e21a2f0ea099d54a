//! A loopback relay that counts its connections, and can swallow or close them.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::Instant;

pub struct Relay {
    pub address: String,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    accepted: Vec<Instant>,
    /// Connections numbered below these lose their requests, and their replies.
    swallowed: [usize; 2],
    sockets: Vec<TcpStream>,
    closes: bool,
    stopped: bool,
}

impl Relay {
    pub fn to(server: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let relay = Self { address: listener.local_addr().unwrap().to_string(), state: Arc::default() };
        let (server, shared) = (server.to_owned(), relay.state.clone());
        thread::spawn(move || {
            for (number, client) in listener.incoming().flatten().enumerate() {
                let mut state = shared.lock().unwrap();
                state.accepted.push(Instant::now());
                if state.stopped {
                    return;
                }
                if !state.closes {
                    let server = TcpStream::connect(&server).unwrap();
                    for (way, (from, to)) in [(&client, &server), (&server, &client)].into_iter().enumerate()
                    {
                        let shared = shared.clone();
                        forward(from, to, move || number < shared.lock().unwrap().swallowed[way]);
                    }
                    state.sockets.extend([client, server]);
                }
            }
        });
        relay
    }

    pub fn accepted(&self) -> Vec<Instant> {
        self.state().accepted.clone()
    }

    /// For the connections so far. They stay open, and new ones work.
    pub fn swallow(&self, requests: bool) {
        let mut state = self.state();
        let count = state.accepted.len();
        state.swallowed = [if requests { count } else { 0 }, count];
    }

    /// Like a proxy whose server is down: closes every connection, and each new one.
    pub fn close_all(&self) {
        let mut state = self.state();
        state.closes = true;
        for socket in state.sockets.drain(..) {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.close_all();
        self.state().stopped = true;
        // Wakes the accepting thread.
        let _ = TcpStream::connect(&self.address);
    }
}

fn forward(from: &TcpStream, to: &TcpStream, swallows: impl Fn() -> bool + Send + 'static) {
    let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
    to.set_nodelay(true).unwrap();
    thread::spawn(move || {
        let mut buffer = [0; 4096];
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            if !swallows() && to.write_all(&buffer[..count]).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Both);
    });
}
