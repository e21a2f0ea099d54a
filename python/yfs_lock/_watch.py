"""Following who holds a lock."""

from typing import NamedTuple

from . import _requests
from ._native import BaseWatch, ClientHandle, gevent
from ._types import Name, Seconds


class Leader(NamedTuple):
    """A lock's oldest holder: its fencing token, and the value that it gave."""

    token: int
    value: str


def _leader(fields: tuple[int, str] | None) -> Leader | None:
    return Leader(*fields) if fields else None


class Watch:
    """What `Client.watch` returns. `for` and `async for` give the leader now, and then at each change.

    `None` means that nobody holds the lock. A slow reader skips to the present leader. There is nothing
    to close, and it is for one reader at a time.
    """

    __module__ = "yfs_lock"

    def __init__(self, handle: ClientHandle, name: Name) -> None:
        self._handle, self._watch = handle, BaseWatch(name)

    def next(self, timeout: Seconds | None = None) -> Leader | None:
        """Waits for the next change, or raises `Timeout`. The first call does not wait for one."""
        if hub := gevent():
            return _leader(hub.run(_requests.next_leader, self._handle, self._watch, timeout))
        return _leader(self._watch.wait(self._handle.connection(), timeout))

    async def next_async(self, timeout: Seconds | None = None) -> Leader | None:
        """`next()` for asyncio. A cancel loses no change."""
        loop = _requests.running_loop()
        return _leader(await _requests.next_leader(loop, self._handle, self._watch, timeout))

    def __iter__(self) -> "Watch":
        return self

    def __next__(self) -> Leader | None:
        return self.next()

    def __aiter__(self) -> "Watch":
        return self

    async def __anext__(self) -> Leader | None:
        return await self.next_async()
