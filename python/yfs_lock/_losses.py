"""Running a client's `on_loss`, on daemon threads."""

import threading
from collections.abc import Callable

from ._native import Loss, Losses

Callback = Callable[[str, int], object]


def listen(callback: Callback, losses: Losses) -> None:
    """Starts the thread that waits for losses, so that one is there before any lock is granted."""
    threading.Thread(target=_dispatch, args=(callback, losses), name="yfs-losses", daemon=True).start()


def _dispatch(callback: Callback, losses: Losses) -> None:
    while loss := losses.next():
        try:
            # A thread each, so that a slow callback holds up no other. The library bounds their number.
            threading.Thread(target=_tell, args=(callback, loss), name="yfs-loss", daemon=True).start()
        except RuntimeError:
            _tell(callback, loss)


def _tell(callback: Callback, loss: Loss) -> None:
    try:
        callback(loss.name, loss.token)
    except Exception as error:  # noqa: BLE001 (it is reported, and the thread may be the only one)
        details = (type(error), error, error.__traceback__, threading.current_thread())
        threading.excepthook(threading.ExceptHookArgs(details))
    finally:
        loss.done()
