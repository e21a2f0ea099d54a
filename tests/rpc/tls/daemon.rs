//! The daemon's TLS flags and its warning.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use super::{DIRECTORY, manual_commands};

fn shell(script: &str) -> Command {
    let programs = Path::new(env!("CARGO_BIN_EXE_lock_server")).parent().unwrap();
    let mut command = Command::new("sh");
    command.args(["-ec", script]).current_dir(&*DIRECTORY).stdout(Stdio::piped()).stderr(Stdio::piped());
    command.env("PATH", format!("{}:{}", programs.display(), std::env::var("PATH").unwrap()));
    command
}

struct Daemon {
    child: Child,
    port: String,
}

impl Daemon {
    fn start(command: &str) -> Self {
        let mut child = shell(&format!("exec {command}")).spawn().unwrap();
        let line = BufReader::new(child.stdout.take().unwrap()).lines().next().expect(command).unwrap();
        Self { child, port: line.rsplit(':').next().unwrap().into() }
    }

    /// Stops it, and returns what it logged while starting.
    fn log(mut self) -> String {
        self.child.kill().unwrap();
        std::io::read_to_string(self.child.stderr.take().unwrap()).unwrap()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[test]
#[ignore = "needs openssl: make test-tools"]
fn the_manuals_server_and_client_work_together() {
    let daemon = Daemon::start(&manual_commands(1).replace("7749", "0"));
    let client = manual_commands(2).replace("7749", &daemon.port) + "yfs break backup";
    let output = shell(&client).output().unwrap();
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert_eq!((&*output.stdout, output.status.code()), (&b"locked\n"[..], Some(77)), "{complaint}");
    assert!(complaint.contains("\"alice\" is not among"), "{complaint}");
}

#[test]
#[ignore = "needs openssl: make test-tools"]
fn the_metrics_count_down_to_the_certificates_expiry() {
    for (name, days) in [("server", 364..=365), ("expired", i64::MIN..=-1)] {
        let files = format!("--tls-cert {name}.pem --tls-key {name}.key --tls-ca ca.pem");
        let mut daemon = Daemon::start(&format!("lock_server 0 --metrics 0 {files}"));
        let mut log = BufReader::new(daemon.child.stderr.take().unwrap()).lines().map(Result::unwrap);
        let url = log.find_map(|line| Some(line.split_once("http://")?.1.to_owned())).unwrap();
        let mut stream = TcpStream::connect(url.strip_suffix("/metrics").unwrap()).unwrap();
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
        let page = std::io::read_to_string(stream).unwrap();
        let seconds = page.lines().find_map(|line| line.strip_prefix("yfs_certificate_expiry_seconds "));
        assert!(days.contains(&(seconds.unwrap().parse::<i64>().unwrap() / 86_400)), "{page}");
    }
}

#[test]
#[ignore = "needs openssl and user namespaces: make test-tools"]
fn only_a_plain_server_that_is_open_to_the_network_warns() {
    // In a network namespace of its own, so that it is open to nobody.
    let isolated = "unshare --map-root-user --net lock_server 0.0.0.0:0";
    let secured = format!("{isolated} --tls-cert server.pem --tls-key server.key --tls-ca ca.pem");
    let warns = |command| Daemon::start(command).log().contains("open to the network without TLS");
    assert_eq!([isolated, &secured, "lock_server 0"].map(warns), [true, false, false]);
}
