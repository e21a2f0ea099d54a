"""Reports the longest that a bystander's renewal waits while a server is taken to each of its limits."""

import argparse
import math
import resource
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import report
from loads import LOADS, Load
from processes import Failure
from services import CHECKOUT, Bench
from stage import Stage


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("loads", nargs="*", metavar="LOAD", help=f"any of {', '.join(LOADS)}; all by default")
    add("--scale", type=float, default=1, help="shrink the loads by this factor, for a quick try")
    add("--built", type=Path, metavar="DIR", default=CHECKOUT / "target/release", help="where make left yfs")
    arguments = parser.parse_args()
    if unknown := [load for load in arguments.loads if load not in LOADS]:
        parser.error(f"there is no load {unknown[0]!r}; the loads are {', '.join(LOADS)}")
    if not 0 < arguments.scale <= 1:
        parser.error("--scale must be above 0 and at most 1")
    if not (arguments.built / "lock_server").exists():
        parser.error(f"{arguments.built} has no lock_server; run make first")
    return arguments


def perform(bench: Bench, load: Load, count: int) -> Stage:
    with ExitStack() as cleanup:
        stage = Stage(bench, cleanup)
        load.run(stage, count)
        stage.finish()
        return stage


def measure(bench: Bench, load: Load) -> list[str]:
    count = math.ceil(load.count * bench.scale)
    tenth, whole = perform(bench, load, math.ceil(count / 10)), perform(bench, load, count)
    longest_wait = max(tenth.longest_wait, whole.longest_wait)
    figures = (1000 * longest_wait, whole.cpu_seconds, whole.cpu_seconds / tenth.cpu_seconds)
    line = [f"{count:,} {load.description}", *map(report.number, figures)]
    print(" | ".join(line), file=sys.stderr)
    return line


def main() -> None:
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
    built = arguments.built.resolve()
    try:
        with ExitStack() as cleanup:
            scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="bench-", dir=built)))
            bench = Bench(built, None, None, 0, arguments.scale, scratch, cleanup)
            lines = [measure(bench, LOADS[name]) for name in arguments.loads or LOADS]
    except (Failure, OSError, subprocess.SubprocessError) as error:
        sys.exit(f"bench: {error}")
    except KeyboardInterrupt:
        sys.exit("bench: interrupted")
    print(report.table([["Load", "Longest wait, ms", "Server CPU, s", "CPU against a tenth"], *lines], 1))


if __name__ == "__main__":
    main()
