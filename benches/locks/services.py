"""Builds the C programs, and starts each server on loopback when it is first needed."""

import os
import re
import shlex
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from processes import PATIENCE_SECONDS, Command, Failure, Process, hear, running

SOURCES = Path(__file__).resolve().parent / "c"
CHECKOUT = SOURCES.parents[2]
FLAGS = ["-O2", "-g", "-Wall", "-Wextra", "-Werror", "-pthread"]
POLL_MICROSECONDS = 100
WIRE_MICROSECONDS = 1000


@dataclass(frozen=True)
class Peer:
    """What a peer's driver needs installed."""

    name: str
    program: str
    library: str
    debian: str
    conda: str


PEERS = {
    "redis": Peer("Redis", "redis-server", "hiredis", "redis-server libhiredis-dev", "redis-server"),
    "postgres": Peer("PostgreSQL", "postgres", "libpq", "postgresql libpq-dev", "postgresql"),
    "etcd": Peer("etcd", "etcd", "libnghttp2", "etcd-server libnghttp2-dev", "etcd"),
}


@dataclass(frozen=True)
class Server:
    address: str
    pid: int | None
    # A peer listens on a Unix socket too.
    local_address: str = field(default="", kw_only=True)

    @property
    def port(self) -> str:
        return self.address.rpartition(":")[2]


@dataclass(frozen=True)
class Service:
    """A server, and the way its clients use it."""

    name: str
    driver: str
    start: Callable[["Bench"], Server]
    address_options: str = ""
    driver_option: int = 0
    lossy: bool = False
    # Reading the clock would slow the quickest pairs, so only those whose number fits this are timed.
    sample_mask: int = 0


@dataclass
class Bench:
    """One run's settings, and the servers and files that last until its end."""

    built: Path
    peers: Path | None
    lab_server: str | None
    seconds: float
    scale: float
    scratch: Path
    cleanup: ExitStack
    servers: dict[Callable[["Bench"], Server], Server] = field(default_factory=dict)

    def server(self, service: Service) -> Server:
        if service.start not in self.servers:
            self.servers[service.start] = service.start(self)
        return self.servers[service.start]

    def spawn(self, command: Command, **options: Any) -> Process:
        return self.cleanup.enter_context(running(command, **options))

    def directory(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def socket_directory(self) -> str:
        """The checkout's path may be too long for a socket."""
        return self.cleanup.enter_context(tempfile.TemporaryDirectory())

    def flags(self) -> list[str]:
        """Another checkout's build gets its own headers, since ours may call what its library lacks."""
        return [*FLAGS, f"-I{self.built / '../../include'}", f"-I{CHECKOUT / 'include'}"]

    def program(self, name: str) -> Path:
        """Compiles c/NAME.c, once."""
        path = self.scratch / name
        return path if path.exists() else self.link(path, SOURCES / f"{name}.c")

    def load_program(self, driver: str) -> Path:
        """The load, linked with c/DRIVER.c, .cc or .rs."""
        path, load = self.scratch / driver, SOURCES / "load.c"
        if path.exists():
            return path
        if (source := SOURCES / f"{driver}.rs").exists():
            library = self.scratch / "librust_driver.so"
            crate = ["--extern", f"yfs={self.built / 'libyfs.rlib'}", "-L", self.built / "deps"]
            output(
                ["rustc", "-O", "--edition", "2024", "--crate-type", "cdylib", *crate, "-o", library, source]
            )
            return self.link(path, load, library)
        if (source := SOURCES / f"{driver}.cc").exists():
            compiled = path.with_suffix(".o")
            output(
                [
                    *shlex.split(os.environ.get("CXX", "c++")),
                    "-std=c++17",
                    *self.flags(),
                    "-c",
                    "-o",
                    compiled,
                    source,
                ]
            )
            return self.link(path, load, compiled, "-lstdc++")
        flags = output(["pkg-config", "--cflags", "--libs", PEERS[driver].library]) if driver in PEERS else ""
        return self.link(path, load, SOURCES / f"{driver}.c", *shlex.split(flags))

    def link(self, path: Path, *inputs: object) -> Path:
        compiler = [*shlex.split(os.environ.get("CC", "cc")), "-std=gnu11", "-D_GNU_SOURCE", *self.flags()]
        output(
            [*compiler, "-o", path, *inputs, f"-L{self.built}", f"-Wl,-rpath,{self.built}", "-lyfs", "-lm"]
        )
        return path

    def find(self, program: str) -> str | None:
        debian_postgres = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
        places = [self.peers, *os.get_exec_path(), *debian_postgres]
        return shutil.which(program, path=os.pathsep.join(str(place) for place in places if place))

    def has(self, peer: Peer) -> bool:
        found = self.find(peer.program) and shutil.which("pkg-config")
        return (
            bool(found)
            and subprocess.run(["pkg-config", "--exists", peer.library], check=False).returncode == 0
        )

    def version(self, peer: Peer) -> str:
        return str(re.findall(r"\d+(?:\.\d+)+", output([self.find(peer.program), "--version"]))[0])


def output(command: Command) -> str:
    return subprocess.run(
        [str(word) for word in command], check=True, text=True, stdout=subprocess.PIPE
    ).stdout


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def start_peer(bench: Bench, command: Command, port: int, ready: str, **options: Any) -> Server:
    """Waits until the peer's log says that it is ready."""
    log = bench.directory() / "log"
    with log.open("w") as file:
        process = bench.spawn(command, stdout=file, stderr=file, **options)
    deadline = time.monotonic() + PATIENCE_SECONDS
    while ready not in (said := log.read_text(errors="replace")).lower():
        if process.poll() is not None or time.monotonic() > deadline:
            raise Failure(f"{command[0]} did not start:\n{said}")
        time.sleep(0.02)
    return Server(str(port), process.pid)


def start_redis(bench: Bench) -> Server:
    port, path = free_port(), f"{bench.socket_directory()}/redis"
    command = [bench.find("redis-server"), "--bind", "127.0.0.1", "--port", port, "--save", ""]
    command += ["--unixsocket", path]
    server = start_peer(bench, command, port, "ready to accept connections", cwd=bench.directory())
    return replace(server, local_address=path)


def start_postgres(bench: Bench) -> Server:
    # PostgreSQL refuses to run as root, and another user may be unable to enter the checkout.
    data = bench.cleanup.enter_context(tempfile.TemporaryDirectory())
    options: dict[str, Any] = {"cwd": data}
    if os.geteuid() == 0:
        shutil.chown(data, "nobody")
        options["user"] = "nobody"
    postgres, port = Path(str(bench.find("postgres"))).resolve(), free_port()
    initdb = [
        str(postgres.with_name("initdb")),
        "--no-sync",
        "--no-locale",
        "-A",
        "trust",
        "-U",
        "bench",
        data,
    ]
    subprocess.run(initdb, check=True, stdout=subprocess.DEVNULL, **options)
    command = [postgres, "-D", data, "-h", "127.0.0.1", "-p", port, "-k", data]
    server = start_peer(bench, command, port, "ready to accept connections", **options)
    return replace(server, local_address=f"{data}:{port}")


def start_etcd(bench: Bench) -> Server:
    port = free_port()
    clients, members = f"http://127.0.0.1:{port}", f"http://127.0.0.1:{free_port()}"
    command = [bench.find("etcd"), "--data-dir", bench.directory(), "--initial-cluster", f"default={members}"]
    command += ["--listen-client-urls", clients, "--advertise-client-urls", clients]
    command += ["--listen-peer-urls", members, "--initial-advertise-peer-urls", members]
    return start_peer(bench, command, port, "ready to serve client requests")


def start_ours(bench: Bench, command: Command, **options: Any) -> Server:
    """Our own servers print a line that ends with their address."""
    process = bench.spawn(command, **options)
    return Server(hear(process).rpartition("listening on ")[2], process.pid)


def loss(lossy: bool) -> dict[str, str]:
    return {"RPC_LOSSY": "5"} if lossy else {}


def start_yfs(bench: Bench, address: str = "127.0.0.1:0", *flags: object, lossy: bool = False) -> Server:
    return start_ours(
        bench, [bench.built / "lock_server", address, "--log-level", "error", *flags], env=loss(lossy)
    )


def start_yfs_on_unix_socket(bench: Bench) -> Server:
    return start_yfs(bench, f"unix:{bench.socket_directory()}/locks")


def start_yfs_on_etcd(bench: Bench) -> Server:
    return start_yfs(bench, "127.0.0.1:0", "--etcd", f"http://127.0.0.1:{bench.server(ETCD).address}")


def echo(name: str, poll: int) -> Service:
    return Service(
        name, "echo", lambda bench: start_ours(bench, [bench.program("echo_server"), poll]), "", poll
    )


def start_rpc(bench: Bench) -> Server:
    return start_ours(bench, [bench.program("rpc_server"), "127.0.0.1:0"])


def start_rpc_on_unix_socket(bench: Bench) -> Server:
    return start_ours(bench, [bench.program("rpc_server"), f"unix:{bench.socket_directory()}/rpc"])


def with_option(service: Service, option: str) -> Service:
    options = service.address_options + ("&" if service.address_options else "?") + option
    return replace(service, name=f"{service.name}, `{option}`", address_options=options)


def on_unix_socket(peer: Service) -> Service:
    def start(bench: Bench) -> Server:
        server = bench.server(peer)
        return Server(server.local_address, server.pid)

    return replace(peer, start=start)


@cache
def distant(service: Service) -> Service:
    """The same server, behind a relay that delays every byte."""

    def start(bench: Bench) -> Server:
        server = bench.server(service)
        relay = start_ours(bench, [bench.program("relay"), server.port, WIRE_MICROSECONDS])
        return Server(relay.address, server.pid)

    return replace(service, start=start)


YFS = Service("yfs", "yfs", start_yfs)
ASYNC = with_option(YFS, "release=async")
CACHING = replace(with_option(YFS, "cache=on"), sample_mask=1023)
SLEEPING = Service(
    "yfs, `poll=off`", "yfs", lambda bench: start_yfs(bench, "127.0.0.1:0?poll=off"), "?poll=off"
)
STATEFUL = Service(
    "yfs, `--state`", "yfs", lambda bench: start_yfs(bench, "127.0.0.1:0", "--state", bench.directory())
)
ON_ETCD = Service("yfs, `--etcd`", "yfs", start_yfs_on_etcd)
UNIX = Service("yfs, `unix:`", "yfs", start_yfs_on_unix_socket, sample_mask=63)
# Its clients start the server, which leaves soon after them.
LOCAL = Service(
    "yfs, `local:`",
    "yfs",
    lambda bench: Server(f"local:{bench.directory()}", None),
    "?idle=1s",
    sample_mask=63,
)
LOCAL_TOKENS = replace(LOCAL, name="yfs, `local:`, reading each token", driver_option=1)
LOCAL_SHARED = replace(LOCAL, driver_option=2)
LANGUAGES = [
    replace(LOCAL, name="yfs, `local:`, a C++ `yfs::mutex`", driver="cpp"),
    replace(LOCAL, name="yfs, `local:`, a C++ `yfs::grant`", driver="cpp", driver_option=1),
    replace(LOCAL, name="yfs, `local:`, a Rust guard", driver="rust"),
    replace(LOCAL, name="yfs, `local:`, the lab's `lock_client`", driver="lab"),
]
UNIX_CACHING = replace(with_option(UNIX, "cache=on"), sample_mask=1023)
FLOCK = Service("flock(2)", "flock", lambda bench: Server(str(bench.directory()), None), sample_mask=63)
SHARED_FLOCK = replace(FLOCK, driver_option=1)
PASSING_FLOCK = replace(FLOCK, name="flock(2), making and removing each file", driver_option=2)
LOSSY = Service("yfs, 5% loss", "yfs", lambda bench: start_yfs(bench, lossy=True), lossy=True)
LAB = Service("the given server", "yfs", lambda bench: Server(str(bench.lab_server), None))
REDIS = Service("Redis", "redis", start_redis)
PATIENT_REDIS = Service("Redis, retrying every 1 ms", "redis", start_redis, driver_option=1)
HASTY_REDIS = Service("Redis, release not awaited", "redis", start_redis, driver_option=2)
BATCHING_REDIS = Service("Redis, release kept for the next acquire", "redis", start_redis, driver_option=3)
POSTGRES = Service("PostgreSQL", "postgres", start_postgres)
ETCD = Service("etcd", "etcd", start_etcd)
SLEEPING_ECHO = echo("sleeping echo", 0)
POLLING_ECHO = echo("polling echo", POLL_MICROSECONDS)
EMPTY_CALL = Service("`rpcc_call`, 0 bytes", "rpc", start_rpc)
LARGE_CALL = Service("`rpcc_call`, 1 MB", "rpc", start_rpc, driver_option=1_000_000)
UNIX_EMPTY_CALL = replace(EMPTY_CALL, start=start_rpc_on_unix_socket)
UNIX_LARGE_CALL = replace(LARGE_CALL, start=start_rpc_on_unix_socket)
UNIX_REDIS, UNIX_PATIENT_REDIS, UNIX_POSTGRES = map(on_unix_socket, (REDIS, PATIENT_REDIS, POSTGRES))


def is_peer(service: Service) -> bool:
    """The batching client is none: its lock stays taken until it asks for another."""
    return service.driver in (*PEERS, "flock") and service != BATCHING_REDIS


def takes_our_locks(service: Service) -> bool:
    return service.name.startswith("yfs")


def awaits_release(service: Service) -> bool:
    return service.name != HASTY_REDIS.name
