//! Our client against a server of another version of the lock protocol, played by handlers.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use yfs::lock::{Client, Mode, Request};
use yfs::{ErrorKind, rpc};

use crate::support::*;

const HELLO: u32 = 0x7100;
const CONDITION: u32 = 0x710b;

/// An active server that answers hello like this.
fn greeting(status: i32, version: u8) -> rpc::Server {
    let server = rpc::Server::listen("127.0.0.1:0").unwrap();
    server.register(HELLO, move |call| call.reply(status, &(version, Some(1u64), None::<String>))).unwrap();
    server
}

#[test]
fn what_the_agreed_version_lacks_is_refused_without_being_sent() {
    for (version, is_sent) in [(1, false), (2, true), (200, true)] {
        let (server, asked) = (greeting(0, version), Arc::new(AtomicBool::new(false)));
        let its_asked = asked.clone();
        let in_order = move |call: rpc::Call| {
            its_asked.store(true, SeqCst);
            call.reply(0, &(false, false));
        };
        server.register(CONDITION, in_order).unwrap();
        let condition = client(&server.address(), "").condition().map(drop).map_err(|error| error.kind());
        assert_eq!(condition, if is_sent { Ok(()) } else { Err(ErrorKind::Unsupported) });
        assert_eq!(asked.load(SeqCst), is_sent);
    }
}

#[test]
fn a_greeting_that_no_version_has_is_refused() {
    for (status, version, expected) in [(0, 0, ErrorKind::Unsupported), (9, 2, ErrorKind::BadReply)] {
        assert_eq!(kind(Client::connect(&greeting(status, version).address()).map(drop)), expected);
    }
}

#[test]
fn a_server_of_version_1_is_asked_for_nothing_that_it_would_misread() {
    let server = greeting(0, 1);
    server.register(0x7101, |call| call.reply(0, &7u64)).unwrap();
    server.register(0x7001, |call| call.reply(0, &(9u64, false))).unwrap();
    for procedure in [0x7002, 0x7103, 0x7107] {
        server.register(procedure, |call| call.reply(0, &())).unwrap();
    }
    let watches = std::sync::Mutex::new(Vec::new());
    server.register(0x7104, move |call| watches.lock().unwrap().push(call)).unwrap();

    let (plain, owner) = (client(&server.address(), ""), client(&server.address(), "deadlock=fail"));
    let one = Request::new().lock("a", Mode::Exclusive);
    let (written, mut read) = (plain.request(&one).unwrap(), plain.acquire(&shared("b"), PATIENCE).unwrap());
    let refusals = [
        kind(plain.request(&Request::new().slots("a", 2, 1))),
        kind(plain.request(&one.clone().value("v"))),
        kind(plain.request(&one.at_least(PATIENCE))),
        kind(plain.leader(&"a".into())),
        kind(written.set_value(b"v")),
        kind(written.has_waiters()),
        kind(written.downgrade()),
        kind(read.upgrade(PATIENCE)),
        kind(owner.lock("a")),
    ];
    assert_eq!(refusals, [ErrorKind::Unsupported; 9]);
    written.check().unwrap();
}
