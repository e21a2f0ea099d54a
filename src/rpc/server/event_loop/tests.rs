use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use crossbeam::channel::{Receiver, Sender, unbounded};
use socket2::SockAddr;

use crate::ErrorKind;
use crate::limits::OUTBOX_BACKPRESSURE_BYTES;
use crate::rpc::Server;
use crate::rpc::pool::ThreadPool;
use crate::rpc::protocol::marshal::Raw;
use crate::rpc::protocol::wire::{self, Header, ReplyHeader, RequestHeader};
use crate::rpc::server::Thread;
use crate::rpc::server::commands::NetworkCommand;
use crate::rpc::server::reply_cache::{Notice, Refusal};
use crate::rpc::server::service::{Context, Service, ServiceRequest};
use crate::rpc::server::stepped::SteppedServer;
use crate::rpc::transport::stream::Stream;
use crate::sys::Time;

const GATE: u32 = 2;
const QUICK: u32 = 3;
const SLOW: u32 = 4;
const BULKY: u32 = 5;
/// Is left unanswered.
const WAIT: u32 = 6;
/// Likewise, after it has begun a refusal, as the first call of a new term does.
const NEW_TERM: u32 = 7;

/// Reports each call that it runs.
struct Recorder {
    ran: Sender<u32>,
    gate: Receiver<()>,
    refusal: Option<Refusal>,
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
            WAIT => return Ok(()),
            NEW_TERM => {
                self.refusal = Some(context.begin_refusal(ErrorKind::Standby.into()));
                return Ok(());
            }
            _ => {}
        }
        context.reply(request.call, 0, &Raw(&result));
        Ok(())
    }

    fn notice(&mut self, _: &mut Context, _: Notice) {}

    fn ready(&mut self, _: &mut Context, _: usize) {}

    fn tick(&mut self, context: &mut Context, _: Time) -> Time {
        if let Some(mut refusal) = self.refusal.take() {
            while context.refuse_some(&mut refusal) {}
        }
        Time::NEVER
    }
}

/// The gate comes first, so that it opens before the server is stopped.
fn recorded_server() -> (Sender<()>, Server, Receiver<u32>) {
    let (server, (open, gate), (ran, runs)) = (Server::listen("0").unwrap(), unbounded(), unbounded());
    server.attach(|_| Ok(Box::new(Recorder { ran, gate, refusal: None }))).unwrap();
    (open, server, runs)
}

fn send(mut stream: impl Write, procedure: u32, count: usize) {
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

fn dial(server: &mut SteppedServer) -> UnixStream {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let (stream, peer) = Stream::accepted(theirs.into(), &SockAddr::unix("").unwrap(), None).unwrap();
    server.accept(stream, peer);
    ours.set_nonblocking(true).unwrap();
    ours
}

fn attach_recorder(server: &SteppedServer) -> Receiver<u32> {
    let (ran, runs) = unbounded();
    let recorder = Recorder { ran, gate: unbounded().1, refusal: None };
    server.handlers.commands().send(NetworkCommand::Attach(Some(Box::new(recorder))));
    runs
}

/// Of the replies that have come, which must have no body.
fn statuses(mut stream: &UnixStream) -> Vec<i32> {
    let (mut frame, mut statuses) = ([0; wire::HEADER_BYTES], Vec::new());
    while stream.read_exact(&mut frame).is_ok() {
        statuses.push(wire::split_frame::<ReplyHeader>(&frame).0.status);
    }
    statuses
}

#[test]
fn a_refusal_spares_the_call_during_which_it_began() {
    let mut server = SteppedServer::new(ThreadPool::without_threads(1, 1), 9);
    let runs = attach_recorder(&server);
    let [earlier, later] = [WAIT, NEW_TERM].map(|procedure| {
        let stream = dial(&mut server);
        send(&stream, procedure, 1);
        server.step();
        stream
    });
    assert_eq!(Vec::from_iter(runs.try_iter()), [WAIT, NEW_TERM]);
    assert_eq!((statuses(&earlier), statuses(&later)), (vec![ErrorKind::Standby.code()], vec![]));
}

#[test]
fn a_service_that_starts_late_is_not_given_the_calls_of_clients_that_have_gone() {
    let mut server = SteppedServer::new(ThreadPool::without_threads(1, 1), 9);
    server.handlers.commands().send(NetworkCommand::AwaitService);
    let [gone, patient] = [(); 2].map(|()| dial(&mut server));
    send(&gone, WAIT, 1);
    send(&patient, QUICK, 1);
    gone.shutdown(std::net::Shutdown::Both).unwrap();
    server.step();
    let runs = attach_recorder(&server);
    server.step();
    assert_eq!(Vec::from_iter(runs.try_iter()), [QUICK]);
}

/// Were they left in the queue of commands, nothing would hold back a peer that sends faster than that empties.
#[test]
fn the_refusals_of_a_full_pool_are_sent_in_the_turn_of_their_requests() {
    let mut server = SteppedServer::new(ThreadPool::without_threads(1, 0), 9);
    server.handlers.register(QUICK, Thread::Pool, Box::new(drop));
    let stream = dial(&mut server);
    send(&stream, QUICK, 1);
    server.step();
    send(&stream, QUICK, 1);
    server.turn();
    assert_eq!(statuses(&stream), [ErrorKind::Limit.code()]);
}
