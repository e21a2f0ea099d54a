"""Acquire-and-release pairs per second from Python, beside filelock and redis-py's lock.

It needs yfs-lock, filelock, redis and the program redis-server. Each round runs every row once, so that
a change in the machine's load falls on all of them.
"""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from typing import Any

import filelock
import redis
import yfs_lock

PEERS: dict[str, Callable[[], Any]] = {
    "filelock": lambda: filelock.FileLock("peer.lock"),
    "redis-py, Unix socket": lambda: redis.Redis(unix_socket_path="redis.sock").lock("a", timeout=10),
}
OURS: dict[str, Callable[[], Any]] = {
    "`Client`": lambda: yfs_lock.Client("local:locks").lock("a"),
    "`Client`, `release=async`": lambda: yfs_lock.Client("local:locks?release=async").lock("a"),
    "`Client`, `cache=on`": lambda: yfs_lock.Client("local:locks?cache=on").lock("a"),
    "`FileLock`": lambda: yfs_lock.FileLock("our.lock"),
}


def work(row: str, seconds: float, start: Any, total: Any, results: Any) -> None:
    lock = {**PEERS, **OURS}[row]()
    with lock:
        pass
    start.wait()
    count, end = 0, time.monotonic() + seconds
    while time.monotonic() < end:
        with lock:
            total.value += 1
        count += 1
    results.put(count)


def measure(row: str, processes: int, seconds: float) -> tuple[float, float]:
    """The rate, and the share of it that the least served process had."""
    context = multiprocessing.get_context("fork")
    start, total, results = context.Barrier(processes), context.RawValue("q"), context.Queue()
    arguments = (row, seconds, start, total, results)
    workers = [context.Process(target=work, args=arguments, daemon=True) for _ in range(processes)]
    for worker in workers:
        worker.start()
    counts = [results.get(timeout=seconds + 60) for _ in workers]
    for worker in workers:
        worker.join()
    if total.value != sum(counts):
        raise SystemExit(f"{row} did not exclude: {sum(counts)} pairs counted up to {total.value}")
    return sum(counts) / seconds, min(counts) / sum(counts)


def first_lock(folder: str) -> float:
    began = time.perf_counter()
    with yfs_lock.Client(f"local:{folder}").lock("a"):
        return time.perf_counter() - began


def report(rounds: int, seconds: float) -> None:
    cells = [(row, processes) for processes in (1, 8) for row in [*PEERS, *OURS]]
    runs = [{cell: measure(*cell, seconds) for cell in cells} for _ in range(rounds)]
    print("| | alone | | 8 processes, one lock | | least share of the 8 |\n|---|--:|--:|--:|--:|--:|")
    for row in [*PEERS, *OURS]:
        line = f"| {row} |"
        for processes in (1, 8):
            rates = [run[row, processes][0] for run in runs]
            bests = [max(run[peer, processes][0] for peer in PEERS) for run in runs]
            ratio = statistics.median(rate / best for rate, best in zip(rates, bests, strict=True))
            line += f" {round(statistics.median(rates), -2):,.0f} | {ratio:.1f}× |"
        print(f"{line} {statistics.median(run[row, 8][1] for run in runs):.1%} |")
    first = statistics.median(first_lock(f"first-{number}") for number in range(rounds))
    print(f"\nA first lock in a new folder: {first * 1000:.0f} ms.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        command = ["redis-server", "--port", "0", "--unixsocket", "redis.sock", "--save", ""]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
            try:
                while not os.path.exists("redis.sock"):
                    if server.poll() is not None:
                        raise SystemExit("redis-server did not start")
                    time.sleep(0.01)
                report(options.rounds, options.seconds)
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
