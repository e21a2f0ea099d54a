//! A lock client in a process of its own, for tests that kill one, stop one or leave it short.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::thread;

use crossbeam::channel::{Receiver, unbounded};
use yfs::lock::{Client, Name};

use crate::support::{PATIENCE, Process};

const ADDRESS: &str = "YFS_TEST_ACTOR_ADDRESS";

pub struct Actor {
    pub process: Process,
    answers: Receiver<String>,
}

impl Actor {
    pub fn start(address: &str) -> Self {
        Self::start_with(address, &[])
    }

    pub fn start_with(address: &str, environment: &[(&str, &str)]) -> Self {
        Self::spawn(Self::command(address).envs(environment.iter().copied()))
    }

    /// To adjust, and then pass to `spawn`.
    pub fn command(address: &str) -> Command {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", "actor::obey_orders", "--ignored", "--nocapture"]).env(ADDRESS, address);
        command
    }

    pub fn spawn(command: &mut Command) -> Self {
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let (lines, (sender, answers)) = (BufReader::new(child.stderr.take().unwrap()).lines(), unbounded());
        thread::spawn(move || {
            for line in lines.map_while(Result::ok) {
                let _ = sender.send(line);
            }
        });
        Self { answers, process: Process(child) }
    }

    pub fn order(&mut self, order: &str) {
        writeln!(self.process.0.stdin.as_ref().unwrap(), "{order}").unwrap();
    }

    /// A token, the kind of an error, or what a callback says.
    #[track_caller]
    pub fn answer(&mut self) -> String {
        self.answers.recv_timeout(PATIENCE).expect("the actor answers")
    }

    #[track_caller]
    pub fn ask(&mut self, order: &str) -> String {
        self.order(order);
        self.answer()
    }

    /// For an order that must succeed, and has no result.
    #[track_caller]
    pub fn tell(&mut self, order: &str) {
        assert_eq!(self.ask(order), "0");
    }

    #[track_caller]
    pub fn lock(&mut self, name: &str) -> u64 {
        self.ask(&format!("lock {name}")).parse().unwrap()
    }
}

#[test]
#[ignore = "not a test: the body of the child processes that other tests start"]
fn obey_orders() {
    let client = Client::connect(&std::env::var(ADDRESS).unwrap()).map(Arc::new);
    let mut hoard = Vec::new();
    for line in std::io::stdin().lines() {
        match client.clone().and_then(|client| obey(&client, &line.unwrap(), &mut hoard)) {
            Ok(token) => eprintln!("{token}"),
            Err(error) => eprintln!("{:?}", error.kind()),
        }
    }
    // At the end of its input it returns from `main`, like a program that never frees its client.
    std::mem::forget(client);
}

fn obey(client: &Arc<Client>, line: &str, hoard: &mut Vec<File>) -> yfs::Result<u64> {
    let (verb, argument) = line.split_once(' ').unwrap_or((line, ""));
    let name = Name::from(argument);
    match verb {
        "lock" => return client.lock(name).map(|guard| guard.keep()),
        "token" => return client.token(&name),
        "count" => return crate::chaos::count_until_killed(client, argument),
        "take" => return crate::word_chaos::take_until_killed(client, argument),
        "release" => client.release(&[name], None)?,
        "lock_on_a_thread" => {
            let client = client.clone();
            thread::spawn(move || eprintln!("{:?}", client.lock(name).map(|guard| guard.keep())));
        }
        "on_loss" => client.on_loss(|name, _| report("lost", name))?,
        "on_return" => client.on_return(|name, _| report("flushed", name))?,
        "take_descriptors" => hoard.extend(std::iter::from_fn(|| File::open("/dev/null").ok())),
        "free_descriptors" => hoard.clear(),
        "block_the_log" => {
            log::set_logger(&BlockedLog).unwrap();
            log::set_max_level(log::LevelFilter::Debug);
        }
        "show_warnings" => {
            log::set_logger(&ShownLog).unwrap();
            log::set_max_level(log::LevelFilter::Warn);
        }
        "pairs" => {
            for _ in 0..200 {
                client.lock(name.clone())?.release()?;
            }
        }
        "pairs_then_exit" => {
            for _ in 0..200 {
                client.lock(name.clone())?.release()?;
            }
            std::process::exit(0)
        }
        "exit" => std::process::exit(0),
        _ => panic!("unknown order {line}"),
    }
    Ok(0)
}

/// The callbacks for the lock named `slow` never return.
fn report(event: &str, name: &Name) {
    eprintln!("{event} {name}");
    if name.as_bytes() == b"slow" {
        hang();
    }
}

fn hang() {
    loop {
        thread::park();
    }
}

/// Each line is an answer.
struct ShownLog;

impl log::Log for ShownLog {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        eprintln!("{}", record.args());
    }

    fn flush(&self) {}
}

/// Like a full pipe.
struct BlockedLog;

impl log::Log for BlockedLog {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, _: &log::Record<'_>) {
        hang();
    }

    fn flush(&self) {}
}
