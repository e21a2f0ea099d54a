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
    light_crowd,
    local_memory,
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
LOCAL, LOCAL_SPREAD, LOCAL_CONTENDED = (
    replace(work, name=f"One host, {work.name}") for work in (SINGLE, SPREAD, CONTENDED)
)
WIRE = Work("A 1 ms wire, 1 client")
CROWD = replace(SPREAD, name=f"16 busy clients, {CROWD_CLIENTS:,} idle", setting=partial(crowd, locks_each=0))
HOLDERS = replace(
    SPREAD, name=f"16 busy clients, {CROWD_CLIENTS:,} holding", setting=partial(crowd, locks_each=1)
)
LIGHT_HOLDERS = replace(SPREAD, name=f"{HOLDERS.name} from one thread", setting=light_crowd)
THREADS = Work("64 threads, a lock each", threads=64)
CACHED_THREADS = Work("16 threads, a lock each", threads=16)
ONE_CORE = Work("1 client, all on one core", setting=pinned)
ONE_CORE_SPREAD = replace(SPREAD, name="16 clients, all on one core", setting=pinned)
BUSY = Work("1 client, every core busy", setting=busy_cores)
BUSY_SPREAD = replace(SPREAD, name="16 clients, every core busy", setting=busy_cores)
CALLS = Work("1 client, single calls to a C handler")
LOCAL_CALLS = Work("One host, single calls to a C handler")
CHARTED = (SINGLE, SPREAD, CONTENDED)


def trials(work: Work, *services: s.Service) -> list[Probe]:
    return [Trial(work, service) for service in services]


def versus(work: Work, name: str, rivals: Sequence[s.Service], ours: s.Service = s.YFS) -> Headline:
    manner = ours.name.removeprefix("yfs").removeprefix(", ")
    subject = f"{work.name}, {manner}" if manner else work.name
    return Headline(f"{subject}: against {name}", Trial(work, ours), trials(work, *rivals))


def polling_pays(work: Work) -> Headline:
    return versus(work, "`poll=off`", [s.SLEEPING])


def shm_pays(work: Work, ours: s.Service) -> Headline:
    return versus(work, "`shm=off`", [s.with_option(ours, "shm=off")], ours)


def crowd_headlines(work: Work) -> list[Headline]:
    trial = Trial(work, crowded())
    return [
        Headline(f"{work.name}: against 16 alone", trial, trials(SPREAD, s.YFS)),
        Headline(f"{work.name}: the server's MiB", trial, figure="server_mib"),
    ]


# Those that wait for a release, as yfs does by default.
PEERS = (s.REDIS, s.POSTGRES, s.ETCD)
LOCAL_SERVERS = (s.UNIX_REDIS, s.UNIX_PATIENT_REDIS, s.UNIX_POSTGRES)
FAR_YFS, FAR_ASYNC, FAR_REDIS, FAR_HASTY_REDIS, FAR_POSTGRES = map(
    s.distant, (s.YFS, s.ASYNC, s.REDIS, s.HASTY_REDIS, s.POSTGRES)
)
PLAIN, CACHED = Trial(SINGLE, s.YFS), Trial(SINGLE, s.CACHING)
HASTY = "Redis not awaiting its release"
LOCAL_CROWD = f"{CROWD_CLIENTS:,} clients of `unix:` holding"

ROWS = {
    "unix": Row(
        [
            versus(LOCAL, "flock(2)", [s.FLOCK], s.UNIX),
            versus(LOCAL, "flock(2)", [s.FLOCK], s.UNIX_ASYNC),
        ],
        trials(LOCAL, s.UNIX_CACHING, s.UNIX_REDIS),
    ),
    "unix-spread": Row([versus(LOCAL_SPREAD, "flock(2)", [s.FLOCK], s.UNIX_ASYNC)]),
    "unix-contended": Row(
        [versus(LOCAL_CONTENDED, "Redis or PostgreSQL", LOCAL_SERVERS, s.UNIX)],
        trials(LOCAL_CONTENDED, s.UNIX_ASYNC, s.FLOCK),
    ),
    "shm": Row(
        [
            shm_pays(LOCAL, s.UNIX),
            shm_pays(LOCAL_CALLS, s.UNIX_EMPTY_CALL),
            shm_pays(LOCAL_CALLS, s.UNIX_LARGE_CALL),
        ]
    ),
    "unix-memory": Row(
        [
            Headline(f"{LOCAL_CROWD}: the server's MiB", local_memory, figure="server_mib"),
            Headline(f"{LOCAL_CROWD}: their own MiB", local_memory, figure="clients_mib"),
        ]
    ),
    "single": Row(
        [
            versus(SINGLE, "the best peer that waits", PEERS),
            versus(SINGLE, HASTY, [s.HASTY_REDIS], s.ASYNC),
            versus(SINGLE, "the polling echo", [s.POLLING_ECHO]),
            versus(SINGLE, "the sleeping echo", [s.SLEEPING_ECHO]),
        ],
        trials(SINGLE, s.LAB),
    ),
    "spread": Row(
        [
            versus(SPREAD, "the best peer that waits", PEERS),
            versus(SPREAD, HASTY, [s.HASTY_REDIS], s.ASYNC),
        ],
        trials(SPREAD, s.BATCHING_REDIS, s.POLLING_ECHO, s.LAB),
    ),
    "contended": Row(
        [
            versus(CONTENDED, "the best peer", [s.PATIENT_REDIS, *PEERS]),
            Headline(f"{CONTENDED.name}: slowest against fastest", Trial(CONTENDED, s.YFS), (), "share"),
        ],
        trials(CONTENDED, s.LAB),
    ),
    "threads": Row([versus(THREADS, "Redis with a connection each", [s.REDIS])], trials(THREADS, s.HASTY_REDIS)),
    "wire": Row(
        [
            versus(WIRE, "Redis", [FAR_REDIS], FAR_ASYNC),
            versus(WIRE, HASTY, [FAR_HASTY_REDIS], FAR_ASYNC),
        ],
        trials(WIRE, FAR_YFS, FAR_POSTGRES),
    ),
    "cache": Row(
        [
            Headline("`cache=on`: nanoseconds a pair", CACHED, figure="nanoseconds"),
            Headline("`cache=on`: 16 threads against one", Trial(CACHED_THREADS, s.CACHING), [CACHED]),
        ]
    ),
    "state": Row([Headline("`--state`: against without", Trial(SINGLE, s.STATEFUL), [PLAIN])]),
    "etcd": Row([Headline("`--etcd`: against without", Trial(SINGLE, s.ON_ETCD), [PLAIN])]),
    "light-crowd": Row(crowd_headlines(LIGHT_HOLDERS)),
    "crowd": Row([*crowd_headlines(CROWD), *crowd_headlines(HOLDERS)]),
    "million": Row(
        [
            Headline("A million locks held: against none", Trial(SINGLE, LADEN), [PLAIN]),
            Headline("A million locks held: the server's bytes a lock", lock_memory, figure="held"),
            Headline("The same once they are released", lock_memory, figure="kept"),
        ]
    ),
    "one-core": Row(
        [
            versus(ONE_CORE, "Redis", [s.REDIS], s.ASYNC),
            polling_pays(ONE_CORE),
            polling_pays(ONE_CORE_SPREAD),
        ],
        trials(ONE_CORE, s.HASTY_REDIS, s.POSTGRES, s.SLEEPING_ECHO),
    ),
    "busy": Row([polling_pays(BUSY), polling_pays(BUSY_SPREAD)]),
    "poll-off": Row(also=[Trial(work, service) for work in CHARTED for service in (s.YFS, s.SLEEPING)]),
    "rpc": Row(also=trials(CALLS, s.EMPTY_CALL, s.LARGE_CALL)),
    "loss": Row(
        [Headline("`lock_tester`: time at 5% loss against clean", tester_time, figure="slowdown")],
        trials(SINGLE, s.YFS, s.LOSSY),
    ),
    "idle": Row([Headline("An idle server: percent of a core", idle_cpu, figure="percent")]),
}

# The README's lines. Each is against the fastest peer that did the same work.
SUMMARY = {
    "One host, `unix:`": [
        Trial(LOCAL, s.UNIX),
        Trial(LOCAL, s.UNIX_ASYNC),
        Trial(LOCAL, s.UNIX_CACHING),
        Trial(LOCAL_SPREAD, s.UNIX_ASYNC),
        Trial(LOCAL_CONTENDED, s.UNIX),
    ],
    "Loopback TCP": [
        PLAIN,
        Trial(SINGLE, s.ASYNC),
        Trial(SPREAD, s.YFS),
        Trial(SPREAD, s.ASYNC),
        Trial(CONTENDED, s.YFS),
        Trial(THREADS, s.YFS),
        Trial(ONE_CORE, s.ASYNC),
    ],
    "A 1 ms wire": [Trial(WIRE, FAR_YFS), Trial(WIRE, FAR_ASYNC)],
}
