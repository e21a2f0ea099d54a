//! Our client against a server of another version of the lock protocol, played by handlers.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use yfs::lock::Client;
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
