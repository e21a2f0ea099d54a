use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use crossbeam::channel::{Receiver, Sender, unbounded};

use crate::limits::OUTBOX_BACKPRESSURE_BYTES;
use crate::rpc::Server;
use crate::rpc::protocol::marshal::Raw;
use crate::rpc::protocol::wire::{self, Header, RequestHeader};
use crate::rpc::server::reply_cache::Notice;
use crate::rpc::server::service::{Context, Service, ServiceRequest};
use crate::sys::Time;

const GATE: u32 = 2;
const QUICK: u32 = 3;
const SLOW: u32 = 4;
const BULKY: u32 = 5;

/// Reports each call that it runs.
struct Recorder {
    ran: Sender<u32>,
    gate: Receiver<()>,
}

impl Service for Recorder {
    fn serves(&self, _: u32) -> bool {
        true
    }

    fn call(&mut self, context: &mut Context, request: ServiceRequest<'_>) -> crate::Result<()> {
        let _ = self.ran.send(request.procedure);
        let mut result = Vec::new();
        match request.procedure {
            GATE => _ = self.gate.recv(),
            SLOW => std::thread::sleep(Duration::from_millis(2)),
            BULKY => result = vec![0; 8 * OUTBOX_BACKPRESSURE_BYTES],
            _ => {}
        }
        context.reply(request.call, 0, &Raw(&result));
        Ok(())
    }

    fn notice(&mut self, _: &mut Context, _: Notice) {}

    fn ready(&mut self, _: &mut Context, _: usize) {}

    fn tick(&mut self, _: &mut Context, _: Time) -> Time {
        Time::NEVER
    }
}

/// The gate comes first, so that it opens before the server is stopped.
fn recorded_server() -> (Sender<()>, Server, Receiver<u32>) {
    let (server, (open, gate), (ran, runs)) = (Server::listen("0").unwrap(), unbounded(), unbounded());
    server.attach(|_| Ok(Box::new(Recorder { ran, gate }))).unwrap();
    (open, server, runs)
}

fn send(mut stream: &TcpStream, procedure: u32, count: usize) {
    let mut frame = Vec::new();
    let header = RequestHeader::from_words([1, procedure, 0, 0, 0]);
    wire::write_frame(&mut frame, &header, &()).unwrap();
    stream.write_all(&frame.repeat(count)).unwrap();
}

/// Returns once the server has answered on it.
fn connect(server: &Server, runs: &Receiver<u32>) -> TcpStream {
    let mut stream = TcpStream::connect(server.address()).unwrap();
    send(&stream, QUICK, 1);
    stream.read_exact(&mut [0; wire::HEADER_BYTES]).unwrap();
    assert_eq!(runs.recv(), Ok(QUICK));
    stream
}

#[test]
fn a_bystander_waits_for_few_of_the_requests_that_another_sent_together() {
    let (open, server, runs) = recorded_server();
    let [hog, bystander] = [(); 2].map(|()| connect(&server, &runs));
    send(&hog, GATE, 1);
    assert_eq!(runs.recv(), Ok(GATE));
    send(&hog, SLOW, 100);
    send(&bystander, QUICK, 1);
    open.send(()).unwrap();
    // Those that came before the end of the stream still run.
    hog.shutdown(std::net::Shutdown::Write).unwrap();
    let order = Vec::from_iter(runs.iter().take(101));
    assert!(order[..4].contains(&QUICK), "{order:?}");
}

#[test]
fn requests_that_were_read_already_wait_while_their_sender_is_behind_with_its_replies() {
    let (_open, server, runs) = recorded_server();
    let [mut deaf, mut bystander] = [(); 2].map(|()| connect(&server, &runs));
    send(&deaf, BULKY, 16);
    deaf.peek(&mut [0]).unwrap();
    for _ in 0..20 {
        send(&bystander, QUICK, 1);
        bystander.read_exact(&mut [0; wire::HEADER_BYTES]).unwrap();
    }
    assert!(runs.try_iter().filter(|&procedure| procedure == BULKY).count() < 8);
    let mut reply = vec![0; wire::HEADER_BYTES + 8 * OUTBOX_BACKPRESSURE_BYTES];
    for _ in 0..16 {
        deaf.read_exact(&mut reply).unwrap();
    }
}
