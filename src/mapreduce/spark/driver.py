"""Runs a yfs MapReduce job on Spark: spark-submit THIS_FILE JOB OUTCOME.

Each task is a `yfs mr spark-task` process, whose status is checked. Spark shuffles pieces of map
outputs that are already combined and sorted, so no key or value is ever decoded here.
"""

from __future__ import annotations

import json
import os
import re
import secrets
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyspark import (
    Accumulator,
    AccumulatorParam,
    SparkConf,
    SparkContext,
    SparkFiles,
    TaskContext,
)

# Large enough to be cheap to shuffle, small enough for Spark to batch by the hundred.
PIECE_BYTES = 1 << 18
FAILURE_MARK = "yfs-mr-failure"

Piece = tuple[int, int, bytes]  # map task, offset in its output, bytes
Report = tuple[int, int, int]  # attempt, records, retries
Reports = dict[int, Report]
Failure = tuple[tuple[int, int, int], str]  # (task, last attempt, attempts), reason


class KeepOnePerTask(AccumulatorParam[dict[int, Any]]):
    """Spark may run a task again after it succeeded. Either result will do."""

    def zero(self, value: dict[int, Any]) -> dict[int, Any]:
        return {}

    def addInPlace(
        self, value1: dict[int, Any], value2: dict[int, Any]
    ) -> dict[int, Any]:
        value1.update(value2)
        return value1


def path_from(hexadecimal: str) -> Path:
    return Path(os.fsdecode(bytes.fromhex(hexadecimal)))


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Lies on the executor's own disk, in a folder that Spark cleans up."""
    with tempfile.TemporaryDirectory(dir=SparkFiles.getRootDirectory()) as folder:
        yield Path(folder).absolute()


def describe_exit(status: int) -> str:
    if status < 0:
        return f"was killed by signal {-status} ({signal.Signals(-status).name})"
    return f"exited with status {status}"


@dataclass
class Executor:
    """The part that runs on the cluster."""

    job: dict[str, Any]
    maps: int
    reduces: int
    reports: Accumulator[Reports]
    # Spark retries any task that raises, so one that cannot succeed says so here instead.
    fatal: Accumulator[dict[int, Failure]]

    def run(self, number: int, task: str, scratch: Path, result: Path | None) -> bool:
        """Without `result`, writes an output file for the coordinator to accept."""
        attempt = secrets.randbits(63)
        attempt_file = path_from(self.job["attempts_folder"]) / str(attempt)
        paths = [scratch, result or attempt_file, attempt_file]
        flags = [os.fsdecode(bytes.fromhex(flag)) for flag in self.job["flags"]]
        if self.job["plugin"]:
            flags.append("--app=" + os.path.abspath(SparkFiles.get("app.so")))
        yfs = os.path.abspath(SparkFiles.get("yfs"))
        status = subprocess.run(
            [yfs, "mr", "spark-task", *flags, *map(str, paths)],
            input=bytes.fromhex(task),
            stdout=sys.stderr,
            cwd=path_from(self.job["current_folder"]),
            check=False,
        ).returncode
        context = TaskContext.get()
        retries = context.attemptNumber() if context else 0
        records, failure = scratch / "records", scratch / "failure"
        which = (number, attempt, retries + 1)
        if (scratch / "fatal").exists():
            reason = (scratch / "fatal").read_text(encoding="utf-8")
            self.fatal.add({number: (which, reason)})
            return False
        # A plugin that calls exit(0) has not finished.
        if status != 0 or not records.exists():
            reason = f"its worker {describe_exit(status)}"
            if failure.exists():
                reason = failure.read_text(encoding="utf-8")
            raise RuntimeError(FAILURE_MARK + json.dumps([which, reason]))
        self.reports.add({number: (attempt, int(records.read_text()), retries)})
        return True

    def map_only(self, numbered: tuple[int, str]) -> None:
        with scratch_folder() as scratch:
            self.run(*numbered, scratch, None)

    def map(self, numbered: tuple[int, str]) -> Iterator[tuple[int, Piece]]:
        """Sends each partition its index entry and its segment."""
        number, task = numbered
        entry_bytes = self.job["index_entry_bytes"]
        with scratch_folder() as scratch:
            if not self.run(number, task, scratch, scratch / "result"):
                return
            with open(scratch / "result", "rb") as output:
                for partition in range(self.reduces):
                    place = output.seek(partition * entry_bytes)
                    entry = output.read(entry_bytes)
                    yield partition, (number, place, entry)
                    start, end = struct.unpack_from("<QQ", entry)
                    for place in range(output.seek(start), end, PIECE_BYTES):
                        piece = output.read(min(PIECE_BYTES, end - place))
                        yield partition, (number, place, piece)

    def reduce(
        self, partition: int, pieces: Iterable[tuple[int, Piece]]
    ) -> Iterable[None]:
        """Rebuilds each map output as a sparse file that holds this partition alone."""
        with scratch_folder() as scratch:
            for _, (number, place, piece) in pieces:
                descriptor = os.open(scratch / str(number), os.O_WRONLY | os.O_CREAT)
                with open(descriptor, "wb") as output:
                    output.seek(place)
                    output.write(piece)
            task = self.job["reduces"][partition]
            self.run(self.maps + partition, task, scratch, None)
        return []


@contextmanager
def cancelling_on(fatal: Accumulator[Any], spark: SparkContext) -> Iterator[None]:
    ended = threading.Event()

    def watch() -> None:
        while not ended.wait(0.05):
            if fatal.value:
                spark.cancelAllJobs()

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()


def run_job(
    spark: SparkContext, job: dict[str, Any], staging: Path, fatal: Accumulator[Any]
) -> list[Report]:
    yfs = path_from(job["yfs"])
    spark.addFile(str(shutil.copy(shutil.which(yfs) or yfs, staging / "yfs")))
    if job["plugin"]:
        spark.addFile(str(shutil.copy(path_from(job["plugin"]), staging / "app.so")))
    maps = list(enumerate(job.pop("maps")))
    reduces = len(job["reduces"])
    none: Reports = {}
    reports = spark.accumulator(none, KeepOnePerTask())
    executor = Executor(job, len(maps), reduces, reports, fatal)
    tasks = spark.parallelize(maps, max(len(maps), 1))
    if reduces:
        pieces = tasks.flatMap(executor.map).partitionBy(reduces, int)
        pieces.mapPartitionsWithIndex(executor.reduce).collect()
    else:
        tasks.foreach(executor.map_only)
    return [report for _, report in sorted(reports.value.items())]


def main(job_file: Path, outcome_file: Path) -> None:
    job = json.loads(job_file.read_text())
    # Until it is connected to Java, SparkConf does not see the user's own settings.
    SparkContext._ensure_initialized()
    settings = SparkConf().setAppName("yfs mr")
    settings.set("spark.task.maxFailures", str(job["attempts"]))
    # That a job gets no executors is a warning.
    settings.setIfMissing("spark.log.level", "WARN")
    outcome: tuple[list[Report], object]
    with SparkContext(conf=settings) as spark:
        none: dict[int, Failure] = {}
        fatal = spark.accumulator(none, KeepOnePerTask())
        try:
            with cancelling_on(fatal, spark):
                outcome = run_job(spark, job, job_file.parent, fatal), None
        except Exception as error:  # noqa: BLE001 - whatever it is, the user is told
            ours = re.search(FAILURE_MARK + r"(\[\[.*\])", str(error))
            if ours:
                outcome = [], json.loads(ours[1])
            else:
                outcome = [], (None, " ".join(str(error).splitlines()[:2]))
        if fatal.value:
            # A reduce task may have started, and failed for want of that map's output.
            outcome = [], fatal.value[min(fatal.value)]
    outcome_file.write_text(json.dumps(outcome))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
