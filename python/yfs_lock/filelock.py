"""The interface of the package `filelock`, so that moving over is a change of import.

A `FileLock` does NOT exclude a process that still uses `filelock` or flock: move them all at once.
"""

import contextlib
import functools
import os
import stat
import threading
import time
import warnings
from collections.abc import Callable
from types import TracebackType
from typing import TYPE_CHECKING, Any, ClassVar
from weakref import WeakValueDictionary

from . import _errors
from ._client import Client, local_address
from ._native import Grant, locate

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = ["AcquireReturnProxy", "BaseFileLock", "FileLock", "Timeout"]

_FOLDER = ".yfs-locks"
_UNSET_MODE = -1
# Each client has two threads and a few descriptors. One that holds a lock lives on beyond this.
_MAX_KEPT_CLIENTS = 16

_Path = str | os.PathLike[str]


class Timeout(_errors.Timeout):
    """The lock on `lock_file` was not obtained in time."""

    def __init__(self, lock_file: str) -> None:
        super().__init__()
        self.lock_file = lock_file

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.lock_file,)

    def __str__(self) -> str:
        return f"The file lock '{self.lock_file}' could not be acquired."

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.lock_file!r})"


def _client_for(parent: str, name: str, parent_mode: int, group: int, mode: int) -> Client:
    # In a place such as /tmp, one folder for all would be the first user's.
    if parent_mode & stat.S_ISVTX:
        is_shared = mode != _UNSET_MODE and mode & 0o022
        folder, folder_mode, group = f"{parent}/.{name}{_FOLDER}", 0o770 if is_shared else 0o700, -1
    else:
        folder, folder_mode = f"{parent}/{_FOLDER}", parent_mode & 0o777
    # Each time, since a client that is kept would make a removed folder again as a private one.
    if not os.path.isdir(folder):
        _make(folder, folder_mode, group)
    return _client(folder)


def _make(folder: str, mode: int, group: int) -> None:
    with contextlib.suppress(FileExistsError):
        os.mkdir(folder, 0o700)
        with contextlib.suppress(PermissionError):  # We are not in that group.
            os.chown(folder, -1, group)
        os.chmod(folder, mode)


@functools.lru_cache(_MAX_KEPT_CLIENTS)
def _client(folder: str) -> Client:
    return Client(local_address(folder))


class _Held(threading.local):
    """The (folder, name) of each lock that a thread holds, to refuse a wait for itself."""

    def __init__(self) -> None:
        self.places: set[tuple[str, str]] = set()


class _State:
    """What each thread has a copy of, unless `thread_local` is off."""

    def __init__(self, timeout: float, blocking: bool, poll_interval: float) -> None:
        self.timeout, self.blocking, self.poll_interval = timeout, blocking, poll_interval
        self.reset()

    def reset(self) -> None:
        self.generation = _generation
        self.count = 0
        self.grant: Grant | None = None
        self.place = ("", "")
        # Those of the thread that took it.
        self.places: set[tuple[str, str]] = set()
        # Lets one thread ask the server, and the others join its hold. It is re-entrant because
        # Ctrl-C can come between taking it and the `try` that gives it back.
        self.asking = threading.RLock()

    def take_grant(self) -> Grant | None:
        grant, self.grant = self.grant, None
        if grant is not None:
            self.places.discard(self.place)
        return grant

    __del__ = take_grant


class _Shared:
    def __init__(self, timeout: float, blocking: bool, poll_interval: float) -> None:
        self.state = _State(timeout, blocking, poll_interval)


class _PerThread(_Shared, threading.local):
    pass


_held = _Held()
_constructing = threading.RLock()
_generation = 0


def _after_fork() -> None:
    global _held, _constructing, _generation
    _held, _constructing, _generation = _Held(), threading.RLock(), _generation + 1


os.register_at_fork(after_in_child=_after_fork)


class _Singletons(type):
    _instances: "WeakValueDictionary[str, Any]"

    def __call__(cls, lock_file: _Path, *arguments: Any, **options: Any) -> Any:
        if not options.get("is_singleton"):
            return super().__call__(lock_file, *arguments, **options)
        with _constructing:
            path = os.path.realpath(lock_file)
            lock = cls._instances.get(path)
            if lock is None:
                lock = cls._instances[path] = super().__call__(lock_file, *arguments, **options)
            else:
                lock._check_same(*arguments, **options)
            return lock


class FileLock(contextlib.ContextDecorator, metaclass=_Singletons):
    """A re-entrant lock that is named by a path, with the arguments of `filelock.FileLock`.

    The file itself is never touched. The lock is the file's name in the folder `.yfs-locks` beside it,
    once every link is followed. The last release raises `LockLost` if the lock was lost.
    """

    _instances: ClassVar["WeakValueDictionary[str, Any]"] = WeakValueDictionary()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._instances = WeakValueDictionary()

    def __init__(
        self,
        lock_file: _Path,
        timeout: float = -1,
        mode: int = _UNSET_MODE,
        thread_local: bool = True,
        *,
        blocking: bool = True,
        is_singleton: bool = False,
        poll_interval: float = 0.05,
        lifetime: float | None = None,
        close_error_policy: str = "default",
        fallback_to_soft: bool = True,
        preserve_lock_file: bool = False,
    ) -> None:
        # These four are about a lock file, and there is none.
        self.lifetime, self.close_error_policy = lifetime, close_error_policy
        self.fallback_to_soft, self.preserve_lock_file = fallback_to_soft, preserve_lock_file
        self._lock_file, self._mode, self._is_singleton = os.fsdecode(lock_file), mode, is_singleton
        self._states = (_PerThread if thread_local else _Shared)(float(timeout), blocking, poll_interval)

    def _check_same(
        self,
        timeout: float = -1,
        mode: int = _UNSET_MODE,
        thread_local: bool = True,
        *,
        blocking: bool = True,
        poll_interval: float = 0.05,
        **others: Any,
    ) -> None:
        pairs = {
            "timeout": (self.timeout, timeout),
            "mode": (self._mode, mode),
            "thread_local": (self.is_thread_local(), thread_local),
            "blocking": (self.blocking, blocking),
            "poll_interval": (self.poll_interval, poll_interval),
        }
        differences = [f"{name} is {old}, not {new}" for name, (old, new) in pairs.items() if old != new]
        if differences:
            raise ValueError(
                "Singleton lock instances cannot be initialized with differing arguments: "
                + "; ".join(differences)
            )

    @property
    def _state(self) -> _State:
        state = self._states.state
        if state.generation != _generation:
            state.reset()
        return state

    @property
    def lock_file(self) -> str:
        """The path, as it was given."""
        return self._lock_file

    @property
    def is_locked(self) -> bool:
        """Whether it has been acquired, and not yet released. `grant.held` also knows of a loss."""
        return self._state.count > 0

    @property
    def lock_counter(self) -> int:
        """How many releases it will take."""
        return self._state.count

    @property
    def grant(self) -> Grant | None:
        """What filelock lacks: the hold's `token`, and its `check()`."""
        return self._state.grant

    @property
    def is_singleton(self) -> bool:
        """Whether the constructor returns this object again for the same path."""
        return self._is_singleton

    def is_thread_local(self) -> bool:
        """Whether each thread holds it for itself."""
        return isinstance(self._states, _PerThread)

    @property
    def mode(self) -> int:
        """Who may share a lock in a sticky folder such as /tmp. Elsewhere the folder decides."""
        return self._mode if self.has_explicit_mode else 0o644

    @property
    def has_explicit_mode(self) -> bool:
        """Whether `mode` was given."""
        return self._mode != _UNSET_MODE

    @property
    def timeout(self) -> float:
        """The seconds that `acquire` waits by default; for ever if negative."""
        return self._state.timeout

    @timeout.setter
    def timeout(self, timeout: float | str) -> None:
        self._state.timeout = float(timeout)

    @property
    def blocking(self) -> bool:
        """Whether `acquire` waits at all by default."""
        return self._state.blocking

    @blocking.setter
    def blocking(self, blocking: bool) -> None:
        self._state.blocking = blocking

    @property
    def poll_interval(self) -> float:
        """The seconds between two calls of a `cancel_check`. Nothing else polls."""
        return self._state.poll_interval

    @poll_interval.setter
    def poll_interval(self, poll_interval: float) -> None:
        self._state.poll_interval = poll_interval

    def acquire(
        self,
        timeout: float | None = None,
        poll_interval: float | None = None,
        *,
        poll_intervall: float | None = None,
        blocking: bool | None = None,
        cancel_check: Callable[[], bool] | None = None,
    ) -> "AcquireReturnProxy":
        """Takes the lock, or raises `Timeout`. The result is a context manager that releases it."""
        state = self._state
        if poll_intervall is not None:
            warnings.warn("use poll_interval instead of poll_intervall", DeprecationWarning, stacklevel=2)
            poll_interval = poll_intervall
        if timeout is None:
            timeout = state.timeout
        if not (state.blocking if blocking is None else blocking):
            timeout = 0
        deadline = None if timeout < 0 else time.monotonic() + timeout
        turn = None
        if cancel_check is not None:
            turn = state.poll_interval if poll_interval is None else poll_interval
        while not self._try_for(state, _shorter(turn, deadline), waits_for_ever=deadline is None):
            if (deadline is not None and time.monotonic() >= deadline) or (cancel_check and cancel_check()):
                raise Timeout(self._lock_file)
        return AcquireReturnProxy(self)

    def _try_for(self, state: _State, seconds: float | None, waits_for_ever: bool) -> bool:
        deadline = None if seconds is None else time.monotonic() + seconds
        if not state.asking.acquire(timeout=-1 if seconds is None else min(seconds, threading.TIMEOUT_MAX)):
            return False
        try:
            if not state.count:
                parent, name, parent_mode, group = locate(self._lock_file)
                state.place, state.places = (parent, name), _held.places
                if waits_for_ever and state.place in state.places:
                    raise RuntimeError(
                        f"Deadlock: this thread holds lock '{self._lock_file}' through another FileLock. "
                        "Use is_singleton=True to enable reentrant locking across instances."
                    )
                client = _client_for(parent, name, parent_mode, group, self._mode)
                state.grant = client.lock(name, timeout=_shorter(None, deadline)).acquire()
                state.places.add(state.place)
            state.count += 1
            return True
        # A session that is lost while it waits has lost only its place in line.
        except (_errors.Timeout, _errors.LockLost):
            return False
        finally:
            # Ctrl-C may have come just after the grant, which is released when it is dropped.
            if not state.count:
                state.take_grant()
            state.asking.release()

    def release(self, force: bool = False) -> None:
        """Undoes one `acquire`, or with `force` all of them. It does nothing if the lock is not held."""
        state = self._state
        if not state.count:
            return
        with state.asking:
            state.count = 0 if force else max(state.count - 1, 0)
            if not state.count and (grant := state.take_grant()):
                grant.release()

    def __enter__(self) -> "Self":
        self.acquire()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, raised: BaseException | None, trace: TracebackType | None
    ) -> None:
        _leave(self, raised)

    def __del__(self) -> None:
        # The grant's own end would not wait for the server, and the next try could find it held.
        with contextlib.suppress(Exception):
            self.release(force=True)


BaseFileLock = FileLock


class AcquireReturnProxy:
    """What `acquire` returns, so that `with lock.acquire():` does not acquire twice."""

    def __init__(self, lock: FileLock) -> None:
        self.lock = lock

    def __enter__(self) -> FileLock:
        return self.lock

    def __exit__(
        self, kind: type[BaseException] | None, raised: BaseException | None, trace: TracebackType | None
    ) -> None:
        _leave(self.lock, raised)


def _leave(lock: FileLock, raised: BaseException | None) -> None:
    try:
        lock.release()
    except _errors.Error:
        # A loss must not swallow Ctrl-C or an exit.
        if raised is None or isinstance(raised, Exception):
            raise


def _shorter(seconds: float | None, deadline: float | None) -> float | None:
    if deadline is None:
        return seconds
    left = max(deadline - time.monotonic(), 0)
    return left if seconds is None else min(seconds, left)
