"""Waiting in an event loop: the loop polls the client's descriptor, and no thread waits.

The loop is asyncio's, or the stand-in for it in `_gevent`. Loops on several threads may share a client,
so whichever reads a result passes it on.
"""

import _thread
import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, Any, Protocol, TypeVar
from weakref import WeakKeyDictionary

from ._errors import Error
from ._native import BaseGrant, BaseWatch, ClientHandle, ProcessClient, StartedRequest, gevent
from ._types import Seconds

if TYPE_CHECKING:
    from ._grant import Grant
    from ._lock import Lock

_T = TypeVar("_T")


class Loop(Protocol):
    """What is used of asyncio's loop."""

    def create_future(self) -> Any: ...
    def add_reader(self, descriptor: int, callback: Callable[[], object], /) -> None: ...
    def remove_reader(self, descriptor: int, /) -> object: ...
    def call_soon_threadsafe(self, callback: Callable[[], object], /) -> object: ...
    def run_in_executor(self, executor: None, function: Callable[[], Any], /) -> Awaitable[Any]: ...


def running_loop() -> Loop:
    # asyncio is slow to import, so that waits until it is used.
    import asyncio

    return asyncio.get_running_loop()


class _Waiter:
    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self.ticket: StartedRequest | None = None
        # Not in the future, which forgets its result if it is cancelled first.
        self.result: int | Error | None = None
        self._woken: Any = None

    async def finished(self) -> None:
        if self.result is None:
            self._woken = self.loop.create_future()
            await self._woken

    def finish(self, result: int | Error, reader: Loop) -> None:
        self.result = result
        if self.loop is reader:
            self._wake()
        else:
            with contextlib.suppress(RuntimeError):  # Its loop is closed.
                self.loop.call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        if self._woken is not None and not self._woken.done():
            self._woken.set_result(None)

    def token(self) -> int:
        assert self.result is not None, "a waiter is woken only with its result"
        if isinstance(self.result, Error):
            raise self.result
        return self.result


class _Router:
    """The requests of one connection. A forked child has another connection, and so a fresh mutex."""

    def __init__(self) -> None:
        # Re-entrant, since the collector may end an orphaned task at any point. gevent leaves this one be.
        self.mutex = _thread.RLock()  # type: ignore[attr-defined, unused-ignore]
        self.waiters: dict[StartedRequest, _Waiter] = {}
        self.readers: Counter[Loop] = Counter()

    def deliver(self, connection: ProcessClient, reader: Loop) -> None:
        with self.mutex:
            try:
                while finished := connection.next():
                    ticket, result = finished
                    if waiter := self.waiters.pop(ticket, None):
                        waiter.finish(result, reader)
            except Error as failure:
                while self.waiters:
                    self.waiters.popitem()[1].finish(failure, reader)


_routers: WeakKeyDictionary[ProcessClient, _Router] = WeakKeyDictionary()


@contextlib.contextmanager
def _request(
    loop: Loop,
    connection: ProcessClient,
    start: Callable[[], StartedRequest | None],
    lock: "Lock | None" = None,
) -> Iterator[_Waiter]:
    """Starts a request, and reads for it. If that is an acquire of `lock`, an exception undoes it."""
    router = _routers.get(connection) or _routers.setdefault(connection, _Router())
    waiter, descriptor = _Waiter(loop), connection.fileno()
    if not router.readers[loop]:
        loop.add_reader(descriptor, lambda: router.deliver(connection, loop))
    router.readers[loop] += 1
    try:
        with router.mutex:
            waiter.ticket = start()
            if waiter.ticket is None:
                waiter.result = 0
            else:
                router.waiters[waiter.ticket] = waiter
        yield waiter
    except BaseException:
        _give_up(router, connection, waiter, lock)
        raise
    finally:
        router.readers[loop] -= 1
        if not router.readers[loop]:
            del router.readers[loop]
            loop.remove_reader(descriptor)


def _give_up(router: _Router, connection: ProcessClient, waiter: _Waiter, lock: "Lock | None") -> None:
    """The library does the rest, so the loop may close at once."""
    if waiter.ticket is None:
        return
    with router.mutex:
        router.waiters.pop(waiter.ticket, None)
        if lock is None:
            connection.abandon(waiter.ticket)
        elif isinstance(waiter.result, int):
            lock._decline(connection, waiter.result)
        else:
            lock._abandon(connection, waiter.ticket)


async def _connection_of(loop: Loop, handle: ClientHandle) -> ProcessClient:
    if handle.must_connect():
        await loop.run_in_executor(None, handle.connection)
    return handle.connection()


async def acquire(loop: Loop, lock: "Lock", timeout: Seconds | None) -> "Grant":
    connection = await _connection_of(loop, lock._handle)
    with _request(loop, connection, lambda: lock._start(connection, timeout), lock) as waiter:
        await waiter.finished()
    return lock._grant_class(lock, connection, waiter.token())


async def release(loop: Loop, grant: BaseGrant) -> None:
    if grant._is_own:
        with _request(loop, grant._connection, grant._start_release) as waiter:
            await waiter.finished()
        waiter.token()


async def upgrade(loop: Loop, grant: BaseGrant, timeout: Seconds | None) -> None:
    """A cancel takes effect once the server has answered it, since the token may have changed first."""
    grant.check()
    cancel: BaseException | None = None
    with _request(loop, grant._connection, lambda: grant._start_upgrade(timeout)) as waiter:
        assert waiter.ticket is not None
        while waiter.result is None:
            try:
                await waiter.finished()
            except GeneratorExit:
                raise
            except BaseException as error:  # noqa: BLE001 (it is raised below)
                cancel = error
                grant._connection.cancel(waiter.ticket)
    if isinstance(waiter.result, int):
        grant._upgraded(waiter.result)
    if cancel is not None:
        raise cancel
    waiter.token()


async def next_leader(
    loop: Loop, handle: ClientHandle, watch: BaseWatch, timeout: Seconds | None
) -> tuple[int, str] | None:
    connection = await _connection_of(loop, handle)
    with _request(loop, connection, lambda: watch.start(connection, timeout)) as waiter:
        await waiter.finished()
    waiter.token()
    return watch.leader()


def blocking(function: Callable[[], _T]) -> _T:
    """Makes a call that waits for the server, and lets other greenlets run meanwhile."""
    if hub := gevent():
        return hub.on_thread(function)
    return function()
