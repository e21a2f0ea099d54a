//! The processes of one run, and the operator who clears up after those without a lease.

use super::client::{ClientKind, ClientProcess};
use super::coverage::Path;
use super::env::Env;
use super::etcd;
use super::event::{Event, Micros};
use super::program_state::{ProgramThread, Use};
use super::server::Server;
use crate::lock::protocol::name::Name;
use crate::lock::protocol::report::{Party, PartyKind};
use crate::lock::server::manager::LockManager;

pub struct World {
    pub env: Env,
    pub servers: Vec<Server>,
    pub clients: Vec<ClientProcess>,
    pub operator: ClientProcess,
}

impl World {
    pub fn new(seed: u64, tracing: bool) -> Self {
        let mut env = Env::new(seed, tracing);
        trace!(env, "{:?}", env.plan);
        let servers = (0..env.plan.server_count()).map(|address| Server::start(&mut env, address)).collect();
        let operator = ClientProcess::start(&mut env, ClientKind::Operator);
        Self { env, servers, clients: Vec::new(), operator }
    }

    pub fn live_clients(&self) -> impl Iterator<Item = &ClientProcess> {
        self.clients.iter().filter(|client| self.env.hosts[client.pid].alive)
    }

    pub fn holders(&self) -> Vec<(Name, Party)> {
        let locks = self.manager().into_iter().flat_map(LockManager::locks);
        locks.flat_map(|lock| lock.holders.into_iter().map(move |party| (lock.name.clone(), party))).collect()
    }

    /// That of the latest term; a paused server may still have an older one.
    pub fn manager(&self) -> Option<&LockManager> {
        self.servers.iter().find_map(|server| server.manager(self.env.store.latest_term()))
    }

    pub fn restart_dead_servers(&mut self) {
        for (address, server) in self.servers.iter_mut().enumerate() {
            if !self.env.hosts[server.pid].alive {
                *server = Server::start(&mut self.env, address);
            }
        }
    }

    pub fn replace_dead_clients(&mut self) {
        let env = &mut self.env;
        self.clients.retain(|client| env.hosts[client.pid].alive);
        while self.clients.len() < env.plan.client_count {
            // A cycle through a classic client would last.
            let unleased = if env.plan.single_owners || env.rng.bool() {
                ClientKind::Unleased
            } else {
                ClientKind::Classic
            };
            let kind = if env.chance(env.plan.unleased_rate) { unleased } else { ClientKind::Leased };
            self.clients.push(ClientProcess::start(env, kind));
        }
    }

    /// Breaks only what the manual says needs an operator, so any other stranded lock stays so.
    pub fn break_orphans(&mut self) {
        let holders = self.holders();
        let mut names: Vec<Name> =
            holders.iter().filter(|it| self.is_orphan(&it.1)).map(|it| it.0.clone()).collect();
        names.dedup();
        let pinned = holders.iter().any(|(_, party)| party.kind == PartyKind::BeforeRestart);
        self.env.coverage.reach_if(pinned, Path::PinSurvivedRestart);
        if self.operator.is_finished() {
            for name in names {
                self.env.coverage.reach(Path::OrphanBroken);
                self.operator.break_lock(&mut self.env, name);
            }
        }
    }

    pub fn is_orphan(&self, party: &Party) -> bool {
        match party.kind {
            PartyKind::Leased | PartyKind::MinimumHold => false,
            PartyKind::BeforeRestart => true,
            PartyKind::Unleased if self.env.hosts[party.pid as usize].has_files => false,
            PartyKind::Unleased if !self.env.plan.forgetful => !self.env.hosts[party.pid as usize].alive,
            _ => self.client_behind(party).is_none_or(|client| client.program.careless),
        }
    }

    pub fn client_behind(&self, party: &Party) -> Option<&ClientProcess> {
        self.live_clients().find(|client| {
            client.party() == Some(party.client)
                && (client.kind == ClientKind::Classic) == (party.kind == PartyKind::Classic)
        })
    }

    pub fn run_for(&mut self, span: Micros) {
        let limit = self.env.now + span;
        while let Some((pid, event)) = self.env.next_event(limit) {
            self.env.coverage.reach(Path::Event);
            if let Event::Etcd(request) = &event {
                etcd::run_request(&mut self.env, request);
            } else if let Some(server) = self.servers.iter_mut().find(|server| server.pid == pid) {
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
                    ProgramThread::Holding(held) | ProgramThread::Amending(_, held) => {
                        Some((index, thread, held.clone()))
                    }
                    _ => None,
                })
            })
            .collect();
        let Some((_, _, new)) = uses.iter().find(|it| (it.0, it.1) == (index, thread)) else { return };
        let new_is_leased = self.clients[index].kind == ClientKind::Leased;
        for (other_index, other_thread, other) in uses.iter().filter(|it| (it.0, it.1) != (index, thread)) {
            for ((name, _), share) in new.locks.iter().zip(&new.shares) {
                let Some(other_lock) = other.locks.iter().position(|(held, _)| held == name) else {
                    continue;
                };
                let (rival, env) = (&mut self.clients[*other_index], &mut self.env);
                if !share.conflicts_with(other.shares[other_lock]) {
                    env.coverage.reach(if share.slots == 0 {
                        Path::SharedTogether
                    } else {
                        Path::SlotsTogether
                    });
                } else if env.hosts[rival.pid].has_files {
                    // Not even a break or an eviction takes a lock before its holder's check fails.
                    let is_stale = env.oracle.is_void(name, new.true_token, new_is_leased);
                    let has_two = !is_stale && rival.believes(env, *other_thread, name, other.token);
                    assert!(!has_two, "lock {name} has two holders: {new:?}, and {other:?} with a file");
                    env.coverage
                        .reach_if(!is_stale && rival.kind == ClientKind::Unleased, Path::FencedByFile);
                } else if env.oracle.is_void(name, other.true_token, rival.kind == ClientKind::Leased) {
                    env.coverage
                        .reach_if(env.oracle.is_of_evicted(other.true_token), Path::EvictedHolderOverruled);
                    env.coverage.reach_if(rival.kind != ClientKind::Leased, Path::UnleasedHolderOverruled);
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
}
