//! The recipes in the manual, as they are written there.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use nix::sys::signal::Signal;

use crate::support::{Process, Scene, wait_until};

const TABLE: &str = "CREATE TABLE report (id INTEGER PRIMARY KEY, body TEXT, token BIGINT NOT NULL)";

/// The shell examples under a heading.
fn recipe(heading: &str) -> Vec<&'static str> {
    let page = include_str!("../../docs/recipes.md");
    let section = page.split("\n## ").find(|section| section.starts_with(heading)).unwrap();
    section.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next()).collect()
}

fn write_script(scene: &Scene, name: &str, body: &str) {
    // Through a shell: a file that this process has open may be busy for a child of another test.
    let mut command = scene.command("sh");
    Process::start(command.args(["-c", r#"printf '#!/bin/sh\n%s\n' "$1" > "$0""#, name, body])).exits_with(0);
    fs::set_permissions(scene.path(name), fs::Permissions::from_mode(0o755)).unwrap();
}

fn read(scene: &Scene, name: &str) -> String {
    fs::read_to_string(scene.path(name)).unwrap_or_default()
}

#[test]
fn a_cron_job_runs_once() {
    let scene = Scene::new();
    write_script(&scene, "report.sh", "echo ran >> log");
    for _wave in 0..2 {
        for host in [(); 3].map(|()| scene.shell(recipe("A cron job")[0])) {
            host.exits_with(0);
        }
    }
    assert_eq!(read(&scene, "log"), "ran\n");
}

#[test]
fn no_gpu_has_two_jobs() {
    let scene = Scene::new();
    let train = r#"set -e; gpus=$(echo "$CUDA_VISIBLE_DEVICES" | tr , ' '); mkdir $gpus
                   echo $gpus >> log; until [ -e go ]; do sleep 0.05; done; rmdir $gpus"#;
    write_script(&scene, "train", train);
    let jobs = [(); 6].map(|()| scene.shell(&format!("set -e\n{}", recipe("A pool")[0])));
    scene.wait_for_waiters("gpu", 2);
    wait_until("four jobs to run", || read(&scene, "log").lines().count() == 4);
    fs::write(scene.path("go"), "").unwrap();
    for job in jobs {
        job.exits_with(0);
    }
    let log = read(&scene, "log");
    assert!(log.split_whitespace().count() == 18 && log.chars().all(|it| "0123 \n".contains(it)), "{log}");
}

#[test]
fn a_follower_moves_to_the_next_leader() {
    let (scene, recipe) = (Scene::new(), recipe("A leader"));
    write_script(&scene, "serve", "exec sleep 200");
    write_script(&scene, "follow", r#"echo "$1" > following"#);
    let follower = scene.shell(recipe[1]);
    let replica = |address| scene.shell(&format!("ADDRESS={address}; exec {}", recipe[0]));
    let first = replica("a:1");
    wait_until("the first leader", || read(&scene, "following") == "a:1\n");
    let _second = replica("b:2");
    scene.wait_for_waiters("api", 1);
    drop(first);
    wait_until("the second leader", || read(&scene, "following") == "b:2\n");
    nix::sys::signal::killpg(follower.pid(), Signal::SIGKILL).unwrap();
}

#[test]
fn replicas_migrate_once_and_serve_only_afterwards() {
    let scene = Scene::new();
    write_script(&scene, "migrate", "[ -e schema ] || { echo migrated >> log; sleep 0.1; touch schema; }");
    write_script(&scene, "serve", "[ -e schema ]");
    for replica in [(); 3].map(|()| scene.shell(recipe("Database migrations")[0])) {
        replica.exits_with(0);
    }
    assert_eq!(read(&scene, "log"), "migrated\n");
}

/// `client` runs one statement. `prelude` goes before each script.
fn check_fencing(scene: &Scene, prelude: &str, client: &str, write: &str) {
    assert!(include_str!("../../docs/recipes.md").contains(TABLE));
    let run = |script: &str, status| scene.shell(&format!("{prelude}\n{script}")).exits_with(status).stdout();
    run(&format!("{client} \"{TABLE}; INSERT INTO report VALUES (1, 'old', 0)\""), 0);
    write_script(scene, "write.sh", write);
    let stale = run("yfs lock report -c 'echo -n $YFS_LOCK_TOKEN'", 0);
    let newer = run("yfs lock report -c './write.sh && ./write.sh && echo $YFS_LOCK_TOKEN'", 0);
    run(&format!("YFS_LOCK_TOKEN={stale} ./write.sh"), 1);
    assert_eq!(run(&format!("{client} 'SELECT body, token FROM report'"), 0), format!("new|{newer}"));
}

#[test]
#[ignore = "needs sqlite3: make test-tools"]
fn sqlite_refuses_a_stale_write() {
    check_fencing(&Scene::new(), "", "sqlite3 app.db", recipe("Fencing")[0]);
}

#[test]
#[ignore = "needs pg_virtualenv: make test-tools"]
fn postgresql_refuses_a_stale_write() {
    let scene = Scene::new();
    // It makes a cluster of its own, and drops it when the command ends.
    let keep = "env | grep -E '^PG(HOST|PORT|USER|PASSWORD|DATABASE)=' > vars; mv vars ready
                for _ in $(seq 1200); do [ -e ready ] || break; sleep 0.1; done";
    let cluster = Process::start(scene.command("pg_virtualenv").args(["-t", "sh", "-c", keep]));
    scene.wait_for_line("ready");
    check_fencing(&scene, "export $(cat ready)", "psql -qAt -c", recipe("Fencing")[1]);
    fs::remove_file(scene.path("ready")).unwrap();
    cluster.exits_with(0);
}
