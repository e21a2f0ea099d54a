//! A counter that checks tokens, kept while servers and etcd members fail.
//!
//! `YFS_FAILOVERS` sets the number of failovers, and `YFS_SEED` the choice of faults.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use yfs::lock::{Client, Guard, Mode, Token};

use crate::cluster::{Cluster, Node};
use crate::network::Network;
use crate::support::{wait_for, wait_until};

const WORKERS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    Kill,
    Terminate,
    Pause,
    CutFromEtcd,
    CutFromAll,
}

impl Fault {
    const OF_SERVERS: [Self; 5] =
        [Self::Kill, Self::Terminate, Self::Pause, Self::CutFromEtcd, Self::CutFromAll];
    const OF_MEMBERS: [Self; 3] = [Self::Kill, Self::Pause, Self::CutFromEtcd];

    fn strike(self, node: &mut Node) {
        match self {
            Self::Kill => node.kill(),
            Self::Terminate => node.terminate(),
            Self::Pause => node.signal(Signal::SIGSTOP),
            Self::CutFromEtcd => node.host.cut_from(Network::Etcd),
            Self::CutFromAll => {
                for network in Network::BOTH {
                    node.host.cut_from(network);
                }
            }
        }
    }
}

#[derive(Default)]
struct Counter {
    value: u64,
    highest_token: Token,
    acknowledged: u64,
    double_grants: u64,
    lost_holds: u64,
    last_update: Option<Instant>,
    longest_stall: Duration,
}

impl Counter {
    /// Refuses an old token. If its holder still believes in it, two held the lock at once.
    fn admits(&mut self, guard: &Guard) -> bool {
        self.highest_token = self.highest_token.max(guard.token());
        let is_latest = guard.token() == self.highest_token;
        self.double_grants += u64::from(!is_latest && guard.check().is_ok());
        is_latest
    }
}

/// Reads and writes apart, so that an overlap would lose an update.
fn increment(counter: &Mutex<Counter>, guard: &Guard) {
    let read = {
        let mut counter = counter.lock().unwrap();
        counter.double_grants += u64::from(guard.token() == counter.highest_token);
        counter.admits(guard).then_some(counter.value)
    };
    thread::sleep(Duration::from_millis(10));
    let mut counter = counter.lock().unwrap();
    if let Some(value) = read.filter(|_| counter.admits(guard)) {
        (counter.value, counter.acknowledged) = (value + 1, counter.acknowledged + 1);
        let stall = counter.last_update.replace(Instant::now()).map(|last| last.elapsed());
        counter.longest_stall = counter.longest_stall.max(stall.unwrap_or_default());
    }
}

fn acquire<'a>(client: &'a Client, name: &str) -> Option<Guard<'a>> {
    let guard = client.acquire(&[(name.into(), Mode::Exclusive)], Duration::from_secs(5));
    if guard.is_err() {
        thread::sleep(Duration::from_millis(10));
    }
    guard.ok()
}

/// Holds a lock through every failover, or waits to, so that reclaims are put to the test too.
fn hold(client: &Client, fence: &Mutex<Counter>, done: &AtomicBool) {
    let Some(guard) = acquire(client, "kept") else { return };
    while !done.load(Ordering::Relaxed) {
        if !fence.lock().unwrap().admits(&guard) || guard.check().is_err() {
            return fence.lock().unwrap().lost_holds += 1;
        }
        thread::sleep(Duration::from_millis(20));
    }
}

struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// Returns the longest time without an update.
fn fail_over(
    cluster: &mut Cluster,
    counter: &Mutex<Counter>,
    fault: Fault,
    member: Option<(usize, Fault)>,
) -> Duration {
    let wait_for_updates = || {
        let target = counter.lock().unwrap().acknowledged + 5 * WORKERS as u64;
        wait_until("updates", || counter.lock().unwrap().acknowledged >= target);
    };
    wait_for_updates();
    let old = cluster.active();
    counter.lock().unwrap().longest_stall = Duration::ZERO;
    if let Some((member, fault)) = member {
        fault.strike(&mut cluster.members[member]);
    }
    fault.strike(&mut cluster.servers[old]);
    // The other clients could all have stayed with an old server that went on serving.
    let new = cluster.active_besides(old);
    let newcomer = Client::connect(&format!("{}?timeout=60s", cluster.servers[new].address())).unwrap();
    increment(counter, &wait_for("a newcomer's turn", || acquire(&newcomer, "counter")));
    wait_for_updates();
    let stall = counter.lock().unwrap().longest_stall;

    for node in cluster.members.iter_mut().chain(&mut cluster.servers) {
        node.heal();
    }
    cluster.wait_for_etcd();
    wait_for("the old server", || cluster.servers[old].is_active());
    let both_serve = [new, old, new].iter().all(|&index| cluster.servers[index].is_active() == Some(true));
    assert!(!both_serve, "two servers are active");
    stall
}

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().expect(name))
}

#[test]
fn no_lock_is_granted_twice_and_no_update_is_lost() {
    let (failovers, seed) = (setting("YFS_FAILOVERS").unwrap_or(6), setting("YFS_SEED").unwrap_or(1));
    let mut random = fastrand::Rng::with_seed(seed);
    let mut cluster = Cluster::start(3);
    let (counter, fence, done) =
        (Mutex::<Counter>::default(), Mutex::<Counter>::default(), AtomicBool::new(false));
    // The kept lock's lease outlasts a failover that has to wait for etcd's own election.
    let options = ["timeout=60s"; WORKERS].into_iter().chain(["timeout=60s&lease=60s"; 2]);
    let clients = Vec::from_iter(options.map(|options| Client::connect(&cluster.address(options)).unwrap()));
    let mut stalls = BTreeMap::<_, Vec<_>>::new();
    thread::scope(|scope| {
        let _stop = SetOnDrop(&done);
        for (index, client) in clients.iter().enumerate() {
            let (counter, fence, done) = (&counter, &fence, &done);
            scope.spawn(move || {
                while !done.load(Ordering::Relaxed) {
                    match index {
                        0..WORKERS => {
                            if let Some(guard) = acquire(client, "counter") {
                                increment(counter, &guard);
                            }
                        }
                        _ => hold(client, fence, done),
                    }
                }
            });
        }
        for round in 0..failovers as usize {
            let fault = Fault::OF_SERVERS[round % Fault::OF_SERVERS.len()];
            let member = (round % 2 == 1).then(|| {
                let member = if random.bool() { cluster.etcd_leader() } else { random.usize(..3) };
                (member, random.choice(Fault::OF_MEMBERS).unwrap())
            });
            let stall = fail_over(&mut cluster, &counter, fault, member);
            println!("{round}: {fault:?}, etcd member {member:?}: no update for {stall:.2?}");
            stalls.entry((member.is_some(), fault)).or_default().push(stall);
        }
    });
    for ((with_member, fault), mut stalls) in stalls {
        stalls.sort();
        let (runs, median, longest) = (stalls.len(), stalls[stalls.len() / 2], stalls[stalls.len() - 1]);
        let also = if with_member { " with an etcd member" } else { "" };
        println!("{fault:?}{also}: {runs} runs, median {median:.2?}, longest {longest:.2?}");
    }
    let (counter, fence) = (counter.into_inner().unwrap(), fence.into_inner().unwrap());
    println!("{} updates", counter.acknowledged);
    assert_eq!((counter.double_grants, fence.double_grants, fence.lost_holds), (0, 0, 0));
    assert_eq!(counter.value, counter.acknowledged);
    assert_ne!(fence.highest_token, 0);
}
