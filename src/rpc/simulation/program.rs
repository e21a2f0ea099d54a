//! A program with a client. It starts calls, cancels some, and makes a new client when the old one is of no more use.

use super::env::{DEFERRED, Env, Event, FAILING, INLINE, MS, POOLED, UNKNOWN, span, transport};
use super::oracle::{Oracle, Path};
use crate::rpc::Ticket;
use crate::rpc::client::channel::{Channel, Duty};
use crate::rpc::client::shared_connection::{Connection, Receiver, SharedConnection, WaitRole, WakeKey};
use crate::rpc::protocol::wire::{self, Answer, Nonce};
use crate::rpc::transport::address::Endpoint;
use crate::rpc::transport::address::host::Host;
use crate::sys::Time;
use crate::{ErrorKind, Result};

/// The calls that have ended, by their serial numbers. A bind has none.
#[derive(Default)]
struct Ended(Vec<(Option<u32>, Result<u32>)>);

impl Receiver for Ended {
    type Purpose = Option<u32>;

    fn receive(
        &mut self,
        _: &mut Connection<Option<u32>>,
        _: Ticket,
        serial: Option<u32>,
        answer: Result<Answer<'_>>,
    ) {
        self.0.push((
            serial,
            if serial.is_some() { answer.and_then(Answer::decode) } else { answer.map(|_| 0) },
        ));
    }
}

pub struct Program {
    number: usize,
    /// The network hides its offer of the extensions.
    pub is_classic: bool,
    resends: bool,
    rebinds: bool,
    client: Option<SharedConnection<Ended>>,
    /// How many clients it has made.
    clients: u32,
    is_bound: bool,
    has_seen_restart: bool,
    pending: Vec<u32>,
    /// A call has been answered since the faults were healed.
    pub has_recovered: bool,
}

impl Program {
    pub fn new(number: usize) -> Self {
        let kind = fastrand::u8(..8);
        let (is_classic, resends, rebinds) = (kind == 0, kind != 1, fastrand::bool());
        trace!("program {number}: classic {is_classic}, resends {resends}, rebinds {rebinds}");
        Self {
            number,
            is_classic,
            resends,
            rebinds,
            client: None,
            clients: 0,
            is_bound: false,
            has_seen_restart: false,
            pending: Vec::new(),
            has_recovered: false,
        }
    }

    pub fn act(&mut self, env: &mut Env, oracle: &mut Oracle, address: &str) {
        if self.has_recovered {
            return;
        }
        env.schedule_within(env.plan.pace, Event::Act(self.number));
        if self.client.is_none() {
            self.connect(env, address);
        } else if env.mishap(10) {
            self.close(oracle);
        } else if self.is_bound && !env.is_calm {
            for _ in 0..if env.mishap(100) { fastrand::u8(2..10) } else { 1 } {
                self.start_call(env, oracle);
            }
        } else if self.is_bound && self.pending.is_empty() {
            self.start_call(env, oracle);
        }
    }

    fn connect(&mut self, env: &Env, address: &str) {
        let nonce = if self.resends { Nonce::random() } else { Nonce::NONE };
        let duty = if self.rebinds { Duty::Rebinding } else { Duty::Plain };
        let host = Host::new(Endpoint::parse(address).unwrap()).unwrap();
        let mut channel = Channel::new(host, &transport(env.plan.loss_percent), nonce, duty).unwrap();
        let argument = channel.calls().bind_argument();
        channel.begin(None, wire::BIND, &argument, Time::now() + 2_000 * MS).unwrap();
        self.client = Some(SharedConnection::new(channel, Ended::default()).unwrap());
        self.clients += 1;
    }

    fn start_call(&mut self, env: &mut Env, oracle: &mut Oracle) {
        let procedure =
            [INLINE, DEFERRED, FAILING, UNKNOWN].get(fastrand::usize(..12)).map_or(POOLED, |&rare| rare);
        let deadline = if env.mishap(800) { Time::now() + span(1_000 * MS) } else { Time::NEVER };
        let serial = oracle.begin(procedure, deadline);
        trace!("program {} starts call {serial}, of procedure {procedure}, until {deadline:?}", self.number);
        let mut client = self.client.as_ref().unwrap().lock().unwrap();
        let ticket = client.connection.channel.begin(Some(serial), procedure, &serial, deadline).unwrap();
        self.pending.push(serial);
        if env.mishap(env.plan.cancel_rate) {
            env.schedule_within(
                200 * MS,
                Event::Cancel { program: self.number, client: self.clients, ticket },
            );
        }
    }

    pub fn cancel(&mut self, client: u32, ticket: Ticket) {
        if let Some(client) = self.client.as_ref().filter(|_| client == self.clients) {
            client.lock().unwrap().connection.channel.cancel(ticket);
        }
    }

    /// Lets the client read, redial and time out, and judges the calls that have ended.
    pub fn step(&mut self, env: &Env, oracle: &mut Oracle) {
        let Some(client) = &self.client else { return };
        let mut state = client.lock().unwrap();
        // A break that the first round finds has the second dial again.
        for _ in 0..2 {
            state.read_now(WakeKey(0), WaitRole::Listener).unwrap();
        }
        let ended = std::mem::take(&mut state.user.0);
        drop(state);
        let mut is_of_no_use = false;
        for (serial, result) in ended {
            let Some(serial) = serial else {
                (self.is_bound, is_of_no_use) = (result.is_ok(), result.is_err());
                continue;
            };
            self.pending.retain(|&other| other != serial);
            oracle.end(serial, &result, self.is_classic);
            match result.map_err(|error| error.kind()) {
                Ok(_) => {
                    oracle
                        .coverage
                        .reach_if(self.has_seen_restart && self.rebinds, Path::AnsweredAfterRebinding);
                    self.has_recovered |= env.is_calm;
                }
                Err(ErrorKind::ServerRestarted) if self.rebinds => self.has_seen_restart = true,
                // The lab's server never forgets a client, so a classic one does not expect that.
                Err(ErrorKind::Forgotten) if self.rebinds && !self.is_classic => {}
                // A program may well try again a few times first.
                Err(ErrorKind::ServerRestarted | ErrorKind::Forgotten | ErrorKind::Denied) => {
                    is_of_no_use |= !env.mishap(800)
                }
                Err(ErrorKind::Handler) => is_of_no_use |= self.is_classic && env.is_calm,
                Err(_) => {}
            }
        }
        if is_of_no_use {
            self.close(oracle);
        }
    }

    fn close(&mut self, oracle: &mut Oracle) {
        trace!("program {} closes its client", self.number);
        (self.client, self.is_bound, self.has_seen_restart) = (None, false, false);
        for serial in self.pending.drain(..) {
            oracle.abandon(serial);
        }
    }
}
