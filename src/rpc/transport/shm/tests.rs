use std::os::unix::fs::FileExt;

use proptest::collection::vec;
use proptest::prelude::*;
use socket2::{Domain, Type};

use super::fuzzing::check_rings;
use super::*;
use crate::limits::NARROW_RINGS_BYTES as SIZE;

struct Party {
    shm: Shm,
    socket: Socket,
}

impl Party {
    fn send(&self, bytes: &[u8]) -> usize {
        self.shm.send(&self.socket, bytes).unwrap()
    }

    /// As after an event on the socket.
    fn receive(&self, most: usize) -> io::Result<Vec<u8>> {
        let mut buffer = vec![0; most];
        self.shm.socket_became_ready();
        self.shm.receive(&self.socket, &mut buffer).map(|count| buffer[..count].to_vec())
    }
}

/// A client that has asked for memory, and a server that has yet to answer.
fn pair() -> [Party; 2] {
    let sockets = <[Socket; 2]>::from(Socket::pair(Domain::UNIX, Type::STREAM.nonblocking(), None).unwrap());
    let parties = sockets.map(|socket| Party { shm: Shm::default(), socket });
    parties[0].shm.expect(SIZE);
    parties
}

/// A client on the ring, the socket of its server, and the memory's file.
fn client_of_a_mock() -> (Party, Socket, File) {
    let ([client, server], (_, file)) = (pair(), Mapping::create(SIZE).unwrap());
    sys::send_with_descriptor(server.socket.as_fd(), b"a", file.as_fd()).unwrap();
    let file = File::from(file);
    Rings::new(Mapping::of(&file, SIZE).unwrap(), RingEnd::Server).announce_switch(1);
    assert_eq!(client.receive(9).unwrap(), b"a");
    assert!(client.shm.receives_on_ring());
    (client, server.socket, file)
}

proptest! {
    #![proptest_config(crate::rpc::seeded())]

    #[test]
    fn bytes_keep_their_order_wherever_the_switch_falls(
        steps in vec((0..2usize, any::<bool>(), prop_oneof![1..50usize, 1..2 * SIZE]), 1..40),
    ) {
        let parties = pair();
        let (mut sent, mut received) = ([Vec::<u8>::new(), vec![]], [vec![], vec![]]);
        parties[1].shm.offer(SIZE);
        // The last steps make sure that both ends switch.
        let last = [(1, true, 1), (0, false, 1 << 20), (0, false, 1 << 20), (0, true, 1), (1, false, 1 << 20)];
        for &(end, sends, length) in steps.iter().chain(&last) {
            if sends {
                let bytes = Vec::from_iter((0..length).map(|at| ((sent[end].len() + at) % 251) as u8));
                let count = parties[end].send(&bytes);
                sent[end].extend(&bytes[..count]);
            } else {
                received[1 - end].extend(parties[end].receive(length).unwrap());
            }
        }
        for end in [0, 1, 0, 1] {
            received[1 - end].extend(parties[end].receive(1 << 20).unwrap());
        }
        prop_assert!(sent == received);
        prop_assert!(parties.iter().all(|party| party.shm.sends_on_ring() && party.shm.receives_on_ring()));
    }

    #[test]
    fn untouched_rings_never_fail(steps in vec((0..4u8, any::<u8>(), any::<u8>()), 0..200)) {
        prop_assert!(check_rings(&Vec::from_iter(steps.into_iter().flat_map(<[u8; 3]>::from))));
    }

    #[test]
    fn an_end_stays_in_its_ring_whatever_the_positions_say(
        steps in vec((0..6u8, prop_oneof![any::<u8>(), 0..8u8, 128..136u8], any::<u8>()), 0..100),
    ) {
        check_rings(&Vec::from_iter(steps.into_iter().flat_map(<[u8; 3]>::from)));
    }
}

#[test]
fn an_impossible_position_is_an_error() {
    let (client, _server, file) = client_of_a_mock();
    file.write_all_at(&[0x55; ring::HEADER_BYTES], 0).unwrap();
    assert!(client.shm.has_unread());
    assert_eq!(client.receive(9).unwrap_err().to_string(), ring::garbled().to_string());
    client.send(&[0; 100]);
    assert!(client.shm.send(&client.socket, &[0; SIZE]).is_err());
}

#[test]
fn nobody_can_resize_the_memory() {
    let (_client, _server, file) = client_of_a_mock();
    for size in [0, 2 * SIZE as u64] {
        assert_eq!(file.set_len(size).unwrap_err().kind(), io::ErrorKind::PermissionDenied);
    }
}

#[test]
fn a_client_stays_on_the_socket_if_the_memory_could_shrink_or_has_another_size() {
    let unsealed = tempfile::tempfile().unwrap();
    unsealed.set_len(SIZE as u64).unwrap();
    for file in [unsealed.into(), Mapping::create(SIZE / 2).unwrap().1] {
        let [client, server] = pair();
        sys::send_with_descriptor(server.socket.as_fd(), b"a", file.as_fd()).unwrap();
        assert_eq!(client.receive(9).unwrap(), b"a");
        client.send(b"b");
        assert_eq!(server.receive(9).unwrap(), b"b");
    }
}

#[test]
fn what_came_before_the_end_is_read_and_a_peer_that_writes_on_is_cut_off() {
    let (client, server, file) = client_of_a_mock();
    let rings = Rings::new(Mapping::of(&file, SIZE).unwrap(), RingEnd::Server);
    drop(server);
    let mut total = 0;
    for _ in 0..SIZE {
        assert_eq!(rings.write(&[7; 10]).unwrap().count, 10);
        let Ok(bytes) = client.receive(99) else { break };
        total += bytes.len();
    }
    assert_eq!(total, rings.capacity());
}
