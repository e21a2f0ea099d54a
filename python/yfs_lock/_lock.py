"""A lock's asyncio side, and its decorator. asyncio is slow to import, so that waits until it is used."""

import functools
from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar, cast

from ._errors import Error, Timeout
from ._native import BaseLock, Grant

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Lock(BaseLock):
    """What `Client.lock` returns: a request that can be made many times, by many threads and tasks.

    `with` and `async with` give a `Grant`, and raise `LockLost` at the end if it was lost.
    Like `threading.Lock`, it is not re-entrant.
    """

    __module__ = "yfs_lock"
    __slots__ = ()

    def try_acquire(self) -> Grant | None:
        """The grant, or `None` if it would have to wait."""
        try:
            return self.acquire(0)
        except Timeout:
            return None

    async def acquire_async(self, timeout: float | None = None) -> Grant:
        """`acquire()` for asyncio. If the task is cancelled, nothing is held."""
        from . import _aio

        grant = await _aio.acquire(self, timeout)
        self._keep(grant)
        return grant

    async def __aenter__(self) -> Grant:
        from . import _aio

        grant = await _aio.acquire(self, None)
        self._enter(_aio.this_task(), grant)
        return grant

    async def __aexit__(
        self, kind: type[BaseException] | None, raised: BaseException | None, traceback: TracebackType | None
    ) -> None:
        from . import _aio

        grant = self._leave(_aio.this_task())
        # A coroutine that is being closed may not wait.
        if isinstance(raised, GeneratorExit):
            return grant._release_in_background()
        try:
            await _aio.release(grant)
        except Error:
            # A loss must not swallow a cancel.
            if raised is None or isinstance(raised, Exception):
                raise

    def __call__(self, function: _Function) -> _Function:
        """As a decorator: each call of the function, or of the coroutine function, holds the lock."""
        import inspect

        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("a generator would run after the lock is released; use `with` inside it")

        async def awaited(*arguments: Any, **keywords: Any) -> Any:
            async with self:
                return await function(*arguments, **keywords)

        def called(*arguments: Any, **keywords: Any) -> Any:
            with self:
                return function(*arguments, **keywords)

        wrapper = awaited if inspect.iscoroutinefunction(function) else called
        return cast(_Function, functools.wraps(function)(wrapper))
