//! Who is turned away, and what each end is told.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::{fs, iter, thread};

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use yfs::ErrorKind;
use yfs::rpc::Client;

use super::{MANUAL, connect, file, options, server};
use crate::raw::{BIND, Wire, frame, reply, word, words};
use crate::support::*;

struct Warnings(Mutex<Vec<String>>);

static WARNINGS: Warnings = Warnings(Mutex::new(Vec::new()));

impl log::Log for Warnings {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        self.0.lock().unwrap().push(record.args().to_string());
    }

    fn flush(&self) {}
}

#[test]
#[ignore = "needs openssl: make test-tools"]
fn each_refusal_says_which_it_is_at_both_ends() {
    in_own_process("", || {
        log::set_logger(&WARNINGS).unwrap();
        log::set_max_level(log::LevelFilter::Warn);
        let (good, plain, stranger, expired) =
            (server("server"), Fixture::new(), server("stranger"), server("expired"));
        let renamed = options("alice") + "&tls_name=other";
        for (fixture, options, told, logged) in [
            (&good, String::new(), "the client is plain", "the client is plain"),
            (&plain, options("alice"), "the server does not speak TLS", "speaks TLS and this port is plain"),
            (
                &good,
                options("stranger"),
                "client's certificate, which is signed by an unknown",
                "unknown authority",
            ),
            (&good, options("expired"), "client's certificate, which has expired", "certificate has expired"),
            (&good, options("nameless"), "certificate names nobody", "certificate names nobody"),
            (
                &stranger,
                options("alice"),
                "server's certificate is signed by an unknown",
                "unknown authority",
            ),
            (&expired, options("alice"), "server's certificate has expired", "which has expired"),
            (&good, renamed, "is for another name", "may lack the name"),
        ] {
            assert!(MANUAL.contains(told));
            assert_fails(Client::connect(&(fixture.address() + &options), LONG), ErrorKind::Denied, told);
            wait_until(|| !WARNINGS.0.lock().unwrap().is_empty());
            let warning = WARNINGS.0.lock().unwrap().remove(0);
            assert!(warning.contains("from 127.0.0.1") && warning.contains(logged), "{warning}");
        }
        assert_fails(connect(&good, "server"), ErrorKind::Denied, "is not for a client");
        assert_works(&connect(&good, "alice").unwrap());
    });
}

#[test]
#[ignore = "needs openssl: make test-tools"]
fn a_classic_client_gets_an_answer_to_its_bind() {
    let fixture = server("server");
    let mut wire = Wire::connect(&fixture.address());
    assert_eq!(word(&wire.exchange(&frame([1, BIND, 7, 0, 0], &words(&[0]))), 1), 0);
    assert_eq!(wire.receive(), reply(1, -18, &[]));
    wire.assert_closed();
}

#[test]
#[ignore = "needs openssl: make test-tools"]
fn a_server_that_ignores_the_handshake_is_sent_no_call() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("{}{}", silent.local_addr().unwrap(), options("alice"));
    assert_fails(Client::connect(&address, SHORT * 4), ErrorKind::Unreachable, "may not speak TLS");
}

#[test]
#[ignore = "needs openssl: make test-tools"]
fn a_handshake_that_stops_halfway_is_closed_while_others_are_served() {
    let fixture = server("server");
    let idle = connect(&fixture, "alice").unwrap();
    let [mut silent, mut halfway] = [(); 2].map(|()| Wire::connect(&fixture.address()));
    halfway.send(&[22, 3, 1, 1, 0, 1]);
    assert_works(&connect(&fixture, "ops").unwrap());
    silent.assert_closed();
    halfway.assert_closed();
    assert_works(&idle);
}

#[test]
#[ignore = "needs openssl: make test-tools"]
fn a_bound_client_that_is_refused_fails_only_the_calls_that_did_not_run() {
    let directory = tempfile::tempdir().unwrap();
    let address = format!("unix:{}/socket", directory.path().display());
    let first = Fixture::at(&(address.clone() + &options("server")));
    let client = Client::connect(&format!("{address}{}&tls_name=127.0.0.1", options("alice")), LONG).unwrap();
    thread::scope(|scope| {
        let sent = scope.spawn(|| call::<()>(&client, HOLD, &()));
        let _unanswered = first.next_held();
        drop(first);
        let _second = Fixture::at(&(address + &options("expired")));
        // The first of these may still go out on the old connection.
        wait_until(|| client.call::<i32>(COUNT, &(), SHORT * 20).unwrap_err().kind() == ErrorKind::Denied);
        client.cancel().unwrap();
        assert_fails(sent.join().unwrap(), ErrorKind::Cancelled, "");
    });
}

#[test]
#[ignore = "needs openssl: make test-tools"]
fn a_server_out_of_descriptors_says_so_under_tls_too() {
    in_own_process("ulimit -n 64", || {
        let fixture = server("server");
        let client = Client::new(&(fixture.address() + &options("alice"))).unwrap();
        let mut hoard: Vec<_> = iter::from_fn(|| fs::File::open("/dev/null").ok()).collect();
        hoard.pop();
        assert_fails(client.bind(LONG), ErrorKind::Limit, "cannot take more connections");
    });
}

/// Frames by hand over TLS, with the named certificate or with none.
fn dial(fixture: &Fixture, name: Option<&str>) -> StreamOwned<ClientConnection, TcpStream> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(file("ca.pem")).unwrap()).unwrap();
    #[allow(deprecated)]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let builder = builder.unwrap().with_root_certificates(roots);
    let config = match name {
        None => builder.with_no_client_auth(),
        Some(name) => {
            let certificate = CertificateDer::from_pem_file(file(&format!("{name}.pem"))).unwrap();
            let key = PrivateKeyDer::from_pem_file(file(&format!("{name}.key"))).unwrap();
            builder.with_client_auth_cert(vec![certificate], key).unwrap()
        }
    };
    let connection = ClientConnection::new(Arc::new(config), "localhost".try_into().unwrap()).unwrap();
    StreamOwned::new(connection, Wire::connect(&fixture.address()).0)
}

#[test]
#[ignore = "needs openssl: make test-tools"]
fn a_client_without_a_certificate_is_refused() {
    let fixture = server("server");
    let error = dial(&fixture, None).read(&mut [0]).unwrap_err();
    assert!(error.to_string().contains("CertificateRequired"), "{error}");
}

#[test]
#[ignore = "needs openssl: make test-tools"]
fn a_client_record_serves_only_the_identity_that_bound_it() {
    let fixture = server("server");
    // Each on a connection of its own, and without waiting for the welcome.
    let exchange = |name, request: &[u8]| {
        let mut stream = dial(&fixture, Some(name));
        stream.write_all(request).unwrap();
        assert_eq!(crate::raw::receive(&mut stream), reply(0, 0, &[]));
        crate::raw::receive(&mut stream)
    };
    for offer in [*b"yfs\x01", [0; 4]] {
        let bound = exchange("alice", &frame([1, BIND, 7, 0, 0], &offer));
        let nonce = if bound.len() > 28 { word(&bound[29..], 0) } else { 7 };
        let request = |xid: u32, procedure| frame([xid, procedure, nonce, word(&bound, 6), xid - 1], &[]);
        let first = exchange("alice", &request(2, COUNT));
        assert_eq!(first, reply(2, 0, &[fixture.runs() as u32]));
        for (xid, procedure) in [(2, COUNT), (3, COUNT), (2, 0xffff_ff01), (1, 0xffff_ff02)] {
            assert_eq!(exchange("ops", &request(xid, procedure)), reply(xid, -18, &[]));
        }
        assert_eq!(exchange("alice", &request(2, COUNT)), first);
    }
    assert_eq!(fixture.runs(), 2);
}
