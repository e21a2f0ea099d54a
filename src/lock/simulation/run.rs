//! One run: faults, then healing, then the demand for progress and for empty tables.

use super::client::ClientProcess;
use super::env::Env;
use super::event::{MS, Micros};
use super::faults::inject_fault;
use super::world::World;
use crate::lock::protocol::name::Token;
use crate::lock::protocol::report::PartyKind;
use crate::lock::server::manager::LockManager;

/// Many times the longest fault and the longest lease.
const PROGRESS_TIME: Micros = 60_000 * MS;
/// Past every timer of the server, the reply cache's included.
const FORGETTING_TIME: Micros = 600_000 * MS;
const ROUND: Micros = 100 * MS;

pub fn run(seed: u64, tracing: bool) -> Env {
    let mut world = World::new(seed, tracing);
    storm(&mut world);
    trace!(world.env, "calm");
    world.env.calm = true;
    world.restart_dead_servers();
    world.replace_dead_clients();
    run_until(&mut world, "every thread to get a lock", |world| {
        world.live_clients().all(ClientProcess::is_finished)
    });
    run_until(&mut world, "the clients' tables to empty", |world| {
        world.live_clients().all(|client| client.session.is_at_rest())
    });
    check_nothing_stranded(&world);

    for client in &mut world.clients {
        if world.env.hosts[client.pid].alive {
            client.program.closing = true;
            client.finish_turn(&mut world.env);
        }
    }
    run_until(&mut world, "every lock to come free", |world| {
        world.live_clients().count() == 0
            && world.manager().is_some_and(|manager| !manager.metrics().recovering)
            && world.holders().is_empty()
    });
    end_watch(&mut world);
    stop_elections(&mut world);
    world.run_for(FORGETTING_TIME);
    // Frames that were long on their way may have won a lock for the dead.
    run_until(&mut world, "the last locks to come free", |world| world.holders().is_empty());
    world.run_for(FORGETTING_TIME / 4);
    check_nothing_left(&world);
    world.env
}

fn storm(world: &mut World) {
    while world.env.now < world.env.plan.storm {
        world.replace_dead_clients();
        inject_fault(world);
        let downtime = world.env.span(600 * MS);
        world.run_for(downtime);
        world.restart_dead_servers();
        let lull = world.env.rng.u64(..world.env.plan.fault_interval);
        world.run_for(lull);
        world.restart_dead_servers();
        if world.env.rng.bool() {
            world.break_orphans();
        }
    }
}

fn run_until(world: &mut World, goal: &str, reached: impl Fn(&World) -> bool) {
    let deadline = world.env.now + PROGRESS_TIME;
    while !reached(world) {
        let threads =
            || Vec::from_iter(world.live_clients().map(|client| (client.pid, &client.program.threads)));
        assert!(world.env.now < deadline, "waited in vain for {goal}: {:?} {:?}", threads(), world.holders());
        world.break_orphans();
        world.run_for(ROUND);
    }
}

fn end_watch(world: &mut World) {
    if world.env.plan.terms_rate == 0 {
        return;
    }
    run_until(world, "the watcher to hear of the vacancy", |world| {
        world
            .operator
            .program
            .watched
            .as_ref()
            .and_then(|watch| watch.seen())
            .is_some_and(|seen| seen.is_vacant)
    });
    let World { operator, env, .. } = world;
    let watch = operator.program.watch.take().expect("the operator keeps watching");
    operator.session.cancel(env.clock(operator.pid), watch).expect("a watch can be cancelled");
    operator.finish_turn(env);
}

fn stop_elections(world: &mut World) {
    let deadline = world.env.now + PROGRESS_TIME;
    while world.env.store.holds_elections() {
        assert!(world.env.now < deadline, "waited in vain for a leader");
        world.run_for(ROUND);
        for server in &mut world.servers {
            server.lead_for_good(&mut world.env);
        }
    }
}

/// Checked while the clients live, since the end of a session would free a lock that it had mislaid.
fn check_nothing_stranded(world: &World) {
    for (name, party) in world.holders().iter().filter(|(_, party)| !world.is_orphan(party)) {
        let Some(client) = world.client_behind(party).filter(|_| party.kind != PartyKind::MinimumHold) else {
            continue;
        };
        let known = client.find_grant(name, Token(party.token)).is_some();
        assert!(known, "lock {name} is stranded with p{}: {party:?}", client.pid);
    }
}

fn check_nothing_left(world: &World) {
    for server in &world.servers {
        server.check_all_answered();
    }
    assert!(world.manager().is_some_and(LockManager::is_empty), "the server's tables are not empty");
    assert_eq!(world.env.folder.sessions(), [], "files are left");
    let snapshot = world.env.store.snapshot();
    let left = snapshot.sessions.len() + snapshot.pinned.len() + snapshot.timed.len();
    assert!(left == 0, "the store still has {snapshot:?}");
}
