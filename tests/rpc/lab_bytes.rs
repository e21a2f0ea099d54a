//! Our server answers the lab's requests with the lab's bytes.

use std::collections::BTreeMap;

use crate::raw::{ClassicClient, Wire, frame, hex, reply, word};
use crate::support::{FILL, Fixture, INCREMENT, JOIN, serve};

const PADDING: &str = "00000000 00000000 00000000";

#[test]
fn bind_and_a_call_are_answered_byte_for_byte() {
    let fixture = Fixture::new();
    let mut wire = Wire::connect(&fixture.address());
    let bound = wire.exchange(&hex("0000001c 00000001 00000001 0a0b0c0d 00000000 00000000 00000000"));
    let nonce = word(&bound, 6);
    assert_eq!(bound, hex(&format!("0000001c 00000001 00000000 {PADDING} {nonce:08x}")));
    assert!((1..1 << 31).contains(&nonce));

    let join =
        format!("00000025 00000002 00000016 0a0b0c0d {nonce:08x} 00000001 00000002 6162 00000003 630064");
    let joined = format!("00000021 00000002 00000000 {PADDING} 00000005 6162630064");
    assert_eq!(wire.exchange(&hex(&join)), hex(&joined));
}

#[test]
fn every_type_is_read_and_written_as_the_lab_does() {
    let fixture = Fixture::new();
    serve(&fixture.server, 27, |scalars: (bool, u8, i16, i32, u64)| {
        scalars == (true, b'Z', -5, -9, 0x1122_3344_5566_7788)
    });
    serve(&fixture.server, 28, |(numbers, map): (Vec<i32>, BTreeMap<String, i32>)| {
        vec![format!("{}", numbers[1] + map["b"]), String::new()]
    });
    let ClassicClient { mut wire, nonce, server_nonce } = ClassicClient::bind(&fixture.address(), 7);

    let scalars = frame([2, 27, nonce, server_nonce, 1], &hex("02 5a fffb fffffff7 1122334455667788"));
    assert_eq!(wire.exchange(&scalars), hex(&format!("00000019 00000002 00000000 {PADDING} 01")));

    let containers = hex("00000002 00000004 fffffffe  00000002 0000000161 00000001 0000000162 00000009");
    assert_eq!(
        wire.exchange(&frame([3, 28, nonce, server_nonce, 2], &containers)),
        hex(&format!("00000025 00000003 00000000 {PADDING} 00000002 0000000137 00000000"))
    );
}

#[test]
fn a_positive_status_carries_its_result_and_a_negative_one_nothing() {
    let fixture = Fixture::new();
    fixture.server.register(29, |call| call.reply(3, &7)).unwrap();
    let mut client = ClassicClient::bind(&fixture.address(), 7);
    assert_eq!(client.call(2, 1, 29, &[0]), reply(2, 3, &[7]));
    assert_eq!(client.call(3, 2, INCREMENT, &[1, 2]), hex(&format!("00000018 00000003 fffffffe {PADDING}")));
    assert_eq!(client.call(4, 3, INCREMENT, &[]), reply(4, -2, &[]));
    assert_eq!(client.call(5, 4, 999, &[]), reply(5, -10, &[]));
}

#[test]
fn a_wrong_server_nonce_is_refused_and_zero_is_accepted() {
    let fixture = Fixture::new();
    let mut client = ClassicClient::bind(&fixture.address(), 7);
    client.server_nonce += 1;
    assert_eq!(client.call(2, 1, INCREMENT, &[1]), reply(2, -5, &[]));
    client.server_nonce = 0;
    assert_eq!(client.call(3, 2, INCREMENT, &[1]), reply(3, 0, &[2]));
}

#[test]
fn reply_padding_never_holds_earlier_data() {
    let fixture = Fixture::new();
    let mut client = ClassicClient::bind(&fixture.address(), 7);
    for xid in 2..200 {
        let answer = client.call(xid, xid - 1, FILL, &[xid * 37 % 900]);
        assert_eq!(answer[12..24], [0; 12]);
    }
}

#[test]
fn frames_may_be_split_anywhere_or_come_together() {
    let fixture = Fixture::new();
    let mut client = ClassicClient::bind(&fixture.address(), 7);
    let mut bystander = ClassicClient::bind(&fixture.address(), 8);
    for (xid, split) in (2..).zip(1..28) {
        let request = client.request(xid, xid - 1, INCREMENT, &[xid]);
        client.wire.send(&request[..split]);
        // Once this is answered, the server has read the first part by itself.
        bystander.call(xid, xid - 1, INCREMENT, &[0]);
        assert_eq!(client.wire.exchange(&request[split..]), reply(xid, 0, &[xid + 1]));
    }
    let batch: Vec<u8> = (100..200).flat_map(|xid| client.request(xid, 99, JOIN, &[0, 0])).collect();
    client.wire.send(&batch);
    let mut answered: Vec<u32> = (100..200).map(|_| word(&client.wire.receive(), 1)).collect();
    answered.sort_unstable();
    assert!(answered.into_iter().eq(100..200));
}

#[test]
fn the_exchange_in_the_manual_is_true() {
    let fixture = Fixture::new();
    let mut wire = Wire::connect(&fixture.address());
    let nonce = format!("{:08x}", ClassicClient::bind(&fixture.address(), 7).server_nonce);
    let manual = include_str!("../../docs/protocol.md").replace("SRVNONCE", &nonce);
    let frames = |mark| manual.lines().filter_map(move |line| line.strip_prefix(mark)).map(hex);
    let replies: Vec<_> = frames("> ").map(|request| wire.exchange(&request)).collect();
    assert_eq!((replies.len(), replies), (2, frames("< ").collect()));
}
