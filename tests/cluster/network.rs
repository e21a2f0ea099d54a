//! Hosts as nameless network namespaces, which vanish with the test.

use std::fs::File;
use std::process::Command;
use std::thread;

use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::gettid;

use crate::support::Process;

/// Two networks, so that a server can lose etcd and keep its clients.
#[derive(Clone, Copy, Debug)]
pub enum Network {
    Clients,
    Etcd,
}

impl Network {
    pub const BOTH: [Self; 2] = [Self::Clients, Self::Etcd];
    /// The test's own host number.
    pub const TEST: usize = 254;

    pub fn address(self, host: usize) -> String {
        format!("10.0.{}.{host}", self as u8)
    }

    /// Moves this thread, and all that it starts later, to a new namespace with both bridges.
    pub fn create_both() {
        enter_new_namespace();
        for network in Self::BOTH {
            // Left alone, a bridge takes the hardware address of a port, and changes it at a cut.
            ip(&format!("link add {network:?} address 02:00:00:00:00:0{} type bridge", network as u8));
            network.bring_up(Self::TEST);
        }
    }

    fn bring_up(self, host: usize) {
        ip(&format!("address add {}/24 dev {self:?}", self.address(host)));
        ip(&format!("link set {self:?} up"));
    }
}

pub struct Host {
    pub number: usize,
    namespace: File,
}

impl Host {
    pub fn new(number: usize) -> Self {
        let test = gettid();
        let make = move || {
            enter_new_namespace();
            for network in Network::BOTH {
                ip(&format!("link add {network:?} type veth peer name {network:?}{number} netns {test}"));
                network.bring_up(number);
            }
            File::open("/proc/thread-self/ns/net").unwrap()
        };
        let host = Self { number, namespace: thread::spawn(make).join().unwrap() };
        host.reconnect();
        host
    }

    pub fn start(&self, command: &mut Command) -> Process {
        let start = || {
            setns(&self.namespace, CloneFlags::CLONE_NEWNET).unwrap();
            Process::start(command)
        };
        thread::scope(|scope| scope.spawn(start).join().unwrap())
    }

    /// Its packets are dropped without a word.
    pub fn cut_from(&self, network: Network) {
        ip(&format!("link set {network:?}{} nomaster", self.number));
    }

    pub fn reconnect(&self) {
        for network in Network::BOTH {
            ip(&format!("link set {network:?}{} master {network:?} up", self.number));
        }
    }
}

fn enter_new_namespace() {
    unshare(CloneFlags::CLONE_NEWNET).expect("network namespaces need root, or `make test-cluster`");
    ip("link set lo up");
}

fn ip(words: &str) {
    run(Command::new("ip").args(words.split(' ')));
}

/// Runs a command that must succeed, and returns its output.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|cause| panic!("cannot run {command:?}: {cause}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into()
}
