"""Fair locks with leases and fencing tokens, on one host with no setup or on many.

client = yfs_lock.Client("local:locks")
with client.lock("report", timeout=5) as grant:
    write(token=grant.token)
"""

import os
import sys

from . import _native
from ._client import Client, LockStatus, Party
from ._errors import Conflict, Denied, Error, Invalid, LockLost, NotHeld, Timeout, Unavailable
from ._lock import Lock
from ._native import Grant, Server
from ._watch import Leader, Watch
from .filelock import FileLock

__all__ = [
    "Client",
    "Conflict",
    "Denied",
    "Error",
    "FileLock",
    "Grant",
    "Invalid",
    "Leader",
    "Lock",
    "LockLost",
    "LockStatus",
    "NotHeld",
    "Party",
    "Server",
    "Timeout",
    "Unavailable",
    "Watch",
]
__version__: str = _native.VERSION

os.register_at_fork(after_in_child=_native.after_fork)
# In a frozen program the executable is the program itself, so the library looks for `lock_server`.
if sys.executable and not getattr(sys, "frozen", False):
    _script = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_server.py")
    _native.set_server_program(sys.executable, ["-I", "-S", _script])
