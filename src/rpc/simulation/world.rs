//! One run: the programs, the server of the moment, and its handlers.
//!
//! A handler that takes time lets the world go on meanwhile, by running its events from within. So a
//! pool's threads are frames on one stack, and a handler may return late because another began after it.

use std::cell::RefCell;
use std::time::Duration;

use super::env::{DEFERRED, Env, Event, FAILING, INLINE, IS_TRACING, MS, POOLED, span};
use super::network::{CLIENT, Network};
use super::oracle::{Coverage, Oracle, Path};
use super::program::Program;
use crate::ErrorKind;
use crate::rpc::Call;
use crate::rpc::pool::ThreadPool;
use crate::rpc::server::Thread;
use crate::rpc::server::stepped::SteppedServer;
use crate::sys::{SIMULATED_TIME, Time};

const FAULTY_TIME: Duration = Duration::from_secs(2);
const TICK: Duration = Duration::from_millis(40);
const PATIENCE_SECONDS: u32 = 120;

thread_local! {
    static WORLD: RefCell<Option<World>> = const { RefCell::new(None) };
    /// Apart, since an inline handler runs while the world is borrowed.
    static ORACLE: RefCell<Oracle> = RefCell::default();
    /// The server catches a handler's panic, which here is a failed check.
    static FAILURE: RefCell<Option<Box<dyn std::any::Any + Send>>> = const { RefCell::new(None) };
}

struct World {
    env: Env,
    network: Network,
    programs: Vec<Program>,
    server: Option<SteppedServer>,
    is_restarting: bool,
}

/// Returns the paths that it reached, and a digest of all its frames.
pub fn run(seed: u64, is_tracing: bool) -> (Coverage, u64) {
    IS_TRACING.set(is_tracing);
    ORACLE.take();
    WORLD.set(Some(World::new(seed)));
    run_for(FAULTY_TIME);
    trace!("the faults are healed");
    with_world(|world| world.env.is_calm = true);
    for second in 0.. {
        assert!(
            second < PATIENCE_SECONDS,
            "a call never ended, a client got no answer, or the server stayed busy"
        );
        run_for(1_000 * MS);
        if with_world(World::is_at_rest) {
            break;
        }
    }
    with_world(World::end_server);
    let digest = WORLD.take().unwrap().network.digest;
    SIMULATED_TIME.set(None);
    (ORACLE.take().coverage, digest)
}

fn with_world<T>(change: impl FnOnce(&mut World) -> T) -> T {
    WORLD.with_borrow_mut(|world| change(world.as_mut().unwrap()))
}

fn run_for(time: Duration) {
    let until = Time::now() + time;
    while let Some(pool) = with_world(|world| world.run_until_job(until)) {
        pool.run_next_here();
        raise_failure();
    }
}

fn raise_failure() {
    if let Some(failure) = FAILURE.take() {
        std::panic::resume_unwind(failure);
    }
}

fn serve(procedure: u32, call: Call) {
    let serial: u32 = call.decode().unwrap();
    ORACLE.with_borrow_mut(|oracle| oracle.run(serial));
    if procedure == DEFERRED {
        return with_world(|world| world.env.schedule_within(500 * MS, Event::Reply(Box::new(call), serial)));
    }
    if procedure != INLINE {
        run_for(span(with_world(|world| world.env.plan.work)));
    }
    // It must not reach the caller as this kind, which would say that the call did not run.
    if procedure == FAILING { call.fail(ErrorKind::Limit.into()) } else { call.reply(0, &serial) }
}

impl World {
    fn new(seed: u64) -> Self {
        let mut env = Env::new(seed);
        trace!("{:?}", env.plan);
        env.schedule(Time::now(), Event::StartServer);
        env.schedule(Time::now(), Event::Tick);
        let programs = Vec::from_iter((0..env.plan.programs).map(Program::new));
        for program in 0..programs.len() {
            env.schedule_within(10 * MS, Event::Act(program));
        }
        Self { env, network: Network::new(), programs, server: None, is_restarting: true }
    }

    /// Returns the pool as soon as one of its threads has a job, or `None` when the time has come.
    fn run_until_job(&mut self, until: Time) -> Option<ThreadPool> {
        self.step_server();
        while Time::now() < until {
            if let Some(pool) = self
                .server
                .as_ref()
                .map(|server| server.handlers.pool())
                .filter(|pool| pool.has_job_and_thread())
            {
                return Some(pool.clone());
            }
            let event = self.env.next_event(until)?;
            self.handle(event);
        }
        None
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Arrive { wire, end, frame, sent_at } => {
                let Some(program) = self.network.deliver(wire, end, frame.as_deref()) else { return };
                trace!("wire {wire}, to end {end}: {}", frame.as_deref().map_or("closed".into(), words));
                if end == CLIENT {
                    return self.step_program(program);
                }
                if let Some(frame) = frame {
                    let may_be_denied = self.env.plan.rename_rate > 0;
                    ORACLE.with_borrow_mut(|oracle| oracle.request_arrives(&frame, sent_at, may_be_denied));
                }
            }
            Event::Act(program) => {
                ORACLE.with_borrow_mut(|oracle| {
                    self.programs[program].act(&mut self.env, oracle, &self.network.address)
                });
                return self.step_program(program);
            }
            Event::Cancel { program, client, ticket } => {
                self.programs[program].cancel(client, ticket);
                return self.step_program(program);
            }
            Event::Reply(call, serial) => call.reply(0, &serial),
            Event::Tick => self.tick(),
            Event::BeginToStop => {
                trace!("the server begins to stop");
                self.server.as_ref().unwrap().handlers.stop(Duration::ZERO);
                self.env.schedule_within(200 * MS, Event::EndServer);
            }
            Event::EndServer => {
                self.end_server();
                self.env.schedule_within(300 * MS, Event::StartServer);
            }
            Event::StartServer => self.start_server(),
        }
        self.step_server();
    }

    fn tick(&mut self) {
        self.env.schedule(Time::now() + TICK, Event::Tick);
        for program in 0..self.programs.len() {
            self.step_program(program);
        }
        ORACLE.with_borrow(Oracle::check_deadlines);
        if !self.is_restarting && self.env.mishap(self.env.plan.restart_rate) {
            self.is_restarting = true;
            self.env
                .schedule_within(TICK, if fastrand::bool() { Event::BeginToStop } else { Event::EndServer });
        }
    }

    fn step_program(&mut self, number: usize) {
        let program = &mut self.programs[number];
        ORACLE.with_borrow_mut(|oracle| program.step(&self.env, oracle));
        self.network.accept(&mut self.env, number, program.is_classic, self.server.as_mut());
        self.network.collect(&mut self.env, Some(number));
    }

    fn step_server(&mut self) {
        if let Some(server) = &mut self.server {
            server.step();
            raise_failure();
        }
        self.network.collect(&mut self.env, None);
    }

    fn start_server(&mut self) {
        trace!("a server starts");
        let plan = &self.env.plan;
        let pool = ThreadPool::without_threads(plan.threads, plan.max_queued);
        let server = SteppedServer::new(pool, plan.max_clients);
        for procedure in [POOLED, INLINE, DEFERRED, FAILING] {
            let thread = if procedure == INLINE { Thread::Network } else { Thread::Pool };
            server.handlers.register(
                procedure,
                thread,
                Box::new(move |call| {
                    let served =
                        std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| serve(procedure, call)));
                    FAILURE.set(served.err());
                }),
            );
        }
        (self.server, self.is_restarting) = (Some(server), false);
    }

    fn end_server(&mut self) {
        trace!("the server ends");
        let mut server = self.server.take().unwrap();
        let mut abandoned = 0;
        for of in server.handlers.metrics() {
            let accounted_for = of.queued + of.running + of.refusals + of.abandoned + of.time_count;
            assert_eq!(of.calls, accounted_for, "the metrics have lost a call: {of:?}");
            abandoned += of.abandoned;
        }
        ORACLE.with_borrow_mut(|oracle| {
            oracle.coverage.reach_if(server.duplicates() > 0, Path::DuplicateRecognised);
            oracle.coverage.reach_if(abandoned > 0, Path::DroppedFromQueue);
        });
    }

    fn is_at_rest(&mut self) -> bool {
        let is_idle =
            |server: &SteppedServer| server.handlers.metrics().iter().all(|of| of.queued + of.running == 0);
        self.programs.iter().all(|program| program.has_recovered)
            && ORACLE.with_borrow(Oracle::have_all_ended)
            && self.server.as_ref().is_some_and(is_idle)
    }
}

fn words(frame: &[u8]) -> String {
    format!(
        "{:x?}",
        Vec::from_iter(frame[4..].as_chunks().0.iter().take(6).map(|word| u32::from_be_bytes(*word)))
    )
}
