from collections.abc import Callable, Coroutine, Sequence
from types import TracebackType
from typing import Any, final

from typing_extensions import Self, disjoint_base

from ._errors import Error

__all__ = [
    "VERSION",
    "BaseLock",
    "BaseWatch",
    "Connection",
    "Grant",
    "Handle",
    "Loss",
    "Losses",
    "Server",
    "Ticket",
    "after_fork",
    "locate",
    "serve",
    "set_server_program",
]

VERSION: str

def after_fork() -> None: ...
def locate(path: str) -> tuple[str, str, int, int]: ...
def serve(arguments: Sequence[str]) -> int: ...
def set_server_program(program: str, arguments: Sequence[str]) -> None: ...

@final
class Ticket: ...

@final
class Connection:
    def fileno(self) -> int: ...
    def next(self) -> tuple[Ticket, int | Error] | None: ...
    def abandon(self, ticket: Ticket) -> None: ...
    def status(self, name: str | bytes | int | None, contended: bool) -> list[dict[str, Any]]: ...
    def break_lock(self, name: str | bytes | int) -> bool: ...

@final
class Loss:
    @property
    def name(self) -> str: ...
    @property
    def token(self) -> int: ...
    def done(self) -> None: ...

@final
class Losses:
    def next(self) -> Loss | None: ...

@final
class Handle:
    def __new__(cls, address: str, listen: Callable[[Losses], object] | None) -> Self: ...
    def connection(self) -> Connection: ...
    def must_connect(self) -> bool: ...
    def close(self) -> None: ...

@final
class Grant:
    """One grant of one or more locks. Any thread may use it; a forked child does not hold it."""

    @property
    def token(self) -> int:
        """The fencing token: for any one lock, it is above that of every earlier grant."""
    @property
    def names(self) -> list[str]:
        """The names of its locks."""
    @property
    def slots(self) -> list[int]:
        """The numbers of the slots that it holds, from 0; empty for a plain lock."""
    @property
    def held(self) -> bool:
        """Whether `check()` would pass."""
    def check(self) -> None:
        """Raises `LockLost` unless the locks are still held. It reads the clock, and sends no message."""
    def release(self) -> None:
        """Frees the locks, or raises `LockLost` if they were lost first. A second call does nothing."""
    def release_async(self) -> Coroutine[Any, Any, None]:
        """`release()` for asyncio. Once begun, the release completes even if the task is cancelled."""
    def set_value(self, value: str | bytes) -> None:
        """Changes what `Client.leader` and watchers see."""
    def has_waiters(self) -> bool:
        """Asks the server whether anyone waits for the lock."""
    def downgrade(self) -> None:
        """Makes an exclusive hold a shared one, with the same token."""
    def upgrade(self, timeout: float | None = None) -> None:
        """Makes a shared hold an exclusive one, with a new token. If it fails, the shared hold stays."""
    def __enter__(self) -> Self: ...
    def __exit__(
        self, kind: type[BaseException] | None, raised: BaseException | None, trace: TracebackType | None, /
    ) -> None: ...
    @property
    def _connection(self) -> Connection: ...
    @property
    def _is_own(self) -> bool: ...
    def _start_release(self) -> Ticket | None: ...
    def _release_in_background(self) -> None: ...

@disjoint_base
class BaseLock:
    def __new__(
        cls,
        handle: Handle,
        locks: Sequence[tuple[str | bytes | int, bool]],
        timeout: float | None,
        slots: tuple[int, int] | None,
        value: str | bytes | None,
        at_least: float | None,
    ) -> Self: ...
    def acquire(self, timeout: float | None = None) -> Grant:
        """Waits for the locks, or raises `Timeout`. A timeout here takes the place of the lock's own."""
    def release(self) -> None:
        """Releases what `acquire()` obtained: this thread's latest grant, or else the oldest."""
    def __enter__(self) -> Grant: ...
    def __exit__(
        self, kind: type[BaseException] | None, raised: BaseException | None, trace: TracebackType | None, /
    ) -> None: ...
    @property
    def _handle(self) -> Handle: ...
    def _keep(self, grant: Grant) -> None: ...
    def _enter(self, owner: int, grant: Grant) -> None: ...
    def _leave(self, owner: int) -> Grant: ...
    def _start(self, connection: Connection, timeout: float | None) -> Ticket: ...
    def _granted(self, connection: Connection, token: int) -> Grant: ...
    def _abandon(self, connection: Connection, ticket: Ticket) -> None: ...
    def _decline(self, connection: Connection, token: int) -> None: ...

@final
class BaseWatch:
    def __new__(cls, name: str | bytes | int) -> Self: ...
    def wait(self, connection: Connection, timeout: float | None) -> tuple[int, str] | None: ...
    def start(self, connection: Connection, timeout: float | None) -> Ticket: ...
    def leader(self) -> tuple[int, str] | None: ...

@final
class Server:
    """A lock server on threads of this process. By default it takes a free port on loopback."""

    def __new__(cls, address: str = "0") -> Self: ...
    @property
    def address(self) -> str:
        """Where it listens, in a form that `Client` takes."""
    @property
    def port(self) -> int | None:
        """The TCP port; `None` for a Unix socket."""
    def close(self) -> None:
        """Stops serving, and frees the port."""
    def __enter__(self) -> Self: ...
    def __exit__(
        self, kind: type[BaseException] | None, raised: BaseException | None, trace: TracebackType | None, /
    ) -> None: ...
