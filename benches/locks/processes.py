"""Child processes that always end with the run, and what they cost."""

import os
import re
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

Command = Sequence[object]
Process = subprocess.Popen[str]

PATIENCE_SECONDS = 120


class Failure(Exception):
    """Ends the run with a message."""


@contextmanager
def running(command: Command, env: Mapping[str, str] | None = None, **options: Any) -> Iterator[Process]:
    """Runs a command with pipes to it. `env` adds to the environment, less the caller's own test settings."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("RPC_", "ETCD_"))}
    options = {
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
        "env": {**inherited, **(env or {})},
        **options,
    }
    with subprocess.Popen([str(word) for word in command], text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(PATIENCE_SECONDS)
            process.kill()


def hear(process: Process) -> str:
    """Waits for its next line."""
    assert process.stdout
    line: str = process.stdout.readline()
    if not line:
        raise Failure(f"{process.args!r} ended early, with status {process.wait()}")
    return line.strip()


def tell(process: Process) -> None:
    """Lets it go on to its next step."""
    print(file=process.stdin, flush=True)


def finish(process: Process) -> None:
    """Lets it run to its end, which must be a success."""
    process.communicate(timeout=PATIENCE_SECONDS)
    if process.returncode != 0:
        raise Failure(f"{process.args!r} failed, with status {process.returncode}")


def family(pid: int) -> list[int]:
    """A process and its children: PostgreSQL has one for each client, and so has the load."""
    members = [pid]
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == pid:
                members.append(int(stat.parent.name))
    return members


class CpuMeter:
    """The CPU time that a process and its present children use from now on."""

    def __init__(self, pid: int) -> None:
        self.started = {member: self.used_by(member) for member in family(pid)}

    def seconds(self) -> float:
        return sum(max(0.0, self.used_by(member) - before) for member, before in self.started.items())

    @staticmethod
    def used_by(pid: int) -> float:
        """Zero if it has ended."""
        try:
            # The clock that clock_getcpuclockid gives; /proc counts only in hundredths of a second.
            return time.clock_gettime(~pid << 3 | 2)
        except OSError:
            return 0.0


def resident_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def most_resident_bytes(pid: int) -> int:
    """With all the shared memory that it maps, since traffic will touch the rest of that in time."""
    mappings = re.findall(
        r"^\w+-\w+ ...(.) .*?^Size: +(\d+).*?^Rss: +(\d+)",
        Path(f"/proc/{pid}/smaps").read_text(),
        re.MULTILINE | re.DOTALL,
    )
    return 1024 * sum(int(size if sharing == "s" else resident) for sharing, size, resident in mappings)


def private_bytes(pid: int) -> int:
    return 1024 * int(re.findall(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


@contextmanager
def on_one_core(pid: int) -> Iterator[None]:
    """Pins a server, and whatever is started meanwhile."""

    def allow(cores: set[int]) -> None:
        os.sched_setaffinity(0, cores)
        for member in family(pid):
            with suppress(FileNotFoundError, ProcessLookupError):
                for thread in os.listdir(f"/proc/{member}/task"):
                    os.sched_setaffinity(int(thread), cores)

    every_core = os.sched_getaffinity(0)
    allow({max(every_core)})
    try:
        yield
    finally:
        allow(every_core)
