//! What befalls processes, and the operator who clears up after those without a lease.

use super::client::{Client, Kind};
use super::coverage::Path;
use super::env::MS;
use super::plan::StoreKind;
use super::server::Server;
use super::world::World;
use crate::lock::protocol::name::Name;
use crate::lock::protocol::report::{Party, PartyKind};

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    PauseClient,
    CutOffClient,
    KillClient,
    CloseClient,
    PauseServer,
    CutOffServer,
    KillServer,
    /// The leader gives up its place, and may be the next to take it.
    StandDown,
    StoreOutage,
    BreakLock,
}

impl Fault {
    pub const ALL: [Self; 10] = [
        Self::PauseClient,
        Self::CutOffClient,
        Self::KillClient,
        Self::CloseClient,
        Self::PauseServer,
        Self::CutOffServer,
        Self::KillServer,
        Self::StandDown,
        Self::StoreOutage,
        Self::BreakLock,
    ];
}

impl World {
    pub fn inject_fault(&mut self) {
        let Self { env, clients, servers, operator } = self;
        let Some(&fault) = env.rng.choice(&env.plan.faults) else { return };
        let until = env.now + if env.rng.bool() { env.rng.u64(..3000 * MS) } else { env.span(1000 * MS) };
        let client = env.rng.choice(clients.iter_mut()).expect("there are clients");
        let index =
            servers.iter().position(|it| it.serving.is_some()).unwrap_or(env.rng.usize(..servers.len()));
        let server = &mut servers[index];
        trace!(env, "fault {fault:?}: client p{}, server p{}, until {until}", client.pid, server.pid);
        let extend = |moment: &mut u64| *moment = until.max(*moment);
        match fault {
            Fault::PauseClient => extend(&mut env.hosts[client.pid].paused_until),
            Fault::CutOffClient => extend(&mut env.hosts[client.pid].cut_off_until),
            Fault::KillClient => env.exit(client.pid),
            Fault::CloseClient => {
                client.program.closing = true;
                env.set_alarm(client.pid, env.clock(client.pid));
            }
            Fault::PauseServer => extend(&mut env.hosts[server.pid].paused_until),
            Fault::CutOffServer => extend(&mut env.hosts[server.pid].cut_off_until),
            Fault::KillServer => server.crash(env),
            Fault::StandDown if env.plan.store == StoreKind::Replicated && server.serving.is_some() => {
                if server.serving.as_ref().is_some_and(|serving| serving.term == env.store.term) {
                    env.store.leader_until = 0;
                }
                server.end_term(env);
            }
            Fault::StandDown => {}
            Fault::StoreOutage => extend(&mut env.store.down_until),
            Fault::BreakLock => {
                let name = env.rng.u64(..env.plan.lock_count).into();
                operator.break_lock(env, name);
            }
        }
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
            let unleased = [Kind::Unleased, Kind::Classic][env.rng.usize(..2)];
            let kind = if env.chance(env.plan.unleased_rate) { unleased } else { Kind::Leased };
            self.clients.push(Client::start(env, kind));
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
            PartyKind::Leased => false,
            PartyKind::BeforeRestart => true,
            PartyKind::Unleased if !self.env.plan.forgetful => !self.env.hosts[party.pid as usize].alive,
            _ => self.client_behind(party).is_none_or(|client| client.program.careless),
        }
    }

    pub fn client_behind(&self, party: &Party) -> Option<&Client> {
        self.live_clients().find(|client| {
            client.party() == Some(party.client)
                && (client.kind == Kind::Classic) == (party.kind == PartyKind::Classic)
        })
    }
}
