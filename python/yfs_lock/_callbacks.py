"""Running a client's `on_loss` and `on_return`, on daemon threads."""

import atexit
import sys
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from ._native import BaseGrant, CallbackQueue, CallbackRun

Callback = Callable[[str, int], object]

# Of the connections that have an `on_return`.
_flushing: set[CallbackQueue] = set()
# The grants of `async with` blocks, which a loss cancels.
in_async_blocks: set[BaseGrant] = set()
_BLOCK_POLL = 0.005


class Callbacks(NamedTuple):
    on_loss: Callback | None
    on_return: Callback | None

    def listen(self, calls: CallbackQueue) -> None:
        """Starts the thread that waits for calls, so that one is there before any lock is granted."""
        _start_thread(lambda: self._dispatch(calls))
        if self.on_return is not None:
            _flushing.add(calls)

    def _dispatch(self, calls: CallbackQueue) -> None:
        while call := calls.next():
            self._begin(call)
        _flushing.discard(calls)

    def _begin(self, call: CallbackRun) -> None:
        try:
            # A thread each, so that a slow callback holds up no other. The library bounds their number.
            _start_thread(lambda: self._run(call))
        except RuntimeError:
            self._run(call)

    def _run(self, call: CallbackRun) -> None:
        callback = self.on_loss if call.is_loss else self.on_return
        assert callback is not None, "only what was asked for is called"
        try:
            call.begin()
            callback(call.name, call.token)
        except Exception as error:  # noqa: BLE001 (it is reported, and the thread may be the only one)
            details = (type(error), error, error.__traceback__, threading.current_thread())
            threading.excepthook(threading.ExceptHookArgs(details))
        finally:
            if call.is_loss:
                _await_block(call.token)
            call.done()


def _await_block(token: int) -> None:
    """A callback cannot stop a task, so its return must not pass on a lock whose block is still running."""
    for grant in in_async_blocks.copy():
        if grant.token == token:
            deadline = time.monotonic() + grant._connection.loss_margin
            while grant._is_own and time.monotonic() < deadline:
                time.sleep(_BLOCK_POLL)


def _start_thread(function: Callable[[], None]) -> None:
    # A patched thread is a greenlet, which would block the hub, or wait for a busy one.
    monkey = sys.modules.get("gevent.monkey")
    if monkey and monkey.is_module_patched("threading"):
        monkey.get_original("_thread", "start_new_thread")(function, ())
    else:
        threading.Thread(target=function, name="yfs-callback", daemon=True).start()


@atexit.register
def _flush() -> None:
    """Cached locks go back at the exit, and this is the last moment at which `on_return` can run."""
    for calls in list(_flushing):
        calls.close_client()
