"""The client."""

import functools
import os
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _losses
from ._errors import Invalid
from ._lock import Lock
from ._native import Handle
from ._watch import Leader, Watch

if TYPE_CHECKING:
    from typing_extensions import Self

Name = str | bytes | int

_DEFAULT_ADDRESS = "7749"


class Party(NamedTuple):
    """A holder or a waiter. `age` is in seconds, and a waiter's `token` is 0."""

    client: int
    host: str
    pid: int
    label: str
    shared: bool
    age: float
    token: int
    slots: list[int]
    value: str


class LockStatus(NamedTuple):
    """A lock that is held or waited for. The lists have the first 1,000 of each; the counts, all."""

    name: str
    holders: list[Party]
    waiters: list[Party]
    holder_count: int
    waiter_count: int


def local_address(folder: str) -> str:
    """The address of any folder, whatever its name holds."""
    from urllib.parse import quote

    return "local:?dir=" + quote(os.fsencode(folder))


def _anchored(address: str) -> str:
    """Makes a relative path absolute, since a child process may connect from another folder."""
    endpoint, mark, options = address.strip().partition("?")
    kind, _, path = endpoint.rstrip().partition(":")
    if kind not in ("local", "unix") or not path or path[0] == "/" or path.isdigit() or "," in path:
        return address
    path = os.path.join(os.getcwd(), path)
    if path.isascii() and "?" not in path and "," not in path and (kind == "local" or len(path) < 100):
        return f"{kind}:{path}{mark}{options}"
    return f"{local_address(path)}&{options}" if kind == "local" else address


class Client:
    """A holder of locks, which any number of threads and event loops may share.

    `address` is `local:DIR`, `[HOST:]PORT` or `unix:PATH`, with options such as `?lease=30s`. It
    defaults to `$YFS_SERVER`, or else to port 7749. The constructor connects.

    `on_loss(name, token)` is called for each lock that is lost, on a daemon thread. A broken lock
    passes on when it returns.

    In a forked child, and after pickling, it connects again as a holder of its own.
    """

    __module__ = "yfs_lock"

    def __init__(
        self, address: str | None = None, *, on_loss: Callable[[str, int], object] | None = None
    ) -> None:
        if address is None:
            address = os.environ.get("YFS_SERVER", _DEFAULT_ADDRESS)
            # Falling back to the default would take a lock that nobody else looks at.
            if not address:
                raise Invalid("YFS_SERVER is empty; set it to local:DIR, [HOST:]PORT or unix:PATH")
        if not isinstance(address, str):
            raise TypeError(f"an address is a str such as 'local:locks', not {type(address).__name__}")
        if on_loss is not None and not callable(on_loss):
            raise TypeError("on_loss must be callable")
        self._address, self._on_loss = _anchored(address), on_loss
        self._handle = Handle(self._address, functools.partial(_losses.listen, on_loss) if on_loss else None)

    @classmethod
    async def connect(
        cls, address: str | None = None, *, on_loss: Callable[[str, int], object] | None = None
    ) -> "Self":
        """The constructor for asyncio: the loop runs on while it connects."""
        import asyncio

        return await asyncio.to_thread(cls, address, on_loss=on_loss)

    @property
    def address(self) -> str:
        """Its address, with a relative path made absolute."""
        return self._address

    def lock(
        self,
        *names: Name,
        timeout: float | None = None,
        shared: bool | Collection[Name] = False,
        slots: int | None = None,
        take: int = 1,
        value: str | bytes | None = None,
        at_least: float | None = None,
    ) -> Lock:
        """Describes a request for all these locks or none. Nothing is asked until it is acquired.

        timeout:  seconds to wait before `Timeout`; 0 only tries, and `None` waits for ever
        shared:   hold them with other shared holders; or a list of the names to hold so
        slots:    let each lock have this many slots, and hold `take` of them
        value:    what `leader` and `watch` show while this is the oldest holder
        at_least: keep others out for this many seconds from the grant, even after the release
        """
        if isinstance(shared, bool):
            locks = [(name, shared) for name in names]
        elif isinstance(shared, (str, bytes)) or any(name not in names for name in shared):
            raise Invalid("shared is True, False, or a list of some of the names")
        else:
            locks = [(name, name in shared) for name in names]
        if slots is None:
            if take != 1:
                raise Invalid("take needs slots")
            return Lock(self._handle, locks, timeout, None, value, at_least)
        if shared or slots < 1 or take < 1:
            raise Invalid("slots and take are 1 or more, and do not go with shared")
        return Lock(self._handle, locks, timeout, (slots, take), value, at_least)

    def leader(self, name: Name) -> Leader | None:
        """The lock's oldest holder, if it has one."""
        return self.watch(name).next()

    def watch(self, name: Name) -> Watch:
        """Follows the lock's oldest holder."""
        return Watch(self._handle, name)

    def status(self, name: Name | None = None, *, contended: bool = False) -> list[LockStatus]:
        """The locks that are held or waited for, in name order: all, one, or those with waiters."""
        locks = self._handle.connection().status(name, contended)
        for lock in locks:
            for role in ("holders", "waiters"):
                lock[role] = [Party(**party) for party in lock[role]]
        return [LockStatus(**lock) for lock in locks]

    def break_lock(self, name: Name) -> bool:
        """Takes a lock from its holders, and returns once they are gone. False if it had none."""
        return self._handle.connection().break_lock(name)

    def close(self) -> None:
        """Frees every lock, and fails every wait."""
        self._handle.close()

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *raised: object) -> None:
        self.close()

    async def __aenter__(self) -> "Self":
        return self

    async def __aexit__(self, *raised: object) -> None:
        import asyncio

        await asyncio.to_thread(self.close)

    def __getstate__(self) -> dict[str, Any]:
        return {"address": self._address, "on_loss": self._on_loss}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Client.__init__(self, **state)

    def __repr__(self) -> str:
        return f"yfs_lock.Client({self._address!r})"
