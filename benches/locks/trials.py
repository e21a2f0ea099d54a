"""The measurements. Each gives its figures by name."""

import json
import os
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from enum import IntEnum
from statistics import median

from processes import (
    CpuMeter,
    Process,
    finish,
    hear,
    most_resident_bytes,
    on_one_core,
    private_bytes,
    resident_bytes,
    running,
    tell,
)
from services import LOCAL, LOSSY, YFS, Bench, Server, Service, loss, start_yfs, start_yfs_on_unix_socket

Figures = dict[str, float]
Probe = Callable[[Bench], Figures]

CROWD_CLIENTS = 10_000
HELD_LOCKS = 1_000_000
# A process's share of the crowd fits the usual limit of 1,024 descriptors.
BALLAST_PROCESSES = 50
# Above the locks that the load uses.
FIRST_BALLAST_LOCK = 1000
# The server gives memory back on a timer.
SETTLING_SECONDS = 5


class Sharing(IntEnum):
    """As in load.c."""

    OWN_LOCKS = 0
    ONE_LOCK = 1
    ONE_SHARED_LOCK = 2


@dataclass(frozen=True)
class Work:
    name: str
    processes: int = 1
    threads: int = 1
    sharing: Sharing = Sharing.OWN_LOCKS
    # How many locks each goes round; 0 for a new one each time.
    names: int = 1
    # How often each starts a pair; 0 for as fast as it can.
    period_us: int = 0
    setting: Callable[[Bench, Server], AbstractContextManager[object]] = lambda bench, server: nullcontext()


@dataclass(frozen=True)
class Trial:
    """A service doing some work; it is run once in every round."""

    work: Work
    service: Service

    def __call__(self, bench: Bench) -> Figures:
        work, service = self.work, self.service
        program, server = bench.load_program(service.driver), bench.server(service)
        command = [program, server.address + service.address_options, service.driver_option]
        command += [work.processes, work.threads, int(work.sharing), work.names, work.period_us]
        command += [0 if work.period_us else service.sample_mask, bench.seconds]
        env = {**loss(service.lossy), "YFS_LOCK_SERVER": str(bench.built / "lock_server")}
        with work.setting(bench, server), running(command, env=env) as load:
            hear(load)
            ends = {"client_cpu": load.pid, "server_cpu": server.pid}
            meters = {name: CpuMeter(pid) for name, pid in ends.items() if pid}
            tell(load)
            figures: Figures = json.loads(hear(load))
            figures |= {name: meter.seconds() * 1e6 / figures["pairs"] for name, meter in meters.items()}
            figures["cpu"] = figures["client_cpu"] + figures.get("server_cpu", 0)
            figures["nanoseconds"] = 1e9 / max(1, figures["rate"])
            if server.pid:
                figures["server_mib"] = resident_bytes(server.pid) / 2**20
            finish(load)
        return figures


def pinned(_bench: Bench, server: Server) -> AbstractContextManager[None]:
    assert server.pid
    return on_one_core(server.pid)


@contextmanager
def busy_cores(_bench: Bench, _server: Server) -> Iterator[None]:
    with ExitStack() as hogs:
        for core in os.sched_getaffinity(0):
            hog = hogs.enter_context(running(["sh", "-c", "while :; do :; done"]))
            # Left to the scheduler, two of them often share a core and leave another free.
            os.sched_setaffinity(hog.pid, {core})
        yield


def add_ballast(
    bench: Bench, server: Server, owner: ExitStack, clients: int, locks_each: int
) -> list[Process]:
    """Starts processes with that many clients each, and waits until they hold their locks."""
    command = [bench.program("ballast"), server.address, clients, locks_each]
    firsts = (FIRST_BALLAST_LOCK + index * clients * locks_each for index in range(BALLAST_PROCESSES))
    holders = [owner.enter_context(running([*command, first])) for first in firsts]
    for holder in holders:
        hear(holder)
    return holders


def release_ballast(holders: list[Process]) -> None:
    for step in (tell, hear):
        for holder in holders:
            step(holder)


def share_of(total: int, bench: Bench) -> int:
    return max(1, round(total * bench.scale / BALLAST_PROCESSES))


@contextmanager
def crowd(bench: Bench, server: Server, locks_each: int) -> Iterator[None]:
    """Gone between trials, since its renewals would slow the others."""
    with ExitStack() as owner:
        holders = add_ballast(bench, server, owner, share_of(CROWD_CLIENTS, bench), locks_each)
        yield
        release_ballast(holders)
        for holder in holders:
            finish(holder)


@contextmanager
def light_crowd(bench: Bench, server: Server) -> Iterator[None]:
    """The same work for the server, from one thread: real clients would be on other machines."""
    clients = BALLAST_PROCESSES * share_of(CROWD_CLIENTS, bench)
    with running([bench.program("crowd"), server.port, clients]) as holder:
        hear(holder)
        yield
        release_ballast([holder])
        finish(holder)


def local_memory(bench: Bench) -> Figures:
    server = start_yfs_on_unix_socket(bench)
    assert server.pid
    # Watching each one's process would take a second descriptor, and no more of the server's memory.
    unwatched = replace(server, address=f"{server.address}?pid=1")
    with ExitStack() as owner:
        holders = add_ballast(bench, unwatched, owner, share_of(CROWD_CLIENTS, bench), 1)
        clients = sum(private_bytes(holder.pid) for holder in holders)
        return {"server_mib": most_resident_bytes(server.pid) / 2**20, "clients_mib": clients / 2**20}


@dataclass(frozen=True)
class LadenServer(Server):
    holders: list[Process]
    locks: int
    empty_bytes: int


def start_laden(bench: Bench) -> Server:
    server, locks_each = start_yfs(bench), share_of(HELD_LOCKS, bench)
    assert server.pid
    empty_bytes = resident_bytes(server.pid)
    holders = add_ballast(bench, server, bench.cleanup, 1, locks_each)
    return LadenServer(server.address, server.pid, holders, locks_each * len(holders), empty_bytes)


LADEN = replace(YFS, name=f"yfs, {HELD_LOCKS:,} locks held", start=start_laden)


def crowded() -> Service:
    """A server of its own, so that a crowd leaves no trace on any other trial."""
    return replace(YFS, start=lambda bench: start_yfs(bench, "127.0.0.1:0"))


def lock_memory(bench: Bench) -> Figures:
    """Releases the laden server's locks, so it comes after the rounds."""
    server = bench.server(LADEN)
    assert isinstance(server, LadenServer) and server.pid
    held = resident_bytes(server.pid) - server.empty_bytes
    release_ballast(server.holders)
    time.sleep(SETTLING_SECONDS * bench.scale)
    kept = resident_bytes(server.pid) - server.empty_bytes
    return {"held": held / server.locks, "kept": kept / server.locks}


def idle_cpu(bench: Bench) -> Figures:
    """A server that has just been busy, and still has a client with a lease."""
    Trial(Work("warming up"), YFS)(bench)
    server = bench.server(YFS)
    assert server.pid
    with running([bench.program("ballast"), server.address, 1, 1, FIRST_BALLAST_LOCK]) as holder:
        hear(holder)
        meter, started = CpuMeter(server.pid), time.monotonic()
        time.sleep(8 * bench.seconds)
        percent = 100 * meter.seconds() / (time.monotonic() - started)
        finish(holder)
    return {"percent": percent}


def tester_time(bench: Bench) -> Figures:
    def seconds(service: Service) -> float:
        command = [bench.built / "lock_tester", bench.server(service).address]
        started = time.monotonic()
        with running(command, env=loss(service.lossy)) as tester:
            finish(tester)
        return time.monotonic() - started

    return {"slowdown": seconds(LOSSY) / seconds(YFS)}


def command_time(bench: Bench) -> Figures:
    """`yfs lock` beside flock(1), in turn, so that a change in the machine falls on both."""
    address = bench.server(LOCAL).address + LOCAL.address_options
    # A copy, as `make install` makes. The kernel maps the file that a linker has just written more slowly.
    installed = bench.directory()
    for program in ("yfs", "lock_server"):
        shutil.copy(bench.built / program, installed)
    ours = [str(installed / "yfs"), "lock", "--server", address, "x", "true"]
    theirs = ["flock", str(bench.directory() / "x"), "true"]

    def seconds(command: list[str]) -> float:
        started = time.monotonic()
        subprocess.run(command, check=True)
        return time.monotonic() - started

    runs = [(seconds(ours), seconds(theirs)) for _ in range(max(3, round(1000 * bench.seconds)))]
    return {"speed": median(flock / yfs for yfs, flock in runs), "ms": 1000 * median(yfs for yfs, _ in runs)}
