//! An etcd that wants a password.

use std::fs;

use yfs::lock::Client;

use crate::cluster::{Cluster, program};
use crate::network::{Network, run};
use crate::support::{LOCK_SERVER, Process, YFS, assert_contains, wait_until};

const LOGIN: [&str; 2] = ["--etcd-user=locks", "--etcd-password-file=password"];

/// One member that knows the user, and has yet to ask for passwords.
fn etcd_with_user(tokens: &str) -> Cluster {
    let mut cluster = Cluster::plan("http", 1);
    fs::write(cluster.directory.path().join("signing.key"), "for tokens").unwrap();
    fs::write(cluster.directory.path().join("password"), "\u{feff}s3cret\r\n").unwrap();
    cluster.members[0].command.args(["--bcrypt-cost=4", "--auth-token", tokens]);
    cluster.start_etcd();
    for words in [
        "user add root:root",
        "user add locks:s3cret",
        "role add locks",
        "role grant-permission --prefix locks readwrite /yfs/",
        "user grant-role locks locks",
    ] {
        run(&mut cluster.etcdctl(words));
    }
    cluster
}

fn renewals(cluster: &Cluster) -> u64 {
    let fields = run(&mut cluster.etcdctl("--user=root:root get /yfs/leader --write-out=fields"));
    fields.lines().find_map(|line| line.strip_prefix("\"Version\" : ")).unwrap().parse().unwrap()
}

#[test]
fn one_term_lasts_through_the_start_of_authentication_and_the_expiry_of_tokens() {
    let mut cluster = etcd_with_user("jwt,priv-key=signing.key,sign-method=HS256,ttl=3s");
    cluster.add_server(&cluster.url(0), &LOGIN);
    let client = cluster.client();
    let held = client.lock("a").unwrap();
    run(&mut cluster.etcdctl("auth enable"));
    // Two a second, so they outlast two tokens.
    let enough = renewals(&cluster) + 16;
    wait_until("the renewals", || renewals(&cluster) >= enough);
    held.release().unwrap();
    let log = cluster.servers[0].log();
    assert!(!log.contains("lapsed") && !log.contains("s3cret"), "{log}");
}

#[test]
fn a_lock_outlives_a_new_password_and_a_member_that_forgets_its_tokens() {
    let mut cluster = etcd_with_user("simple");
    run(&mut cluster.etcdctl("auth enable"));
    cluster.add_server(&cluster.url(0), &LOGIN);
    let client = cluster.client();
    let held = client.lock("a").unwrap();
    let password = cluster.directory.path().join("password");
    fs::write(&password, "an0ther\n").unwrap();
    run(cluster
        .etcdctl("--user=root:root user passwd locks --interactive=false")
        .stdin(fs::File::open(password).unwrap()));
    cluster.members[0].start();
    // A new session must be stored.
    wait_until("a write", || cluster.client().lock("b").is_ok());
    held.release().unwrap();
}

#[test]
fn a_standby_that_cannot_log_in_says_so_until_it_can() {
    let mut cluster = etcd_with_user("simple");
    run(&mut cluster.etcdctl("auth enable"));
    let own_password = cluster.directory.path().join("own");
    fs::write(&own_password, "wr0ng").unwrap();
    cluster.add_server(&cluster.url(0), &LOGIN);
    cluster.active();
    cluster.add_server(&cluster.url(0), &[LOGIN[0], "--etcd-password-file=own"]);
    let standby = &cluster.servers[1];
    wait_until("the metric", || standby.is_store_failing());
    standby.wait_for_log("authentication failed");
    let probe = |arguments: &[&str], status| {
        let mut yfs = program(YFS, &cluster.directory);
        Process::start(yfs.args(arguments).env("YFS_SERVER", standby.address())).exits_with(status).stdout()
    };
    let refusal = Client::connect(&format!("{}?timeout=2s", standby.address())).err().unwrap().to_string();
    for told in [probe(&["health"], 0), probe(&["health", "--ready"], 1), refusal, standby.log()] {
        assert_contains(&told, "authentication failed");
        assert!(!told.contains("wr0ng"), "{told}");
    }
    for (path, status) in [("/health", " 200 "), ("/ready", " 503 ")] {
        let response = standby.get(path).unwrap();
        assert!(response.contains(status) && response.ends_with("standby, store failing\n"), "{response}");
    }

    fs::write(own_password, "s3cret").unwrap();
    wait_until("the metric", || !standby.is_store_failing());
    assert_contains(&probe(&["health"], 0), "the active one is");
}

#[test]
fn a_password_on_the_command_line_is_refused_and_not_repeated() {
    Network::create_both();
    let directory = tempfile::tempdir().unwrap();
    for arguments in [
        "--etcd http://locks:s3cret@127.0.0.1:1",
        "--etcd locks:s3cret@127.0.0.1:1",
        "--etcd http://127.0.0.1:1 --etcd-user locks:s3cret",
        "--etcd http://127.0.0.1:1 --etcd-user locks --etcd-password-file s3cret",
    ] {
        let mut command = program(LOCK_SERVER, &directory);
        let complaint = Process::start(command.arg("0").args(arguments.split(' '))).exits_with(64).stderr();
        assert!(complaint.contains("etcd_password_file") && !complaint.contains("s3cret"), "{complaint}");
    }
}
