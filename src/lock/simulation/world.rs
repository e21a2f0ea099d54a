//! One run: faults, then healing, then the demand for progress and for empty tables.

use super::client::{Client, Kind};
use super::coverage::Path;
use super::env::{Env, MS, Micros};
use super::plan::StoreKind;
use super::program::{Thread, Use};
use super::server::Server;
use crate::lock::protocol::name::Name;
use crate::lock::protocol::report::{Party, Query};
use crate::lock::server::manager::LockManager;
use crate::sys::Time;

/// Many times the longest fault and the longest lease.
const PROGRESS_TIME: Micros = 60_000 * MS;
/// Past every timer of the server, the reply cache's included.
const FORGETTING_TIME: Micros = 600_000 * MS;
const ROUND: Micros = 100 * MS;

pub struct World {
    pub env: Env,
    pub servers: Vec<Server>,
    pub clients: Vec<Client>,
    pub operator: Client,
}

impl World {
    pub fn new(seed: u64, tracing: bool) -> Self {
        let mut env = Env::new(seed, tracing);
        trace!(env, "{:?}", env.plan);
        let server_count = if env.plan.store == StoreKind::Replicated { 2 } else { 1 };
        let servers = (0..server_count).map(|address| Server::start(&mut env, address)).collect();
        let operator = Client::start(&mut env, Kind::Operator);
        Self { env, servers, clients: Vec::new(), operator }
    }

    pub fn run(mut self) -> Env {
        self.storm();
        trace!(self.env, "calm");
        self.env.calm = true;
        self.restart_dead_servers();
        self.replace_dead_clients();
        self.run_until("every thread to get a lock", |world| world.live_clients().all(Client::is_finished));
        self.run_until("the clients' tables to empty", |world| {
            world.live_clients().all(|it| it.session.is_at_rest())
        });
        self.check_nothing_stranded();

        for client in
            self.clients.iter_mut().filter(|client| self.env.hosts[client.pid].alive).collect::<Vec<_>>()
        {
            client.program.closing = true;
            client.finish_turn(&mut self.env);
        }
        self.run_until("every lock to come free", |world| {
            world.live_clients().count() == 0
                && world.manager().is_some_and(|it| !it.report().recovering)
                && world.holders().is_empty()
        });
        self.run_for(FORGETTING_TIME);
        // Frames that were long on their way may have won a lock for the dead.
        self.run_until("the last locks to come free", |world| world.holders().is_empty());
        self.run_for(FORGETTING_TIME / 4);
        self.check_nothing_left();
        self.env
    }

    pub fn live_clients(&self) -> impl Iterator<Item = &Client> {
        self.clients.iter().filter(|client| self.env.hosts[client.pid].alive)
    }

    pub fn holders(&self) -> Vec<(Name, Party)> {
        let locks =
            self.manager().into_iter().flat_map(|manager| manager.status(Time::ZERO, &Query::default()));
        locks.flat_map(|lock| lock.holders.into_iter().map(move |party| (lock.name.clone(), party))).collect()
    }

    fn storm(&mut self) {
        while self.env.now < self.env.plan.storm {
            self.replace_dead_clients();
            self.inject_fault();
            let downtime = self.env.span(600 * MS);
            self.run_for(downtime);
            self.restart_dead_servers();
            let lull = self.env.rng.u64(..self.env.plan.fault_interval);
            self.run_for(lull);
            self.restart_dead_servers();
            if self.env.rng.bool() {
                self.break_orphans();
            }
        }
    }

    fn run_until(&mut self, goal: &str, reached: impl Fn(&Self) -> bool) {
        let deadline = self.env.now + PROGRESS_TIME;
        while !reached(self) {
            let threads =
                || Vec::from_iter(self.live_clients().map(|client| (client.pid, &client.program.threads)));
            assert!(
                self.env.now < deadline,
                "waited in vain for {goal}: {:?} {:?}",
                threads(),
                self.holders()
            );
            self.break_orphans();
            self.run_for(ROUND);
        }
    }

    fn run_for(&mut self, span: Micros) {
        let limit = self.env.now + span;
        while let Some((pid, event)) = self.env.next_event(limit) {
            self.env.coverage.reach(Path::Event);
            if let Some(server) = self.servers.iter_mut().find(|server| server.pid == pid) {
                server.on_event(&mut self.env, event);
            } else if let Some(index) = self.clients.iter().position(|client| client.pid == pid) {
                self.clients[index].on_event(&mut self.env, event);
                while let Some(thread) = self.clients[index].program.granted.pop() {
                    self.check_sole_holder(index, thread);
                }
            } else {
                self.operator.on_event(&mut self.env, event);
            }
        }
    }

    /// When a thread gets a lock, every rival's own token check must fail, paused or not.
    fn check_sole_holder(&mut self, index: usize, thread: usize) {
        let uses: Vec<(usize, usize, Use)> = (0..self.clients.len())
            .filter(|&index| self.env.hosts[self.clients[index].pid].alive)
            .flat_map(|index| {
                let threads = self.clients[index].program.threads.iter().enumerate();
                threads.filter_map(move |(thread, state)| match state {
                    Thread::Holding(held) => Some((index, thread, held.clone())),
                    _ => None,
                })
            })
            .collect();
        let Some((_, _, new)) = uses.iter().find(|it| (it.0, it.1) == (index, thread)) else { return };
        let new_is_leased = self.clients[index].kind == Kind::Leased;
        for (other_index, other_thread, other) in uses.iter().filter(|it| (it.0, it.1) != (index, thread)) {
            for (name, mode) in &new.locks {
                let Some((_, other_mode)) = other.locks.iter().find(|(held, _)| held == name) else {
                    continue;
                };
                let (rival, env) = (&mut self.clients[*other_index], &mut self.env);
                if !mode.conflicts_with(*other_mode) {
                    env.coverage.reach(Path::SharedTogether);
                } else if env.oracle.is_void(name, other.true_token, rival.kind == Kind::Leased) {
                    env.coverage.reach_if(rival.kind != Kind::Leased, Path::UnleasedHolderOverruled);
                } else if !env.oracle.is_void(name, new.true_token, new_is_leased) {
                    let believes = rival.believes(env, *other_thread, name, other.token);
                    assert!(
                        !believes,
                        "lock {name} has two holders: {new:?}, and {other:?} in p{}",
                        rival.pid
                    );
                    env.coverage.reach(Path::StaleHolderFenced);
                }
            }
        }
    }

    /// That of the latest term; a paused server may still have an older one.
    fn manager(&self) -> Option<&LockManager> {
        let mut serving = self.servers.iter().flat_map(|server| &server.serving);
        serving.find(|serving| serving.term == self.env.store.term).map(|serving| &serving.manager)
    }

    /// Checked while the clients live, since the end of a session would free a lock that it had mislaid.
    fn check_nothing_stranded(&self) {
        for (name, party) in self.holders().iter().filter(|(_, party)| !self.is_orphan(party)) {
            let Some(client) = self.client_behind(party) else { continue };
            let known = client.session.has_grant(name, party.token);
            assert!(known, "lock {name} is stranded with p{}: {party:?}", client.pid);
        }
    }

    fn check_nothing_left(&self) {
        self.servers.iter().for_each(Server::check_all_answered);
        assert!(self.manager().is_some_and(LockManager::is_empty), "the server's tables are not empty");
        let snapshot = &self.env.store.snapshot;
        assert!(
            snapshot.sessions.is_empty() && snapshot.pinned.is_empty(),
            "the store still has {snapshot:?}"
        );
    }
}
