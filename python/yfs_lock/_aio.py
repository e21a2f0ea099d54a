"""Waiting in asyncio: the loop polls the client's descriptor, and no thread waits.

Loops on several threads may share a client, so whichever reads a result passes it on.
"""

import asyncio
import contextlib
import os
import threading
from collections import Counter
from collections.abc import Callable

from ._errors import Error
from ._native import BaseLock, Connection, Grant, Handle, Ticket


class _Waiter:
    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.woken: asyncio.Future[None] = self.loop.create_future()
        # Not in the future, which forgets its result if it is cancelled first.
        self.result: int | Error | None = None

    def finish(self, result: int | Error) -> None:
        self.result = result
        if self.loop is asyncio.get_running_loop():
            self._wake()
        else:
            with contextlib.suppress(RuntimeError):  # Its loop is closed.
                self.loop.call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        if not self.woken.done():
            self.woken.set_result(None)


# Re-entrant, since the collector may end an orphaned task at any point.
_mutex = threading.RLock()
_waiters: dict[tuple[Connection, Ticket], _Waiter] = {}
_readers: Counter[tuple[int, asyncio.AbstractEventLoop]] = Counter()


def _after_fork() -> None:
    global _mutex
    _mutex = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)


def _deliver(connection: Connection) -> None:
    with _mutex:
        try:
            while finished := connection.next():
                ticket, result = finished
                if waiter := _waiters.pop((connection, ticket), None):
                    waiter.finish(result)
        except Error as failure:
            for key in [key for key in _waiters if key[0] is connection]:
                _waiters.pop(key).finish(failure)


def _start_reading(connection: Connection, descriptor: int, loop: asyncio.AbstractEventLoop) -> None:
    if not _readers[descriptor, loop]:
        loop.add_reader(descriptor, _deliver, connection)
    _readers[descriptor, loop] += 1


def _stop_reading(descriptor: int, loop: asyncio.AbstractEventLoop) -> None:
    _readers[descriptor, loop] -= 1
    if not _readers[descriptor, loop]:
        del _readers[descriptor, loop]
        loop.remove_reader(descriptor)


async def wait(
    connection: Connection, start: Callable[[], Ticket | None], lock: BaseLock | None = None
) -> int:
    """Starts a request, and returns its token. If that is an acquire of `lock`, a cancel undoes it."""
    waiter, ticket, descriptor = _Waiter(), None, connection.fileno()
    _start_reading(connection, descriptor, waiter.loop)
    try:
        with _mutex:
            ticket = start()
            if ticket is None:
                return 0
            _waiters[connection, ticket] = waiter
        await waiter.woken
    except BaseException:
        if ticket is not None:
            _give_up(connection, ticket, waiter, lock)
        raise
    finally:
        _stop_reading(descriptor, waiter.loop)
    if isinstance(waiter.result, int):
        return waiter.result
    assert waiter.result is not None, "a waiter is woken only with its result"
    raise waiter.result


def _give_up(connection: Connection, ticket: Ticket, waiter: _Waiter, lock: BaseLock | None) -> None:
    """The library does the rest, so the loop may close at once."""
    with _mutex:
        _waiters.pop((connection, ticket), None)
        if lock is None:
            connection.abandon(ticket)
        elif isinstance(waiter.result, int):
            lock._decline(connection, waiter.result)
        else:
            lock._abandon(connection, ticket)


async def connection_of(handle: Handle) -> Connection:
    if handle.must_connect():
        return await asyncio.to_thread(handle.connection)
    return handle.connection()


async def acquire(lock: BaseLock, timeout: float | None) -> Grant:
    connection = await connection_of(lock._handle)
    return lock._granted(connection, await wait(connection, lambda: lock._start(connection, timeout), lock))


async def release(grant: Grant) -> None:
    if grant._is_own:
        await wait(grant._connection, grant._start_release)


def this_task() -> int:
    """0 where the collector closes a coroutine, with no loop."""
    try:
        return id(asyncio.current_task())
    except RuntimeError:
        return 0
