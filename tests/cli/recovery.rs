//! A server that waits for a dead client: seeing it, skipping it with `yfs evict` or
//! `yfs break --force`, and bounding it with `--max-lease`.

use std::time::{Duration, SystemTime};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::support::{Process, Scene, assert_contains, wait_until};

const STATE: [&str; 2] = ["--state", "state"];

struct DeadHolder {
    client: String,
    pid: Pid,
}

/// Leaves a lock held for an hour by a process that is gone.
fn dead_holder(scene: &Scene, name: &str) -> DeadHolder {
    let address = format!("{}?lease=1h", scene.address);
    let script = "echo $PPID; exec sleep 200";
    let mut holder = scene.yfs(&["lock", "--server", &address, "--label", "night\njob", name, "-c", script]);
    kill(Pid::from_raw(holder.first_line().unwrap().parse().unwrap()), Signal::SIGKILL).unwrap();
    let client = status(scene, &[name])["locks"][0]["holders"][0]["client"].as_str().unwrap().into();
    DeadHolder { client, pid: holder.exits_with(75).pid() }
}

fn recovering() -> (Scene, DeadHolder) {
    let mut scene = Scene::with(&["0", STATE[0], STATE[1]]);
    let holder = dead_holder(&scene, "a");
    scene.restart(&STATE);
    (scene, holder)
}

fn status(scene: &Scene, arguments: &[&str]) -> Value {
    let job = scene.yfs(&[&["status", "--json"], arguments].concat()).exits_with(0);
    serde_json::from_str(&job.stdout()).unwrap()
}

/// Returns once it has said that the server is recovering.
fn waiter(scene: &Scene, flags: &[&str]) -> Process {
    let address = format!("{}?timeout=200s", scene.address);
    let waiter =
        scene.yfs(&[&["lock", "--verbose", "--server", &address], flags, &["a", "echo", "ran"]].concat());
    wait_until("the notice", || waiter.stderr().contains("waiting for a: the server is recovering"));
    waiter
}

#[test]
fn status_says_for_whom_the_server_waits_and_until_when() {
    let (scene, DeadHolder { client, pid }) = recovering();
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    let table = scene.yfs(&["status", "a"]).exits_with(0).stdout();
    assert_contains(&table, "The server is recovering, until 2");
    assert_contains(&table, &format!("client {client} (pid {pid} on {}, label night\\njob)", host.trim()));
    assert!(!table.contains("is free"), "{table}");

    let recovery = &status(&scene, &[])["recovery"];
    let awaited = &recovery["awaited"][0];
    assert_eq!(
        json!([
            awaited["client"],
            awaited["host"],
            awaited["pid"],
            awaited["label"],
            recovery["awaited_count"]
        ]),
        json!([client, host.trim(), pid.as_raw(), "night\njob", 1])
    );
    let until = humantime::parse_rfc3339(recovery["until"].as_str().unwrap()).unwrap();
    let remaining = Duration::from_secs_f64(recovery["remaining_seconds"].as_f64().unwrap());
    for left in [remaining, until.duration_since(SystemTime::now()).unwrap()] {
        assert!((3000..5000).contains(&left.as_secs()), "{recovery}");
    }
}

#[test]
fn giving_up_on_a_recovering_server_is_never_a_conflict() {
    let (scene, holder) = recovering();
    let address = format!("{}?timeout=5s", scene.address);
    let jobs = ["-n", "-w0", "-w0.2"]
        .map(|flag| scene.yfs(&["lock", "--server", &address, flag, "-E0", "other", "echo", "ran"]));
    for job in jobs {
        let job = job.exits_with(68);
        assert_contains(&job.stderr(), "recovering");
        assert_contains(&job.stderr(), &format!("client {} (pid {}", holder.client, holder.pid));
        assert_eq!(job.stdout(), "");
    }
}

#[test]
fn waiters_are_told_of_recovery_and_outlast_it_even_under_nonblock() {
    let (scene, holder) = recovering();
    let waiters = [waiter(&scene, &["-s"]), waiter(&scene, &["-s", "-n"]), waiter(&scene, &["-s", "-w200"])];
    scene.yfs(&["evict", &holder.client]).exits_with(0);
    for waiter in waiters {
        assert_eq!(waiter.exits_with(0).stdout(), "ran\n");
    }
    assert_eq!(status(&scene, &[]), json!({ "locks": [], "cycles": [] }));
}

#[test]
fn a_lock_that_is_busy_after_recovery_is_a_conflict() {
    let mut scene = Scene::with(&["0", STATE[0], STATE[1]]);
    let _living = scene.hold(&["--server", &format!("{}?lease=60s", scene.address), "a"]);
    let dead = dead_holder(&scene, "b");
    scene.restart(&STATE);
    let waiter = waiter(&scene, &["-n", "-E7"]);
    scene.yfs(&["evict", &dead.client]).exits_with(0);
    assert_eq!(waiter.exits_with(7).stdout(), "");
}

#[test]
fn an_eviction_frees_a_dead_holders_lock_for_good_and_is_logged() {
    let mut scene = Scene::with(&["0", STATE[0], STATE[1]]);
    let DeadHolder { client, .. } = dead_holder(&scene, "a");
    assert_contains(&scene.yfs(&["status", "--clients"]).exits_with(0).stdout(), &client);
    assert_eq!(scene.yfs(&["evict", &client]).exits_with(0).stdout(), format!("evicted client {client}\n"));
    wait_until("the log", || {
        scene.server.stderr().lines().any(|line| line.contains("evict") && line.contains(&client))
    });
    scene.restart(&STATE);
    scene.yfs(&["lock", "-n", "a", "true"]).exits_with(0);
    assert_contains(&scene.yfs(&["evict", &client]).exits_with(1).stderr(), "has no session");
}

#[test]
fn a_living_client_that_is_evicted_stops_its_command() {
    let scene = Scene::new();
    let holder = scene.hold(&["a"]);
    let listing = status(&scene, &[]);
    scene.yfs(&["evict", listing["locks"][0]["holders"][0]["client"].as_str().unwrap()]).exits_with(0);
    holder.exits_with(75);
}

#[test]
fn a_forced_break_skips_a_dead_holders_lease_also_during_recovery() {
    let (scene, awaited) = recovering();
    let report = scene.yfs(&["break", "--force", "a"]).exits_with(0).stdout();
    assert_contains(&report, &format!("evicted client {}", awaited.client));
    let holder = dead_holder(&scene, "a");
    let report = scene.yfs(&["break", "--force", "a"]).exits_with(0).stdout();
    assert_contains(&report, &format!("broke a, held by pid {}", holder.pid));
    scene.yfs(&["lock", "-n", "a", "true"]).exits_with(0);
    assert_contains(&scene.yfs(&["break", "--force", "a"]).exits_with(1).stderr(), "nobody holds a");
}

#[test]
fn a_forced_break_during_recovery_also_frees_a_lock_that_was_held_without_a_lease() {
    let mut scene = Scene::with(&["0", STATE[0], STATE[1]]);
    let unleased = yfs::lock::Client::connect(&format!("{}?lease=off", scene.address)).unwrap();
    let _guard = unleased.lock("b").unwrap();
    dead_holder(&scene, "a");
    scene.restart(&STATE);
    scene.yfs(&["break", "--force", "b"]).exits_with(0);
    scene.yfs(&["lock", "-n", "b", "true"]).exits_with(0);
}

#[test]
fn a_forced_break_during_recovery_also_ends_a_minimum_hold() {
    let mut scene = Scene::with(&["0", STATE[0], STATE[1]]);
    scene.yfs(&["lock", "--at-least", "1h", "b", "true"]).exits_with(0);
    dead_holder(&scene, "a");
    scene.restart(&STATE);
    scene.yfs(&["break", "--force", "b"]).exits_with(0);
    scene.yfs(&["lock", "-n", "b", "true"]).exits_with(0);
}

#[test]
fn a_forced_break_does_not_guess_among_several_awaited_clients() {
    let mut scene = Scene::with(&["0", STATE[0], STATE[1]]);
    let holders = ["a", "b"].map(|name| dead_holder(&scene, name));
    scene.restart(&STATE);
    let errors = scene.yfs(&["break", "--force", "a"]).exits_with(64).stderr();
    for holder in holders {
        assert_contains(&errors, &holder.client);
    }
    assert_eq!(status(&scene, &[])["recovery"]["awaited_count"], 2);
}

#[test]
fn skipping_a_wait_needs_the_right_to_break() {
    let scene = Scene::with(&["0", "--breakers", "ops"]);
    let holder = dead_holder(&scene, "a");
    scene.yfs(&["evict", &holder.client]).exits_with(77);
    scene.yfs(&["break", "--force", "a"]).exits_with(77);
    scene.yfs(&["lock", "-n", "a", "true"]).exits_with(1);
}

#[test]
fn evict_takes_only_a_whole_id_and_the_help_names_what_is_set_aside() {
    let scene = Scene::new();
    for id in ["4242", "web1", "+00000000000002a", "0x0000000000002a"] {
        assert_contains(&scene.yfs(&["evict", id]).exits_with(64).stderr(), "16 hexadecimal digits");
    }
    for command in ["evict", "break"] {
        assert_contains(&scene.yfs(&[command, "--help"]).exits_with(0).stdout(), "sets aside the guarantees");
    }
}

#[test]
fn a_lease_past_the_servers_maximum_is_refused() {
    let scene = Scene::with(&["0", "--max-lease", "30s"]);
    let lock = |lease| {
        scene.yfs(&["lock", "--server", &format!("{}?lease={lease}", scene.address), "a", "echo", "ran"])
    };
    assert_eq!(lock("30s").exits_with(0).stdout(), "ran\n");
    for lease in ["31s", "off"] {
        let job = lock(lease).exits_with(76);
        assert_contains(&job.stderr(), "30s");
        assert_eq!(job.stdout(), "");
    }
}
