//! The commands of `docs/deployment.md`, with addresses in place of their host names.

use std::os::unix::fs::PermissionsExt;

use yfs::lock::{Client, Health};

use crate::cluster::{Cluster, program};
use crate::network::{Network, run};
use crate::support::{YFS, assert_contains, wait_until};

fn arguments(program: &str, this_server: &str) -> Vec<String> {
    let prefix = format!("{program} ");
    let line = include_str!("../../docs/deployment.md").lines().find_map(|line| line.strip_prefix(&prefix));
    let mut line = line.unwrap().replace("--advertise locks-a", &format!("--advertise {this_server}"));
    for (name, host) in [("locks-a", 11), ("locks-b", 12)] {
        line = line.replace(name, &Network::Clients.address(host));
    }
    for host in 1..=3 {
        line = line.replace(&format!("etcd-{host}"), &Network::Etcd.address(host));
    }
    line.split(' ').map(String::from).collect()
}

#[test]
fn the_example_runs_a_command_under_a_lock_before_and_after_a_hand_over() {
    let mut cluster = Cluster::plan("http", 3);
    cluster.start_etcd();
    for (name, awaited) in [("locks-a", "now the active one"), ("locks-b", "standing by")] {
        let mut server = cluster.plan_server();
        server.command.args(arguments("lock_server", name));
        server.start();
        server.wait_for_log(awaited);
        cluster.servers.push(server);
    }
    let script = cluster.directory.path().join("report.sh");
    std::fs::write(&script, "#!/bin/sh\necho reported\n").unwrap();
    std::fs::set_permissions(&script, PermissionsExt::from_mode(0o755)).unwrap();
    let mut report = program(YFS, &cluster.directory);
    report.args(arguments("yfs", ""));
    assert_eq!(run(&mut report), "reported\n");
    cluster.servers[0].terminate();
    assert_eq!(run(&mut report), "reported\n");
}

#[test]
fn the_commands_for_a_full_etcd_bring_the_service_back() {
    let mut cluster = Cluster::plan("http", 1);
    cluster.members[0].command.arg("--quota-backend-bytes=2000000");
    cluster.start_etcd();
    cluster.add_server(&cluster.url(0), &[]);
    let client = Client::connect(&cluster.address("lease=5m&timeout=60s")).unwrap();
    let held = client.lock("a").unwrap();
    let put = format!("put ballast {}", "x".repeat(100_000));
    wait_until("etcd to fill up", || !cluster.etcdctl(&put).output().unwrap().status.success());
    let server = &cluster.servers[0];
    wait_until("the term to end", || server.is_active() == Some(false) && server.is_store_failing());
    assert_contains(&Health::of(&server.address()).unwrap().to_string(), "database space exceeded");

    let section = include_str!("../../docs/deployment.md").split_once("### When etcd is full").unwrap().1;
    let commands = section.split("```").nth(1).unwrap().strip_prefix("sh").unwrap();
    run(program("sh", &cluster.directory).args(["-ec", commands]).env("ETCDCTL_ENDPOINTS", cluster.url(0)));
    client.lock("b").unwrap().release().unwrap();
    held.release().unwrap();
    assert!(!server.is_store_failing());
}
