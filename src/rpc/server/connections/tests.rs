use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use socket2::SockAddr;

use super::*;
use crate::rpc::protocol::wire::{self, reply_header};

const CROWD: ConnectionId = 100;

fn no_connections() -> Connections {
    let registry = mio::Poll::new().unwrap().registry().try_clone().unwrap();
    let transport =
        Transport { poll: true, shm: true, loss_percent: 0, tls: None, file_patience: Default::default() };
    Connections::new(registry, &transport)
}

/// Adds a connection, and reads it once.
fn add(connections: &mut Connections, socket: UnixStream) -> ConnectionId {
    let (stream, peer) = Stream::accepted(socket.into(), &SockAddr::unix("").unwrap(), None).unwrap();
    connections.add(Time::now(), stream, peer).unwrap();
    read(connections, Class::Heavy, None)
}

/// Connections 1 to `CROWD`, and their other ends.
fn crowd() -> (Connections, Vec<UnixStream>) {
    let (mut connections, mut peers) = (no_connections(), Vec::new());
    for id in 1..=CROWD {
        let (ours, theirs) = UnixStream::pair().unwrap();
        assert_eq!(add(&mut connections, ours), id);
        theirs.set_nonblocking(true).unwrap();
        peers.push(theirs);
    }
    (connections, peers)
}

fn read(connections: &mut Connections, class: Class, taking: Option<Duration>) -> ConnectionId {
    let (id, requests) = connections.start_reading(class).unwrap();
    let served_until = taking.map(|span| requests.read_at + span);
    connections.finish_reading(id, requests, served_until);
    id
}

fn spent_slice() -> Slice {
    Slice::from(Time::ZERO)
}

#[test]
fn a_light_connection_does_not_queue_behind_a_crowd() {
    let (mut connections, _peers) = crowd();
    for _ in 0..4 {
        connections.became_readable(CROWD, false);
        read(&mut connections, Class::Heavy, Some(Duration::ZERO));
    }
    for _ in 0..2 {
        for id in 1..=CROWD {
            connections.became_readable(id, id < 10);
        }
    }
    assert_eq!([Class::HungUp, Class::Heavy].map(|class| connections.waiting(class)), [9, 90]);
    assert_eq!(read(&mut connections, Class::Light, None), CROWD);
}

#[test]
fn a_reply_to_a_request_just_read_does_not_wait_for_those_of_a_crowd() {
    let (mut connections, peers) = crowd();
    connections.became_readable(CROWD, false);
    let (id, requests) = connections.start_reading(Class::Heavy).unwrap();
    for id in 1..=CROWD {
        connections.transmit(id, reply_header(2, 0, 0), &[]);
    }
    connections.finish_reading(id, requests, None);
    let answered = || {
        let read = (1..).zip(&peers).filter(|&(_, mut peer)| peer.read(&mut [0; wire::HEADER_BYTES]).is_ok());
        Vec::from_iter(read.map(|(id, _)| id))
    };
    connections.flush(Time::now(), spent_slice());
    assert_eq!(answered(), [1, CROWD]);
    while connections.have_work() {
        connections.flush(Time::now(), spent_slice());
    }
    assert_eq!(answered(), Vec::from_iter(2..CROWD));
}

#[test]
fn a_grant_leaves_before_the_reply_to_the_release_that_caused_it() {
    // The two connections share a socket, which shows the order of their writes.
    let (mut connections, (ours, mut theirs)) = (no_connections(), UnixStream::pair().unwrap());
    let [releaser, waiter] = [(); 2].map(|()| add(&mut connections, ours.try_clone().unwrap()));
    let [release_xid, acquire_xid] = [2, 3];
    connections.became_readable(releaser, false);
    let (_, requests) = connections.start_reading(Class::Heavy).unwrap();
    connections.transmit(releaser, reply_header(release_xid, 0, 0), &[]);
    connections.finish_reading(releaser, requests, None);
    connections.transmit(waiter, reply_header(acquire_xid, 0, 0), &[]);
    connections.flush(Time::now(), spent_slice());

    theirs.set_nonblocking(true).unwrap();
    let answered = [(); 2].map(|()| {
        let mut frame = [0; wire::HEADER_BYTES];
        theirs.read_exact(&mut frame).unwrap();
        wire::split_frame::<ReplyHeader>(&frame).0.xid
    });
    assert_eq!(answered, [acquire_xid, release_xid]);
}

#[test]
fn a_sweep_goes_on_where_its_slice_ended() {
    let (mut connections, mut peers) = crowd();
    for id in [3, CROWD] {
        peers[id as usize - 1].write_all(&[0]).unwrap();
        connections.became_readable(id, false);
        read(&mut connections, Class::Heavy, None);
    }
    let (mut slices, mut closed) = (0, Vec::new());
    while let Swept::Partly = connections.sweep(Time::now() + MAX_STALL, spent_slice()) {
        slices += 1;
        closed.extend(connections.next_closed().map(|id| (slices, id)));
    }
    assert_eq!((slices, closed), (CROWD, vec![(3, 3), (CROWD, CROWD)]));
}
