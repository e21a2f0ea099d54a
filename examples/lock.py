"""Takes a named lock from Python, with nothing but ctypes: python3 lock.py ADDRESS"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import CDLL, Structure, byref, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p

YFS_EXCLUSIVE = 0

yfs = CDLL("libyfs.so.0")
yfs.yfs_last_error.restype = c_char_p


class Lock(Structure):
    _fields_ = (("name", c_char_p), ("length", c_size_t), ("mode", c_int))


def check(status: int) -> None:
    if status != 0:
        raise RuntimeError(yfs.yfs_last_error().decode())


@contextmanager
def connect(address: str) -> Iterator[c_void_p]:
    client = c_void_p()
    check(yfs.lock_client_new(address.encode(), byref(client)))
    try:
        yield client
    finally:
        yfs.lock_client_free(client)


@contextmanager
def hold(client: c_void_p, name: bytes, timeout_ms: int) -> Iterator[int]:
    """Yields the fencing token. Raises if the lock is not obtained, or is lost while held."""
    lock, token = Lock(name, len(name), YFS_EXCLUSIVE), c_uint64()
    check(yfs.lock_client_acquire_all(client, byref(lock), c_size_t(1), c_uint32(timeout_ms), byref(token)))
    try:
        yield token.value
    finally:
        check(yfs.lock_client_release_all(client, byref(lock), c_size_t(1), token))


if __name__ == "__main__":
    address = sys.argv[1] if len(sys.argv) > 1 else "7749"
    with connect(address) as client, hold(client, b"nightly-report", timeout_ms=60_000) as token:
        print(f"holding nightly-report with token {token}")
