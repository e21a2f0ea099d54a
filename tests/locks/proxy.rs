//! A loopback proxy that loses traffic on demand.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;

#[derive(Default)]
pub struct Faults {
    /// Bytes are swallowed, and nobody is told.
    pub drop_requests: AtomicBool,
    pub drop_replies: AtomicBool,
    pub dropped_reads: AtomicUsize,
    stopped: AtomicBool,
    sockets: Mutex<Vec<TcpStream>>,
}

pub struct Proxy {
    pub address: String,
    pub faults: Arc<Faults>,
}

impl Proxy {
    pub fn to(server: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let faults = Arc::<Faults>::default();
        let (server, shared) = (server.to_owned(), faults.clone());
        thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !shared.stopped.load(SeqCst)) {
                let Ok(server) = TcpStream::connect(&server) else { continue };
                shared.sockets.lock().unwrap().extend([&client, &server].map(|end| end.try_clone().unwrap()));
                forward(&client, &server, &shared, |faults| &faults.drop_requests);
                forward(&server, &client, &shared, |faults| &faults.drop_replies);
            }
        });
        Self { address, faults }
    }

    pub fn go_silent(&self) {
        self.faults.drop_requests.store(true, SeqCst);
        self.faults.drop_replies.store(true, SeqCst);
    }

    /// Passes traffic again, on new connections.
    pub fn heal(&self) {
        let mut sockets = self.faults.sockets.lock().unwrap();
        for socket in sockets.drain(..) {
            let _ = socket.shutdown(Shutdown::Both);
        }
        self.faults.drop_requests.store(false, SeqCst);
        self.faults.drop_replies.store(false, SeqCst);
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.faults.stopped.store(true, SeqCst);
        self.heal();
        // Wakes the accepting thread.
        let _ = TcpStream::connect(&self.address);
    }
}

fn forward(from: &TcpStream, to: &TcpStream, faults: &Arc<Faults>, dropping: fn(&Faults) -> &AtomicBool) {
    let (mut from, mut to, faults) = (from.try_clone().unwrap(), to.try_clone().unwrap(), faults.clone());
    to.set_nodelay(true).unwrap();
    thread::spawn(move || {
        let mut buffer = [0; 4096];
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            if dropping(&faults).load(SeqCst) {
                faults.dropped_reads.fetch_add(1, SeqCst);
            } else if to.write_all(&buffer[..count]).is_err() {
                break;
            }
        }
        if !dropping(&faults).load(SeqCst) {
            let _ = to.shutdown(Shutdown::Both);
        }
    });
}
