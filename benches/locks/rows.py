"""What is measured, and what it is held to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

import services as s
from trials import (
    CROWD_CLIENTS,
    LADEN,
    Figures,
    Probe,
    Trial,
    Work,
    busy_cores,
    crowd,
    crowded,
    idle_cpu,
    lock_memory,
    pinned,
    tester_time,
)

# Each probe's figures, round by round.
Results = dict[Probe, list[Figures]]


@dataclass(frozen=True)
class Target:
    """A figure, divided by the best of the same figure among `against` if there are any."""

    name: str
    probe: Probe
    against: Sequence[Probe] = ()
    figure: str = "rate"
    at_least: float | None = None
    at_most: float | None = None

    def value(self, results: Results) -> float | None:
        """None if there is nothing to compare with."""
        own, *rivals = (
            [figures[self.figure] for figures in results[probe]]
            for probe in (self.probe, *self.against)
            if probe in results
        )
        if not self.against:
            return median(own)
        # Within each round, since the machine's speed drifts between them.
        ratios = [mine / theirs for mine, theirs in zip(own, max(rivals, key=median, default=[])) if theirs]
        return median(ratios) if ratios else None


@dataclass(frozen=True)
class Row:
    targets: Sequence[Target] = ()
    also: Sequence[Probe] = ()

    def probes(self) -> list[Probe]:
        return [*(probe for target in self.targets for probe in (target.probe, *target.against)), *self.also]


SINGLE = Work("1 client")
SPREAD = Work("16 clients, a lock each", processes=16)
CONTENDED = Work("16 clients, one lock", processes=16, one_lock=True)
CROWD = replace(SPREAD, name=f"16 busy clients, {CROWD_CLIENTS:,} idle", setting=partial(crowd, locks_each=0))
HOLDERS = replace(
    SPREAD, name=f"16 busy clients, {CROWD_CLIENTS:,} holding", setting=partial(crowd, locks_each=1)
)
THREADS = Work("64 threads on one client, a lock each", threads=64)
ONE_CORE = Work("1 client, all on one core", setting=pinned)
ONE_CORE_SPREAD = replace(SPREAD, name="16 clients, all on one core", setting=pinned)
BUSY = Work("1 client, every core busy", setting=busy_cores)
BUSY_SPREAD = replace(SPREAD, name="16 clients, every core busy", setting=busy_cores)
CALLS = Work("1 client, single calls to a C handler")
CHARTED = (SINGLE, SPREAD, CONTENDED)


def trials(work: Work, *services: s.Service) -> list[Probe]:
    return [Trial(work, service) for service in services]


def versus(work: Work, name: str, rivals: Sequence[s.Service], at_least: float) -> Target:
    return Target(
        f"{work.name}: against {name}", Trial(work, s.YFS), trials(work, *rivals), at_least=at_least
    )


def polling_pays(work: Work) -> Target:
    return versus(work, "`poll=off`", [s.SLEEPING], 1)


def crowd_targets(work: Work) -> list[Target]:
    trial = Trial(work, crowded())
    return [
        Target(f"{work.name}: against 16 alone", trial, trials(SPREAD, s.YFS), at_least=0.9),
        Target(f"{work.name}: the server's MiB", trial, figure="server_mib", at_most=100),
    ]


PEERS = (s.REDIS, s.POSTGRES, s.ETCD)
PLAIN, CACHED = Trial(SINGLE, s.YFS), Trial(SINGLE, s.CACHING)

ROWS = {
    "single": Row(
        [
            versus(SINGLE, "the best peer", PEERS, 4),
            versus(SINGLE, "the polling echo", [s.POLLING_ECHO], 0.7),
            versus(SINGLE, "the sleeping echo", [s.SLEEPING_ECHO], 3.5),
        ],
        trials(SINGLE, s.LAB),
    ),
    "spread": Row([versus(SPREAD, "the best peer", PEERS, 1.4)], trials(SPREAD, s.POLLING_ECHO, s.LAB)),
    "contended": Row(
        [
            versus(CONTENDED, "the best peer", [s.PATIENT_REDIS, *PEERS], 2),
            Target(
                f"{CONTENDED.name}: slowest against fastest",
                Trial(CONTENDED, s.YFS),
                (),
                "share",
                at_least=0.9,
            ),
        ],
        trials(CONTENDED, s.LAB),
    ),
    "cache": Row(
        [
            Target("`cache=on`: against the best peer", CACHED, trials(SINGLE, *PEERS), at_least=1000),
            Target("`cache=on`: nanoseconds a pair", CACHED, figure="nanoseconds", at_most=100),
        ]
    ),
    "state": Row([Target("`--state`: against without", Trial(SINGLE, s.STATEFUL), [PLAIN], at_least=0.95)]),
    "etcd": Row([Target("`--etcd`: against without", Trial(SINGLE, s.ON_ETCD), [PLAIN], at_least=0.9)]),
    "crowd": Row([*crowd_targets(CROWD), *crowd_targets(HOLDERS)]),
    "million": Row(
        [
            Target("A million locks held: against none", Trial(SINGLE, LADEN), [PLAIN], at_least=0.8),
            Target(
                "A million locks held: the server's bytes a lock", lock_memory, figure="held", at_most=150
            ),
            Target("The same once they are released", lock_memory, figure="kept", at_most=15),
        ]
    ),
    "one-core": Row(
        [polling_pays(ONE_CORE), polling_pays(ONE_CORE_SPREAD)],
        trials(ONE_CORE, s.REDIS, s.POSTGRES, s.SLEEPING_ECHO),
    ),
    "busy": Row([polling_pays(BUSY), polling_pays(BUSY_SPREAD)]),
    "poll-off": Row(also=[Trial(work, service) for work in CHARTED for service in (s.YFS, s.SLEEPING)]),
    "unix": Row(also=trials(SINGLE, s.YFS, s.UNIX)),
    "threads": Row(also=trials(THREADS, s.YFS)),
    "rpc": Row(also=trials(CALLS, s.EMPTY_CALL, s.LARGE_CALL)),
    "loss": Row(
        [
            Target(
                "`lock_tester`: time at 5% loss against clean", tester_time, figure="slowdown", at_most=1.25
            )
        ],
        trials(SINGLE, s.YFS, s.LOSSY),
    ),
    "idle": Row([Target("An idle server: percent of a core", idle_cpu, figure="percent", at_most=0.1)]),
}
