use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use yfs::ErrorKind;
use yfs::rpc::{Call, Client, Decode, Encode, Reader, Reply, Server};

use super::{PATIENCE, is_data, is_handle, is_unwind_safe, is_value, round_trip};

#[derive(Debug, PartialEq)]
struct Point(i32, i32);

impl Encode for Point {
    fn encode(&self, out: &mut Vec<u8>) {
        (self.0, self.1).encode(out);
    }
}

impl Decode for Point {
    fn decode(input: &mut Reader<'_>) -> yfs::Result<Self> {
        Ok(Self(input.read()?, input.read::<i32>()?))
    }
}

#[test]
fn values_are_marshalled() -> yfs::Result<()> {
    is_data::<Reader<'static>>();
    round_trip((1u8, -2i8, 3u16, -4i16, 5u32, -6i32, 7u64));
    round_trip((-8i64, true, (), Duration::from_micros(9), String::from("ten"), PathBuf::from("a/b")));
    round_trip((((1u8,), (1u8, 2u8), (1u8, 2u8, 3u8), (1u8, 2u8, 3u8, 4u8)), 1u8, 2u8, 3u8, 4u8));
    round_trip((Some(vec![Point(1, 2)]), BTreeMap::from([(1u32, 2u64)])));

    let mut bytes = Vec::new();
    let values: [&dyn Encode; 2] = [&"text", &&[1u8, 2][..]];
    for value in values {
        value.encode(&mut bytes);
    }
    Point::encode_all(&[Point(1, 2), Point(3, 4)], &mut bytes);
    let mut reader = Reader::new(&bytes);
    let borrowed: [&[u8]; 2] = [reader.bytes()?, reader.bytes()?];
    assert_eq!(borrowed, [&b"text"[..], &[1, 2]]);
    assert_eq!(Point::decode_many(2, &mut reader)?, [Point(1, 2), Point(3, 4)]);
    reader.read_last::<()>()
}

#[test]
fn a_client_calls_a_server() -> yfs::Result<()> {
    is_handle::<(Client, Server, Call)>();
    is_unwind_safe::<Client>();
    is_unwind_safe::<Server>();
    is_unwind_safe::<Call>();
    is_value::<Reply<u8>>();
    let server: Server = Server::listen("127.0.0.1:0")?;
    server.register(20, |call: Call| match call.decode::<Point>() {
        Ok(Point(x, y)) => call.reply(7, &Point(y, x)),
        Err(error) => call.fail(error),
    })?;
    server.register(21, |call| {
        let echo: Vec<u8> = call.arguments().to_vec();
        call.reply_bytes(0, echo);
    })?;
    server.set_reachable(true)?;
    let (address, port): (String, Option<u16>) = (server.address(), server.port());
    assert_eq!(address, format!("127.0.0.1:{}", port.unwrap()));

    let client: Client = Client::new(&address)?;
    client.bind(PATIENCE)?;
    client.set_reachable(true)?;
    client.cancel()?;
    assert_ne!(client.id(), 0u32);
    assert_eq!(client.call::<Point>(20, &Point(1, 2), PATIENCE)?, Reply { status: 7, value: Point(2, 1) });
    assert_eq!(client.call::<Point>(20, "", PATIENCE).unwrap_err().kind(), ErrorKind::BadArguments);
    let Reply { status, value }: Reply<Vec<u8>> = client.call_bytes(21, b"echo", PATIENCE)?;
    assert_eq!((status, &*value), (0i32, &b"echo"[..]));

    server.unregister(21)?;
    let refusal = Client::connect(&address, PATIENCE)?.call_bytes(21, &[], PATIENCE).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::NoProcedure);
    server.stop(PATIENCE)
}
