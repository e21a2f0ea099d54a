"""A client that writes frames by hand, so that one process can be a crowd. docs/protocol.md has the bytes."""

import os
import socket
import struct
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

from processes import PATIENCE_SECONDS, Failure

BIND, GOODBYE = 1, 0xFFFFFF02
ACQUIRE, RELEASE = 0x7001, 0x7002
HELLO, OPEN, RECLAIM, RENEW, WATCH, CANCEL, BUSY, CLOSE, STATUS, BREAK, GRANT_COUNT = range(0x7100, 0x710B)
ACQUIRE_ON_TERMS, OBSERVE = 0x7110, 0x7113
OK, RETRY, LIMIT, DEADLOCK = 0, 1, -11, -22
EXCLUSIVE, SHARED = b"\0", b"\1"
OFFER = 0x79667301
HEADER = struct.Struct(">IIIIII")
REPLY = struct.Struct(">IIiI8x")
# Calls sent together. Their replies fit in the socket, so neither end blocks the other.
WINDOW = 512

Call = tuple[int, bytes]
Item = TypeVar("Item")


def u64(number: int) -> bytes:
    return number.to_bytes(8, "big")


def text(value: bytes) -> bytes:
    return len(value).to_bytes(4, "big") + value


def vector(items: Sequence[bytes]) -> bytes:
    return len(items).to_bytes(4, "big") + b"".join(items)


def batches(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    rest = iter(items)
    while batch := list(islice(rest, size)):
        yield batch


def acquire(session: bytes, request: int, locks: Sequence[bytes]) -> Call:
    """Each lock is its name as `text`, then its mode."""
    return ACQUIRE, session + u64(request) + b"\0" + vector(locks)


def on_terms(plain: Call, value: bytes = b"", at_least: float = 0, fails_on_deadlock: bool = False) -> Call:
    """The same acquire, with terms. `at_least` is in seconds."""
    terms = vector([]) + text(value) + u64(int(at_least * 1e6)) + b"\0" + bytes([fails_on_deadlock])
    return ACQUIRE_ON_TERMS, vector([]) + plain[1] + terms


def status(name: bytes | None = None) -> Call:
    return STATUS, (b"\1" + text(name) if name else b"\0") + b"\0\0"


class Client:
    """A bound RPC client. Sessions and tokens stay as their eight bytes."""

    def __init__(self, port: int) -> None:
        self.port = port
        self.connect()
        self.socket.sendall(HEADER.pack(28, 1, BIND, 1, 0, 0) + OFFER.to_bytes(4, "big"))
        self.xids = [1]
        self.idle_lanes: list[int] = []
        self.server_nonce, _, self.nonce = struct.unpack(">IBI", self.receive()[1])
        self.term = self.call((HELLO, b"\2"))[2:10]

    def connect(self) -> None:
        self.socket = socket.create_connection(("127.0.0.1", self.port), PATIENCE_SECONDS)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.input = self.socket.makefile("rb")

    def disconnect(self) -> None:
        self.input.close()
        self.socket.close()

    def frame(self, call: Call) -> bytes:
        if not self.idle_lanes:
            self.idle_lanes.append(len(self.xids))
            self.xids.append(0)
        lane = self.idle_lanes.pop()
        self.xids[lane] += 1
        (procedure, body), xid = call, self.xids[lane]
        lane_field = (xid - 1 - lane) % 2**32
        return HEADER.pack(24 + len(body), xid, procedure, self.nonce, self.server_nonce, lane_field) + body

    def send(self, calls: Iterable[Call]) -> None:
        for batch in batches(calls, WINDOW):
            self.socket.sendall(b"".join(map(self.frame, batch)))

    def receive(self) -> tuple[int, bytes]:
        header = self.input.read(REPLY.size)
        if len(header) < REPLY.size:
            raise Failure("the server closed a connection")
        length, _, answer, lane = REPLY.unpack(header)
        self.idle_lanes.append(lane)
        return answer, self.input.read(length - REPLY.size)

    def expect(self, count: int = 1, wanted: int = OK) -> list[bytes]:
        results = []
        for _ in range(count):
            answer, body = self.receive()
            if answer != wanted:
                raise Failure(f"the server answered {answer}, not {wanted}: {body[:200]!r}")
            results.append(body)
        return results

    def call(self, call: Call, wanted: int = OK) -> bytes:
        return self.call_all([call], wanted)[0]

    def call_all(self, calls: Iterable[Call], wanted: int = OK) -> list[bytes]:
        """The results come in the order of the replies."""
        results = []
        for batch in batches(calls, WINDOW):
            self.send(batch)
            results += self.expect(len(batch), wanted)
        return results

    def queue(self, calls: Iterable[Call]) -> None:
        """Sends calls that are to wait, and returns once the server has read them."""
        for batch in batches(calls, WINDOW):
            self.send(batch)
            if len(self.call((GRANT_COUNT, b""))) != 8:
                raise Failure("a call that was to wait was answered")

    def open(self, count: int, lease: float | None = 3600, cache: bool = False) -> list[bytes]:
        """Opens sessions. `lease` is in seconds."""
        profile = b"\0" if lease is None else b"\1" + u64(int(lease * 1e6))
        profile += bytes([cache]) + os.getpid().to_bytes(4, "big") + text(b"bench") + text(b"")
        return self.call_all([(OPEN, self.term + profile)] * count)

    def session(self, lease: float | None = 3600, cache: bool = False) -> bytes:
        return self.open(1, lease, cache)[0]

    def say_goodbye(self) -> None:
        self.socket.sendall(HEADER.pack(24, 0, GOODBYE, self.nonce, self.server_nonce, 0))
