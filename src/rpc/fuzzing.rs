//! The fuzz target for frames, from a socket to the values in their bodies.

use std::collections::BTreeMap;
use std::io::Write;
use std::time::Duration;

use socket2::{Domain, Socket, Type};

use super::Encode;
use super::protocol::marshal::Raw;
use super::protocol::wire::{self, Answer, HEADER_BYTES, ReplyHeader, RequestHeader};
use super::transport::buffer::Inbox;
use super::transport::stream::Stream;
use crate::limits::MAX_FRAME_BYTES;
use crate::{ErrorKind, Result};

/// One of each way to marshal.
type Values = (bool, i16, String, Option<Duration>, BTreeMap<u8, Vec<u64>>);

/// An input's first byte says how the rest is cut into packets.
pub fn frame_seeds() -> Vec<Vec<u8>> {
    let values: Values = (true, -2, "é".into(), Some(Duration::from_secs(1)), BTreeMap::from([(1, vec![2])]));
    let header = ReplyHeader { xid: wire::Xid(1), lane: wire::Lane::FIRST, status: 0 };
    let (mut small, mut large) = (vec![0], vec![200]);
    wire::write_frame(&mut small, &header, &values).unwrap();
    small.extend(wire::refusal_frame(&ErrorKind::Denied.because("no")));
    for length in [0, 600, 3] {
        wire::write_frame(&mut large, &header, &vec![7u8; length]).unwrap();
    }
    vec![small, large]
}

/// However the bytes arrive, they make the frames that their length fields say.
pub fn check_frames(input: &[u8]) -> bool {
    let Some((&packing, mut bytes)) = input.split_first() else { return false };
    let mut frames = Vec::new();
    let received = receive(bytes, 7 + usize::from(packing) * 4, &mut frames);
    for frame in &frames {
        let (sent, rest) = bytes.split_at(claimed_length(bytes).unwrap());
        assert_eq!(frame, sent);
        check_frame(frame);
        bytes = rest;
    }
    match claimed_length(bytes) {
        None => assert_eq!(received, Ok(())),
        Some(length @ HEADER_BYTES..=MAX_FRAME_BYTES) => assert!(received.is_ok() && length > bytes.len()),
        Some(_) => assert!(received.is_err()),
    }
    bytes.is_empty()
}

fn claimed_length(bytes: &[u8]) -> Option<usize> {
    bytes.first_chunk().map(|field| u32::from_be_bytes(*field) as usize)
}

fn receive(bytes: &[u8], packet_bytes: usize, frames: &mut Vec<Vec<u8>>) -> Result<()> {
    let (mut sender, receiver) = Socket::pair(Domain::UNIX, Type::STREAM, None).unwrap();
    let (stream, _) = Stream::accepted(receiver, &sender.local_addr().unwrap(), None).unwrap();
    let mut inbox = Inbox::default();
    for packet in bytes.chunks(packet_bytes) {
        sender.write_all(packet).unwrap();
        let mut unread = packet.len();
        while unread > 0 {
            let count = inbox.fill(&stream).unwrap();
            assert_ne!(count, 0, "the inbox is stuck");
            unread -= count;
            while let Some(frame) = inbox.next_frame()? {
                frames.push(frame.to_vec());
            }
        }
    }
    Ok(())
}

fn check_frame(frame: &[u8]) {
    let (request, body) = wire::split_frame::<RequestHeader>(frame);
    let mut written = Vec::new();
    wire::write_frame(&mut written, &request, &Raw(body)).unwrap();
    assert_eq!(written, frame);

    let (reply, body) = wire::split_frame::<ReplyHeader>(frame);
    match Answer::from_frame(reply.status, body).and_then(Answer::decode::<Values>) {
        Ok(values) => {
            let mut again = Vec::new();
            values.encode(&mut again);
            assert_eq!(Answer { status: 0, body: &again }.decode(), Ok(values));
        }
        Err(error) => assert!(!error.to_string().contains(char::is_control), "{error:?}"),
    }
}
