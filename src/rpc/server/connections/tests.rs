use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use socket2::SockAddr;

use super::*;
use crate::rpc::protocol::wire::{self, Lane, ReplyHeader, Xid};

const CROWD: usize = 100;
const LAST: usize = CROWD - 1;

fn no_connections() -> Connections {
    let registry = mio::Poll::new().unwrap().registry().try_clone().unwrap();
    let transport = Transport {
        poll: true,
        shm: true,
        loss_percent: 0,
        tls: None,
        lifeline: None,
        file_patience: Default::default(),
    };
    Connections::new(registry, &transport)
}

/// Adds a connection, and reads it once.
fn add(connections: &mut Connections, socket: UnixStream) -> ConnectionId {
    let (stream, peer) = Stream::accepted(socket.into(), &SockAddr::unix("").unwrap(), None).unwrap();
    connections.add(stream, peer).unwrap();
    read(connections, Class::Heavy, None)
}

/// `CROWD` connections, and their other ends.
fn crowd() -> (Connections, Vec<UnixStream>) {
    let (mut connections, mut peers) = (no_connections(), Vec::new());
    for slot in 0..CROWD {
        let (ours, theirs) = UnixStream::pair().unwrap();
        assert_eq!(add(&mut connections, ours), id(slot));
        theirs.set_nonblocking(true).unwrap();
        peers.push(theirs);
    }
    (connections, peers)
}

fn id(slot: usize) -> ConnectionId {
    ConnectionId { serial: slot as u64 + 1, slot }
}

fn read(connections: &mut Connections, class: Class, took: Option<Duration>) -> ConnectionId {
    let input = connections.start_reading(class).unwrap();
    let id = input.link.id;
    connections.finish_reading(input, took, false);
    id
}

/// Reads a connection, and meanwhile sends these replies.
fn serve(connections: &mut Connections, slot: usize, replies: impl IntoIterator<Item = (ConnectionId, u32)>) {
    connections.became_readable(slot, false);
    let input = connections.start_reading(Class::Heavy).unwrap();
    for (id, xid) in replies {
        connections.transmit(id, ReplyHeader { xid: Xid(xid), lane: Lane::FIRST, status: 0 }, &[]);
    }
    connections.finish_reading(input, None, false);
}

const SPENT_SLICE: Time = Time::ZERO;

#[test]
fn a_light_connection_does_not_queue_behind_a_crowd() {
    let (mut connections, _peers) = crowd();
    for _ in 0..4 {
        connections.became_readable(LAST, false);
        read(&mut connections, Class::Heavy, Some(Duration::ZERO));
    }
    for _ in 0..2 {
        for slot in 0..CROWD {
            connections.became_readable(slot, slot < 9);
        }
    }
    assert_eq!([Class::HungUp, Class::Heavy].map(|class| connections.read_queue.len(class)), [9, 90]);
    assert_eq!(read(&mut connections, Class::Light, None), id(LAST));
}

#[test]
fn a_reply_to_a_request_just_read_does_not_wait_for_those_of_a_crowd() {
    let (mut connections, peers) = crowd();
    serve(&mut connections, LAST, (0..CROWD).map(|slot| (id(slot), 2)));
    let answered = || {
        let read = (0..).zip(&peers).filter(|&(_, mut peer)| peer.read(&mut [0; wire::HEADER_BYTES]).is_ok());
        Vec::from_iter(read.map(|(slot, _)| slot))
    };
    connections.flush(Some(SPENT_SLICE));
    assert_eq!(answered(), [0, LAST]);
    while connections.have_work() {
        connections.flush(Some(SPENT_SLICE));
    }
    assert_eq!(answered(), Vec::from_iter(1..LAST));
}

#[test]
fn a_reply_does_not_reach_the_connection_that_has_taken_its_slot() {
    let (mut connections, _peers) = crowd();
    connections.refuse(id(3), &ErrorKind::Limit.into());
    connections.next_closed().unwrap();
    let (ours, _theirs) = UnixStream::pair().unwrap();
    assert_eq!(add(&mut connections, ours).slot, 3);
    connections.transmit(id(3), ReplyHeader { xid: Xid(2), lane: Lane::FIRST, status: 0 }, &[]);
    assert!(!connections.have_work());
}

#[test]
fn a_grant_leaves_before_the_reply_to_the_release_that_caused_it() {
    // The two connections share a socket, which shows the order of their writes.
    let (mut connections, (ours, mut theirs)) = (no_connections(), UnixStream::pair().unwrap());
    let [releaser, waiter] = [(); 2].map(|()| add(&mut connections, ours.try_clone().unwrap()));
    let [release_xid, acquire_xid] = [2, 3];
    serve(&mut connections, releaser.slot, [(releaser, release_xid)]);
    connections.transmit(waiter, ReplyHeader { xid: Xid(acquire_xid), lane: Lane::FIRST, status: 0 }, &[]);
    connections.flush(Some(SPENT_SLICE));

    theirs.set_nonblocking(true).unwrap();
    let answered = [(); 2].map(|()| {
        let mut frame = [0; wire::HEADER_BYTES];
        theirs.read_exact(&mut frame).unwrap();
        wire::split_frame::<ReplyHeader>(&frame).0.xid.0
    });
    assert_eq!(answered, [acquire_xid, release_xid]);
}

#[test]
fn a_sweep_goes_on_where_its_slice_ended() {
    let (mut connections, mut peers) = crowd();
    for slot in [2, LAST] {
        peers[slot].write_all(&[0]).unwrap();
        connections.became_readable(slot, false);
        read(&mut connections, Class::Heavy, None);
    }
    let (mut slices, mut closed) = (0, Vec::new());
    while connections.sweep(Time::now() + MAX_STALL, SPENT_SLICE) == Time::ZERO {
        slices += 1;
        closed.extend(connections.next_closed().map(|link| (slices, link.id)));
    }
    assert_eq!((slices, closed), (CROWD, vec![(3, id(2)), (CROWD, id(LAST))]));
}
