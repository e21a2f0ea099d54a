"""What is measured, and what it is compared with."""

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
class Headline:
    """A figure, divided by the best of the same figure among `against` if there are any."""

    name: str
    probe: Probe
    against: Sequence[Probe] = ()
    figure: str = "rate"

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
    headlines: Sequence[Headline] = ()
    also: Sequence[Probe] = ()

    def probes(self) -> list[Probe]:
        return [
            *(probe for headline in self.headlines for probe in (headline.probe, *headline.against)),
            *self.also,
        ]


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


def versus(work: Work, name: str, rivals: Sequence[s.Service]) -> Headline:
    return Headline(f"{work.name}: against {name}", Trial(work, s.YFS), trials(work, *rivals))


def polling_pays(work: Work) -> Headline:
    return versus(work, "`poll=off`", [s.SLEEPING])


def crowd_headlines(work: Work) -> list[Headline]:
    trial = Trial(work, crowded())
    return [
        Headline(f"{work.name}: against 16 alone", trial, trials(SPREAD, s.YFS)),
        Headline(f"{work.name}: the server's MiB", trial, figure="server_mib"),
    ]


PEERS = (s.REDIS, s.POSTGRES, s.ETCD)
PLAIN, CACHED = Trial(SINGLE, s.YFS), Trial(SINGLE, s.CACHING)

ROWS = {
    "single": Row(
        [
            versus(SINGLE, "the best peer", PEERS),
            versus(SINGLE, "the polling echo", [s.POLLING_ECHO]),
            versus(SINGLE, "the sleeping echo", [s.SLEEPING_ECHO]),
        ],
        trials(SINGLE, s.LAB),
    ),
    "spread": Row([versus(SPREAD, "the best peer", PEERS)], trials(SPREAD, s.POLLING_ECHO, s.LAB)),
    "contended": Row(
        [
            versus(CONTENDED, "the best peer", [s.PATIENT_REDIS, *PEERS]),
            Headline(f"{CONTENDED.name}: slowest against fastest", Trial(CONTENDED, s.YFS), (), "share"),
        ],
        trials(CONTENDED, s.LAB),
    ),
    "cache": Row(
        [
            Headline("`cache=on`: against the best peer", CACHED, trials(SINGLE, *PEERS)),
            Headline("`cache=on`: nanoseconds a pair", CACHED, figure="nanoseconds"),
        ]
    ),
    "state": Row([Headline("`--state`: against without", Trial(SINGLE, s.STATEFUL), [PLAIN])]),
    "etcd": Row([Headline("`--etcd`: against without", Trial(SINGLE, s.ON_ETCD), [PLAIN])]),
    "crowd": Row([*crowd_headlines(CROWD), *crowd_headlines(HOLDERS)]),
    "million": Row(
        [
            Headline("A million locks held: against none", Trial(SINGLE, LADEN), [PLAIN]),
            Headline("A million locks held: the server's bytes a lock", lock_memory, figure="held"),
            Headline("The same once they are released", lock_memory, figure="kept"),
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
        [Headline("`lock_tester`: time at 5% loss against clean", tester_time, figure="slowdown")],
        trials(SINGLE, s.YFS, s.LOSSY),
    ),
    "idle": Row([Headline("An idle server: percent of a core", idle_cpu, figure="percent")]),
}
