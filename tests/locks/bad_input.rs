//! Mistakes get an error that names their cause.

use socket2::{Domain, Socket, Type};
use yfs::ErrorKind::{self, Invalid, Limit};
use yfs::lock::{Client, Mode, Name, Server};

use crate::support::*;

#[track_caller]
fn assert_error<T>(result: yfs::Result<T>, kind: ErrorKind, words: &str) {
    let error = result.err().expect("an error");
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

#[test]
fn a_bad_option_is_named() {
    let server = server();
    let connect = |options: &str| Client::connect(&format!("{}?{options}", server.address()));
    assert_error(connect("leese=2s"), Invalid, "\"leese\" is unknown");
    assert_error(connect("lease=1ms"), Invalid, "200ms to 1h");
    assert_error(connect("cache=yes"), Invalid, "on or off");
    assert_error(connect(&format!("label={}", "x".repeat(257))), Limit, "256");
    assert_error(Server::listen("127.0.0.1:0?stat=x"), Invalid, "\"stat\" is unknown");
    assert_error(Server::listen("127.0.0.1:0?state="), Invalid, "needs a directory");
}

#[test]
fn a_missing_server_is_named_with_what_to_do() {
    // Bound and not listening, so the port is ours and refuses.
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&std::net::SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    let port = socket.local_addr().unwrap().as_socket().unwrap().port();
    let advice = format!(
        "no lock server at 127.0.0.1:{port} (connection refused); start one with `lock_server {port}`"
    );
    assert_error(Client::connect(&port.to_string()), ErrorKind::Unreachable, &advice);

    let server = server();
    Client::connect(&format!("{port},{}", server.address())).unwrap().lock(1).unwrap().release().unwrap();
}

#[test]
fn names_are_any_bytes_within_the_limits() {
    let server = server();
    let client = client(&server.address(), "");
    let hostile = Name::from(&b"\0\xff\x1b[2J\n"[..]);
    assert_eq!(hostile.to_string(), r"\0\xff\u{1b}[2J\n");
    client.lock(hostile).unwrap().release().unwrap();
    client.lock(&[b'x'; 1024][..]).unwrap().release().unwrap();

    let many: Vec<_> = (0..257).map(|id| (Name::from(id), Mode::Shared)).collect();
    assert_error(client.lock(""), Invalid, "empty");
    assert_error(client.lock(&[b'x'; 1025][..]), Limit, "1024");
    assert_error(client.acquire(&[], FOR_EVER), Invalid, "no lock");
    assert_error(client.acquire(&many, FOR_EVER), Limit, "256");
    assert_error(client.acquire(&[exclusive("a"), shared("a")].concat(), FOR_EVER), Invalid, "named twice");
    client.acquire(&many[..256], FOR_EVER).unwrap().release().unwrap();
}

#[test]
fn a_client_at_its_limit_of_waiters_is_refused_and_can_still_release() {
    let server = server();
    let client = client(&server.address(), "lease=1h");
    let guard = client.lock("a").unwrap();
    for _ in 0..16_384 {
        client.start(&exclusive("a"), FOR_EVER).unwrap();
    }
    assert_error(client.start(&exclusive("a"), FOR_EVER), Limit, "16384");
    guard.release().unwrap();
    finished(&client).result.unwrap();
}

#[test]
fn wrong_arguments_to_a_lock_procedure_are_refused() {
    let server = server();
    let caller = Classic::connect(&server.address());
    for procedure in [0x7001, 0x7002, 0x7003, 0x7101, 0x7108] {
        for length in [0, 8, 11, 13] {
            assert_eq!(
                kind(caller.0.call_bytes(procedure, &vec![0xff; length], PATIENCE)),
                ErrorKind::BadArguments
            );
        }
    }
    caller.acquire(1);
}
