"""The client."""

import os
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, NamedTuple

from ._callbacks import Callback, Callbacks
from ._errors import Invalid, Loss
from ._lock import Lock
from ._native import ClientHandle
from ._requests import blocking, running_loop
from ._types import Name, Seconds, Text
from ._watch import Leader, Watch

if TYPE_CHECKING:
    from typing_extensions import Self

Address = str | os.PathLike[str]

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


def _local_address(folder: str) -> str:
    """The address of any folder, whatever its name holds."""
    from urllib.parse import quote

    return "local:?dir=" + quote(os.fsencode(folder))


def _anchored(address: str) -> str:
    """Makes a relative path absolute, since a child process may connect from another folder."""
    endpoint, mark, options = address.strip().partition("?")
    kind, _, path = endpoint.rstrip().partition(":")
    if kind not in ("local", "unix") or not path or path[0] in "/~" or path.isdigit() or "," in path:
        return address
    path = os.path.join(os.getcwd(), path)
    if path.isascii() and "?" not in path and "," not in path and (kind == "local" or len(path) < 100):
        return f"{kind}:{path}{mark}{options}"
    return f"{_local_address(path)}&{options}" if kind == "local" else address


def resolve(address: Address | None) -> str:
    """The address that a client is to use, in any working directory."""
    if address is None:
        address = os.environ.get("YFS_SERVER", _DEFAULT_ADDRESS)
        # Falling back to the default would take a lock that nobody else looks at.
        if not address:
            raise Invalid("YFS_SERVER is empty; set it to local:DIR, [HOST:]PORT or unix:PATH")
    if isinstance(address, os.PathLike):
        return _local_address(os.path.join(os.getcwd(), os.path.expanduser(os.fsdecode(address))))
    if not isinstance(address, str):
        raise TypeError(f"an address is a str such as 'local:locks', or a Path, not {type(address).__name__}")
    return _anchored(address)


class Client:
    """A holder of locks, which any number of threads and event loops may share.

    `address` is `local:DIR`, `[HOST:]PORT` or `unix:PATH`, with options such as `?lease=30s`. A `Path`
    means `local:` and that folder. It defaults to `$YFS_SERVER`, or else to port 7749. The constructor
    connects.

    `on_loss(name, token)` is called for each lock that is lost, on a daemon thread. A broken lock
    passes on when it returns. With `cache=on`, `on_return(name, token)` is called in the same way before
    a lock goes back to the server, so that what was cached under it can be written.

    In a forked child, and after pickling, it connects again as a holder of its own.
    """

    __module__ = "yfs_lock"

    def __init__(
        self,
        address: Address | None = None,
        *,
        on_loss: Callback | None = None,
        on_return: Callback | None = None,
    ) -> None:
        self._address, self._callbacks = resolve(address), Callbacks(on_loss, on_return)
        for name, callback in self._callbacks._asdict().items():
            if callback is not None and not callable(callback):
                raise TypeError(f"{name} must be callable")
        callbacks = None if on_loss is None and on_return is None else self._callbacks
        self._handle = blocking(lambda: ClientHandle(self._address, callbacks))

    @classmethod
    async def connect(
        cls,
        address: Address | None = None,
        *,
        on_loss: Callback | None = None,
        on_return: Callback | None = None,
    ) -> "Self":
        """The constructor for asyncio: the loop runs on while it connects."""
        return await running_loop().run_in_executor(
            None, lambda: cls(address, on_loss=on_loss, on_return=on_return)
        )

    @property
    def address(self) -> str:
        """Its address, with a relative path made absolute."""
        return self._address

    def lock(
        self,
        *names: Name,
        timeout: Seconds | None = None,
        shared: bool | Collection[Name] = False,
        slots: int | None = None,
        take: int = 1,
        value: Text | None = None,
        at_least: Seconds | None = None,
        at_most: Seconds | None = None,
    ) -> Lock:
        """Describes a request for all these locks or none. Nothing is asked until it is acquired.

        timeout:  seconds to wait before `Timeout`; 0 only tries, and `None` waits for ever
        shared:   hold them with other shared holders; or a list of the names to hold so
        slots:    let each lock have this many slots, and hold `take` of them
        value:    what `leader` and `watch` show while this is the oldest holder
        at_least: keep others out for this many seconds from the grant, even after the release
        at_most:  have the server break the hold this many seconds after the grant

        A time may be a `timedelta`. A name that is a number, a path or a UUID stands for its text.
        """
        if not isinstance(shared, bool) and (isinstance(shared, (str, bytes)) or set(shared) - set(names)):
            raise Invalid("shared is True, False, or a list of some of the names")
        if slots is None:
            if take != 1:
                raise Invalid("take needs slots")
            return Lock(self._handle, (names, shared), timeout, None, value, at_least, at_most)
        if shared or slots < 1 or take < 1:
            raise Invalid("slots and take are 1 or more, and do not go with shared")
        return Lock(self._handle, (names, shared), timeout, (slots, take), value, at_least, at_most)

    def leader(self, name: Name) -> Leader | None:
        """The lock's oldest holder, if it has one."""
        return self.watch(name).next()

    def watch(self, name: Name) -> Watch:
        """Follows the lock's oldest holder."""
        return Watch(self._handle, name)

    def status(self, name: Name | None = None, *, contended: bool = False) -> list[LockStatus]:
        """The locks that are held or waited for, in name order: all, one, or those with waiters."""
        locks = blocking(lambda: self._handle.connection().status(name, contended))
        for lock in locks:
            for role in ("holders", "waiters"):
                lock[role] = [Party(**party) for party in lock[role]]
        return [LockStatus(**lock) for lock in locks]

    async def status_async(self, name: Name | None = None, *, contended: bool = False) -> list[LockStatus]:
        """`status()` for asyncio."""
        return await running_loop().run_in_executor(None, lambda: self.status(name, contended=contended))

    def loss_reason(self, name: Name, token: int) -> Loss | None:
        """Why a grant was lost, given the arguments of `on_loss`. `None` if that is not known."""
        return self._handle.connection().loss_reason(name, token)

    def break_lock(self, name: Name) -> bool:
        """Takes a lock from its holders, and returns once they are gone. False if it had none."""
        return blocking(lambda: self._handle.connection().break_lock(name))

    def close(self) -> None:
        """Frees every lock, and fails every wait."""
        blocking(self._handle.close)

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *raised: object) -> None:
        self.close()

    async def __aenter__(self) -> "Self":
        return self

    async def __aexit__(self, *raised: object) -> None:
        await running_loop().run_in_executor(None, self.close)

    def __getstate__(self) -> dict[str, Any]:
        return {"address": self._address, **self._callbacks._asdict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Client.__init__(self, **state)

    def __repr__(self) -> str:
        return f"yfs_lock.Client({self._address!r})"
