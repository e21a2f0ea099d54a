//! The options for etcd, and TLS toward it.

use yfs::lock::Server;

use crate::cluster::{Cluster, program};
use crate::network::{Network, run};
use crate::support::assert_contains;

#[test]
fn bad_options_are_refused_by_name() {
    Network::create_both();
    for (options, cause) in [
        ("etcd=127.0.0.1:1", "takes URLs"),
        ("etcd=http://127.0.0.1:1,", "takes URLs"),
        ("etcd=http://127.0.0.1%20:1", "cannot use etcd at"),
        ("etcd=https://127.0.0.1:1", "etcd_ca"),
        ("etcd=https://127.0.0.1:1&etcd_ca=/no/such.pem", "/no/such.pem"),
        ("etcd=https://127.0.0.1:1&etcd_ca=Cargo.toml", "no certificate"),
        ("etcd=https://127.0.0.1:1&etcd_cert=Cargo.toml", "go together"),
        ("etcd=http://127.0.0.1:1&state=unused", "not both"),
        ("etcd=http://127.0.0.1:1&advertise=nowhere", "HOST:PORT"),
        ("etcd=http://127.0.0.1:1&etcd_prefix=", "a key prefix"),
        ("etcd=http://127.0.0.1:1&etcd_user=locks", "go together"),
        ("etcd=http://127.0.0.1:1&etcd_user=locks&etcd_password_file=/dev/null", "on one line"),
        ("etcd=http://127.0.0.1:1&etcd_user=locks&etcd_password_file=/dev/zero", "it is over"),
        ("advertise=127.0.0.1:1", "need the option \"etcd\""),
    ] {
        assert_contains(&Server::listen(&format!("0?{options}")).err().expect(options).to_string(), cause);
    }
    assert_contains(
        &Server::listen("0.0.0.0:0?etcd=http://127.0.0.1:1").err().unwrap().to_string(),
        "advertise",
    );
}

#[test]
fn etcd_and_the_server_check_each_others_certificates() {
    let mut cluster = Cluster::plan("https", 1);
    let leaf = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE";
    let member = format!("{leaf} -addext subjectAltName=IP:{}", Network::Etcd.address(1));
    for (name, signing) in [("ca", ""), ("stranger", ""), ("member", &member), ("locks", leaf)] {
        let words = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} -keyout {name}.key -out {name}.pem {signing}"
        );
        run(program("openssl", &cluster.directory).args(words.split_whitespace()));
    }
    let flags =
        ["--cert-file=member.pem", "--key-file=member.key", "--trusted-ca-file=ca.pem", "--client-cert-auth"];
    cluster.members[0].command.args(flags);
    cluster.members[0].start();

    let url = cluster.url(0);
    cluster.add_server(&url, &["--etcd-ca=ca.pem", "--etcd-cert=locks.pem", "--etcd-key=locks.key"]);
    cluster.client().lock("a").unwrap().release().unwrap();
    cluster.add_server(&url, &["--etcd-ca=stranger.pem", "--etcd-cert=locks.pem", "--etcd-key=locks.key"]);
    cluster.add_server(&url, &["--etcd-ca=ca.pem"]);
    cluster.servers[1].wait_for_log("UnknownIssuer");
    cluster.servers[2].wait_for_log("not serving: cannot use etcd");

    let path = |name| cluster.directory.path().join(name);
    std::fs::copy(path("ca.pem"), path("stranger.pem")).unwrap();
    cluster.servers[1].wait_for_log("standing by for");
}
