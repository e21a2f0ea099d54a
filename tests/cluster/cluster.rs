//! etcd members and lock servers, each on a host of its own.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::time::Duration;

use nix::sys::signal::Signal;
use tempfile::TempDir;
use yfs::lock::Client;

use crate::network::{Host, Network, run};
use crate::support::{LOCK_SERVER, Process, wait_for, wait_until};

pub struct Node {
    pub host: Host,
    pub command: Command,
    process: Option<Process>,
}

impl Node {
    pub fn start(&mut self) {
        self.kill();
        self.process = Some(self.host.start(&mut self.command));
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    pub fn terminate(&mut self) {
        self.signal(Signal::SIGTERM);
        self.process.take().unwrap().exits_with(0);
    }

    pub fn signal(&self, signal: Signal) {
        self.process.as_ref().unwrap().signal(signal);
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().unwrap().pid().as_raw().cast_unsigned()
    }

    /// Undoes any fault.
    pub fn heal(&mut self) {
        self.host.reconnect();
        match &self.process {
            Some(process) => process.signal(Signal::SIGCONT),
            None => self.start(),
        }
    }

    pub fn log(&self) -> String {
        self.process.as_ref().map(Process::stderr).unwrap_or_default()
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        wait_until(text, || self.log().contains(text));
    }

    pub fn address(&self) -> String {
        format!("{}:7749", Network::Clients.address(self.host.number))
    }

    /// Whether a lock server says that it is the active one; `None` if it does not answer.
    pub fn is_active(&self) -> Option<bool> {
        self.is_set("yfs_active ")
    }

    pub fn is_store_failing(&self) -> bool {
        wait_for("the server's answer", || self.is_set("yfs_store_failing "))
    }

    fn is_set(&self, gauge: &str) -> Option<bool> {
        Some(self.get("/metrics")?.lines().find_map(|line| line.strip_prefix(gauge))? == "1")
    }

    /// The whole HTTP response.
    pub fn get(&self, path: &str) -> Option<String> {
        let address = format!("{}:9749", Network::Clients.address(self.host.number)).parse().unwrap();
        let mut stream = TcpStream::connect_timeout(&address, Duration::from_secs(1)).ok()?;
        stream.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
        stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).ok()?;
        let mut page = String::new();
        stream.read_to_string(&mut page).ok()?;
        Some(page)
    }

    #[track_caller]
    pub fn assert_standby(&self) {
        assert!(!wait_for("the server's answer", || self.is_active()));
    }
}

pub struct Cluster {
    pub servers: Vec<Node>,
    pub members: Vec<Node>,
    urls: Vec<String>,
    pub directory: TempDir,
}

impl Cluster {
    /// Three etcd members, and lock servers of which one is active.
    pub fn start(servers: usize) -> Self {
        let mut cluster = Self::plan("http", 3);
        cluster.start_etcd();
        for _ in 0..servers {
            cluster.add_server(&cluster.urls.join(","), &[]);
        }
        cluster.active();
        cluster
    }

    /// The members, yet to be started.
    pub fn plan(scheme: &str, members: usize) -> Self {
        Network::create_both();
        let directory = TempDir::new().unwrap();
        let urls = Vec::from_iter(
            (1..=members).map(|number| format!("{scheme}://{}:2379", Network::Etcd.address(number))),
        );
        let member = |number: usize| {
            let mut command = program("etcd", &directory);
            command.args(membership(number, members)).args(["--listen-peer-urls", &peer_url(number)]);
            command.args([
                "--listen-client-urls",
                &urls[number - 1],
                "--advertise-client-urls",
                &urls[number - 1],
            ]);
            // Only processes die here, and a slow disk would end a term that a test counts on.
            command.arg("--unsafe-no-fsync");
            Node { host: Host::new(number), command, process: None }
        };
        Self { servers: Vec::new(), members: (1..=members).map(member).collect(), urls, directory }
    }

    pub fn start_etcd(&mut self) {
        for member in &mut self.members {
            member.start();
        }
        self.wait_for_etcd();
    }

    pub fn wait_for_etcd(&self) {
        wait_until("etcd", || self.etcdctl("endpoint health").output().unwrap().status.success());
    }

    /// The next server, with no arguments and yet to be started.
    pub fn plan_server(&self) -> Node {
        let host = Host::new(11 + self.servers.len());
        Node { host, command: program(LOCK_SERVER, &self.directory), process: None }
    }

    pub fn add_server(&mut self, urls: &str, flags: &[&str]) -> &Node {
        let mut node = self.plan_server();
        let address = node.address();
        node.command.args(["0.0.0.0:7749?poll=off", "--metrics", "0.0.0.0:9749", "--advertise", &address]);
        node.command.args(["--etcd", urls]).args(flags);
        node.start();
        self.servers.push(node);
        self.servers.last().unwrap()
    }

    pub fn url(&self, member: usize) -> String {
        self.urls[member].clone()
    }

    pub fn active(&self) -> usize {
        self.active_besides(usize::MAX)
    }

    pub fn active_besides(&self, old: usize) -> usize {
        let is_successor = |&index: &usize| index != old && self.servers[index].is_active() == Some(true);
        wait_for("an active server", || (0..self.servers.len()).find(is_successor))
    }

    /// Every server, as clients are given them.
    pub fn address(&self, options: &str) -> String {
        let servers = Vec::from_iter(self.servers.iter().map(Node::address));
        format!("{}?poll=off&{options}", servers.join(","))
    }

    /// Its lease outlasts a failover on a busy machine.
    pub fn client(&self) -> Client {
        Client::connect(&self.address("lease=30s&timeout=60s")).unwrap()
    }

    pub fn etcdctl(&self, words: &str) -> Command {
        self.etcdctl_at(&self.urls.join(","), words)
    }

    pub fn etcdctl_at(&self, urls: &str, words: &str) -> Command {
        let mut command = program("etcdctl", &self.directory);
        command
            .args(["--dial-timeout=30s", "--command-timeout=30s", "--endpoints", urls])
            .args(words.split(' '));
        command
    }

    pub fn keys(&self, prefix: &str) -> Vec<String> {
        let listing = run(&mut self.etcdctl(&format!("get --prefix --keys-only {prefix}")));
        listing.split_whitespace().map(String::from).collect()
    }

    /// The member that leads etcd itself.
    pub fn etcd_leader(&self) -> usize {
        wait_for("etcd's leader", || {
            let table = run(&mut self.etcdctl("endpoint status"));
            let row = table.lines().find(|row| row.contains(", true, "))?;
            self.urls.iter().position(|url| row.starts_with(url))
        })
    }

    /// Replaces every member with one made from the backup.
    pub fn restore_etcd(&mut self, backup: &str) {
        for member in &mut self.members {
            member.kill();
        }
        for number in 1..=self.members.len() {
            std::fs::remove_dir_all(self.directory.path().join(format!("member{number}"))).unwrap();
            run(self.etcdctl("snapshot restore").arg(backup).args(membership(number, self.members.len())));
        }
        self.start_etcd();
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for server in &self.servers {
                eprintln!("--- {}\n{}", server.address(), server.log());
            }
        }
    }
}

/// Without the caller's environment, where a proxy or an etcd setting could lead elsewhere.
pub fn program(name: &str, directory: &TempDir) -> Command {
    let mut command = Command::new(name);
    command.current_dir(directory).env_clear().env("PATH", std::env::var_os("PATH").unwrap());
    command
}

fn peer_url(number: usize) -> String {
    format!("http://{}:2380", Network::Etcd.address(number))
}

fn membership(number: usize, members: usize) -> [String; 4] {
    let peers = Vec::from_iter((1..=members).map(|peer| format!("member{peer}={}", peer_url(peer))));
    [
        format!("--name=member{number}"),
        format!("--data-dir=member{number}"),
        format!("--initial-cluster={}", peers.join(",")),
        format!("--initial-advertise-peer-urls={}", peer_url(number)),
    ]
}
