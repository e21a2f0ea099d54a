//! A lock client in a process of its own, for tests that kill or stop one.

use std::io::{BufRead, BufReader, Write};
use std::process::{ChildStderr, Command, Stdio};

use yfs::lock::{Client, Name};

use crate::support::Process;

const ADDRESS: &str = "YFS_TEST_ACTOR_ADDRESS";

pub struct Actor {
    pub process: Process,
    answers: BufReader<ChildStderr>,
}

impl Actor {
    pub fn start(address: &str) -> Self {
        Self::start_with(address, &[])
    }

    pub fn start_with(address: &str, environment: &[(&str, &str)]) -> Self {
        let mut child = Command::new(std::env::current_exe().unwrap())
            .args(["--exact", "actor::obey_orders", "--ignored", "--nocapture"])
            .env(ADDRESS, address)
            .envs(environment.iter().copied())
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        Self { answers: BufReader::new(child.stderr.take().unwrap()), process: Process(child) }
    }

    pub fn order(&mut self, order: &str) {
        writeln!(self.process.0.stdin.as_ref().unwrap(), "{order}").unwrap();
    }

    /// A token, or the kind of an error.
    pub fn answer(&mut self) -> String {
        let mut line = String::new();
        self.answers.read_line(&mut line).unwrap();
        line.trim().into()
    }

    pub fn ask(&mut self, order: &str) -> String {
        self.order(order);
        self.answer()
    }

    pub fn lock(&mut self, name: &str) -> u64 {
        self.ask(&format!("lock {name}")).parse().unwrap()
    }
}

#[test]
#[ignore = "not a test: the body of the child processes that other tests start"]
fn obey_orders() {
    let client = Client::connect(&std::env::var(ADDRESS).unwrap()).unwrap();
    for line in std::io::stdin().lines() {
        let line = line.unwrap();
        let (verb, argument) = line.split_once(' ').unwrap_or((&line, ""));
        let name = Name::from(argument);
        let result = match verb {
            "lock" => client.lock(name).map(|guard| guard.keep()),
            "token" => client.token(&name),
            "release" => client.release(&[name], None).map(|()| 0),
            "count" => crate::chaos::count_until_killed(&client, argument),
            // Without dropping the client, as a C program that never frees it.
            "exit" => std::process::exit(0),
            _ => panic!("unknown order {line}"),
        };
        eprintln!("{}", result.map_or_else(|error| format!("{:?}", error.kind()), |token| token.to_string()));
    }
}
