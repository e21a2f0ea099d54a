//! Stands in the middle of every connection, and delays, repeats and loses its frames.

use std::hash::BuildHasher;
use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::atomic::{AtomicU64, Ordering};

use foldhash::fast::FixedState;
use socket2::SockAddr;

use super::env::{Env, Event, MS, span};
use crate::rpc::protocol::wire::{self, Nonce, RequestHeader};
use crate::rpc::server::stepped::SteppedServer;
use crate::rpc::transport::stream::{Peer, Stream};
use crate::sys::Time;

pub const CLIENT: usize = 0;
pub const SERVER: usize = 1;

struct Wire {
    program: usize,
    /// Our socket to each end, until that end has closed or been told to.
    ends: [Option<UnixStream>; 2],
    /// When the last thing that was sent to each end arrives.
    last_arrival: [Time; 2],
    /// Nothing more gets through, though the ends may not know yet.
    is_severed: bool,
    hides_offer: bool,
}

pub struct Network {
    pub address: String,
    /// Of every frame and its time.
    pub digest: u64,
    listener: UnixListener,
    wires: Vec<Wire>,
}

impl Network {
    pub fn new() -> Self {
        static RUNS: AtomicU64 = AtomicU64::new(0);
        let name = format!("yfs-simulation-{}-{}", std::process::id(), RUNS.fetch_add(1, Ordering::Relaxed));
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
        listener.set_nonblocking(true).unwrap();
        Self { address: format!("unix:@{name}"), digest: 0, listener, wires: Vec::new() }
    }

    /// Joins the connections that a program has just dialled to the server. If it `hides_offer`, the
    /// server never sees the offer of the extensions, and so the client acts as the lab's does.
    pub fn accept(
        &mut self,
        env: &mut Env,
        program: usize,
        hides_offer: bool,
        mut server: Option<&mut SteppedServer>,
    ) {
        while let Ok((client_end, _)) = self.listener.accept() {
            let (server_end, accepted) = UnixStream::pair().unwrap();
            let identity = env.mishap(env.plan.rename_rate).then(|| "renamed".to_string());
            trace!("program {program} dials wire {}, with the name {identity:?}", self.wires.len());
            let ends = [client_end, server_end].map(|end| end.set_nonblocking(true).map(|()| end).ok());
            self.wires.push(Wire {
                program,
                ends,
                last_arrival: [Time::ZERO; 2],
                is_severed: false,
                hides_offer,
            });
            match &mut server {
                Some(server) => {
                    let (stream, peer) =
                        Stream::accepted(accepted.into(), &SockAddr::unix("").unwrap(), None).unwrap();
                    server.accept(stream, Peer { identity, ..peer });
                }
                None => self.sever(env, self.wires.len() - 1),
            }
        }
    }

    /// Takes what a program has written, or with `None` what the server has.
    pub fn collect(&mut self, env: &mut Env, program: Option<usize>) {
        let (from, to) = if program.is_some() { (CLIENT, SERVER) } else { (SERVER, CLIENT) };
        for number in 0..self.wires.len() {
            let wire = &mut self.wires[number];
            let is_its_own = program.is_none_or(|program| program == wire.program);
            let Some(socket) = wire.ends[from].as_mut().filter(|_| is_its_own) else { continue };
            let mut bytes = Vec::new();
            let is_open =
                socket.read_to_end(&mut bytes).is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
            while let Some(length) = wire::frame_length(&bytes).unwrap() {
                self.carry(env, number, to, bytes.drain(..length).collect());
            }
            if !is_open {
                self.wires[number].ends[from] = None;
                self.send(env, number, to, None);
            }
        }
    }

    /// Gives an end its frame, or the news that it has closed. Returns the wire's program, if that end was open.
    pub fn deliver(&mut self, wire: usize, end: usize, frame: Option<&[u8]>) -> Option<usize> {
        let Wire { program, ends, .. } = &mut self.wires[wire];
        match frame {
            Some(frame) => ends[end].as_ref()?.write_all(frame).ok()?,
            // Dropping would not do while another test's child process has a copy of the socket.
            None => _ = ends[end].take()?.shutdown(Shutdown::Both),
        }
        Some(*program)
    }

    fn carry(&mut self, env: &mut Env, wire: usize, to: usize, mut frame: Vec<u8>) {
        self.digest = FixedState::default().hash_one((self.digest, Time::now().as_nanos(), &frame));
        if env.mishap(env.plan.loss_rate) {
            self.sever(env, wire);
        }
        let (request, _) = wire::split_frame::<RequestHeader>(&frame);
        if to == SERVER && request.procedure == wire::BIND && self.wires[wire].hides_offer {
            frame[wire::HEADER_BYTES..].fill(0);
        }
        let arrival = self.send(env, wire, to, Some(frame.clone()));
        // Nothing protects a client that has turned duplicate detection off.
        let may_repeat = to == CLIENT || request.clt_nonce != Nonce::NONE;
        if may_repeat && !self.wires[wire].is_severed && env.mishap(env.plan.duplicate_rate) {
            let copy = Event::Arrive { wire, end: to, frame: Some(frame), sent_at: Time::now() };
            env.schedule(arrival + span(500 * MS), copy);
        }
    }

    /// Returns when it arrives, which is after all that was sent before.
    fn send(&mut self, env: &mut Env, wire: usize, end: usize, frame: Option<Vec<u8>>) -> Time {
        let Wire { last_arrival, is_severed, .. } = &mut self.wires[wire];
        let transit = span(if env.mishap(env.plan.delay_rate) { 2_000 * MS } else { 5 * MS });
        last_arrival[end] = last_arrival[end].max(Time::now() + transit);
        if !*is_severed {
            env.schedule(last_arrival[end], Event::Arrive { wire, end, frame, sent_at: Time::now() });
        }
        last_arrival[end]
    }

    /// Each end finds out in its own time, and until then the connection is only silent.
    fn sever(&mut self, env: &mut Env, wire: usize) {
        if std::mem::replace(&mut self.wires[wire].is_severed, true) {
            return;
        }
        trace!("wire {wire} is severed");
        for end in [CLIENT, SERVER] {
            let longest = if env.mishap(100) { 4_000 * MS } else { 10 * MS };
            env.schedule_within(longest, Event::Arrive { wire, end, frame: None, sent_at: Time::now() });
        }
    }
}
