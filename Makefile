# A thin layer over cargo: it adds the soname link, the C programs and installation.

CARGO ?= cargo
# Cargo features: FEATURES adds to the default ones, and ONLY takes their place.
FEATURES ?=
ONLY ?=
CFLAGS ?= -O2 -g
PREFIX ?= /usr/local
BINDIR ?= $(PREFIX)/bin
LIBDIR ?= $(PREFIX)/lib
INCLUDEDIR ?= $(PREFIX)/include
DATADIR ?= $(PREFIX)/share

comma := ,
NAMED_FEATURES = $(strip $(subst $(comma), ,$(ONLY) $(FEATURES)))
CARGO_FLAGS = --locked $(if $(ONLY),--no-default-features) $(if $(NAMED_FEATURES),--features "$(NAMED_FEATURES)")
# $(call with,FEATURE,TEXT) is TEXT if that default feature is on.
with = $(if $(if $(ONLY),$(filter $(1),$(NAMED_FEATURES)),on),$(2))

# Without the programs, size comes first. Cargo then needs to make no rlib, which would turn LTO off.
PROFILE ?= $(or $(call with,cli,release),small)
CARGO_BUILD = $(or $(call with,cli,build),rustc --lib --crate-type cdylib --crate-type staticlib)
# Frame pointers save more in the tables for unwinding than they cost in code.
RUSTC_FLAGS = $(if $(call with,cli,on),,-- -C force-frame-pointers=yes)

TARGET_DIR := $(or $(CARGO_TARGET_DIR),target)
OUT := $(TARGET_DIR)/$(patsubst dev,debug,$(PROFILE))
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
C_FLAGS := -Wall -Wextra -Iinclude $(CPPFLAGS) $(CFLAGS) $(LDFLAGS)
MRAPPS := $(patsubst %.c,$(OUT)/%.so,$(wildcard mrapps/*.c))
PYTHON_SOURCE = $(shell find benches examples python/backend.py python/yfs_lock src -name '*.py')

# What Rust's standard library needs. nodelete is for a plugin that holds the static library.
# That library is one object, so only gc-sections leaves out the server of a program that has none.
STATIC_LIBS := -pthread -ldl -lm -Wl,-z,nodelete -Wl,--gc-sections

ifeq ($(call with,capi,on),)
$(error make builds the C library, so ONLY must name capi; cargo builds the rest alone)
endif

.PHONY: all cargo-build test test-tools tool-packages test-valgrind test-release demo lint header install clean
.DELETE_ON_ERROR:

all: $(OUT)/sealed/libyfs.a $(call with,cli,$(OUT)/lock_tester) $(call with,mapreduce,mrapps)

cargo-build:
	$(CARGO) $(CARGO_BUILD) --profile $(PROFILE) $(CARGO_FLAGS) $(CARGO_TARGETS) $(RUSTC_FLAGS)
	ln -sf libyfs.so $(OUT)/libyfs.so.0

# The empty recipe has make look at the file again once cargo has run.
$(OUT)/libyfs.a: cargo-build ;

$(OUT)/sealed/libyfs.a: $(OUT)/libyfs.a packaging/seal-archive
	packaging/seal-archive $(OUT)/libyfs.so $< $@

# It finds the library beside itself, or from where `install` puts the two.
$(OUT)/lock_tester: c_tests/lock_tester.c cargo-build
	$(CC) $(C_FLAGS) -pthread -o $@ $< -L$(OUT) -lyfs \
		-Wl,-rpath,'$$ORIGIN:$$ORIGIN/$(shell realpath -ms --relative-to="$(BINDIR)" "$(LIBDIR)")'

# MapReduce.
.PHONY: mrapps test-spark test-duckdb bench-mr
BUILD_PLUGIN = mkdir -p $(@D) && $(CC) $(C_FLAGS) -shared -fPIC -o $@ $<

mrapps: $(MRAPPS)

$(OUT)/mrapps/%.so: mrapps/%.c $(wildcard mrapps/*.h) include/yfs_mr_plugin.h
	$(BUILD_PLUGIN)

$(OUT)/bench/%.so: benches/mapreduce/%.c include/yfs_mr_plugin.h
	$(BUILD_PLUGIN)

test-spark:
	$(CARGO) test $(CARGO_FLAGS) --test mapreduce -- --ignored --test-threads 1 spark::

test-duckdb:
	$(CARGO) test $(CARGO_FLAGS) --test mapreduce -- --ignored with_duckdb

bench-mr: all $(OUT)/bench/count_lines.so
	python3 benches/mapreduce/compare.py $(OUT) $(BENCH_FLAGS)

# Locks and RPC beside their peers: see docs/performance.md.
.PHONY: bench bench-page bench-instructions bench-overload bench-rpc bench-stalls test-bench
BENCH = python3 benches/locks/run.py --built $(OUT) $(if $(findstring etcd,$(FEATURES)),--etcd)

bench-page: FEATURES = etcd

bench: all
	$(BENCH) $(BENCH_FLAGS)

bench-page: all
	$(BENCH) --page docs/performance.md --readme README.md --rounds 15 $(BENCH_FLAGS)

bench-instructions: cargo-build
	python3 benches/locks/instructions.py --built $(OUT) $(BENCH_FLAGS)

# The peers of these two are gRPC and Cap'n Proto; benches/rpc/Makefile names their packages.
bench-overload: cargo-build
	$(MAKE) -C benches/rpc BUILT=$(abspath $(OUT)) $(abspath $(OUT))/bench/rpc/overload
	$(OUT)/bench/rpc/overload

bench-rpc: cargo-build
	$(MAKE) -C benches/rpc BUILT=$(abspath $(OUT))
	python3 benches/rpc/echo.py --built $(OUT) $(BENCH_FLAGS)

bench-stalls: all
	python3 benches/locks/stalls.py --built $(OUT) $(BENCH_FLAGS)

# It times nothing, so it uses the debug build of test-failover. Naming that test keeps the features the same.
test-bench:
	$(MAKE) PROFILE=dev FEATURES=etcd CARGO_TARGETS='--lib --bins --test cluster' $(TARGET_DIR)/debug/lock_tester
	YFS_BUILT=$(TARGET_DIR)/debug python3 benches/locks/smoke_test.py
	$(MAKE) -C benches/rpc BUILT=$(abspath $(TARGET_DIR)/debug) ours
	python3 benches/rpc/echo.py --built $(TARGET_DIR)/debug --libraries c_api typed lab --rounds 1 --seconds 0.02

# Failover. Its tests make network namespaces, for which other users than root need a user namespace.
.PHONY: test-cluster test-failover soak-failover
AS_ROOT = $(if $(filter 0,$(shell id -u)),,--config 'target."cfg(unix)".runner = "unshare --map-root-user"')
TEST_CLUSTER = $(CARGO) test $(CARGO_FLAGS) --features etcd $(AS_ROOT) --test cluster
FAILOVERS ?= 100

test-cluster: test-failover test-spark

test-failover:
	$(CARGO) test $(CARGO_FLAGS) --features etcd --lib store::etcd
	$(TEST_CLUSTER) -- --test-threads 1

soak-failover:
	YFS_FAILOVERS=$(FAILOVERS) $(TEST_CLUSTER) chaos -- --nocapture

test:
	$(CARGO) test $(CARGO_FLAGS)

# The tests that `make test` ignores because they need another program, as PROGRAM:DEBIAN-PACKAGE.
TOOLS := clang++:clang cmake:cmake g++:g++ groff:groff-base haproxy:haproxy openssl:openssl pkg-config:pkg-config
TOOLS += promtool:prometheus python3:python3 script:bsdutils systemd-analyze:systemd unshare:util-linux
TOOLS += bzip2:bzip2 lz4:lz4 xz:xz-utils zstd:zstd
TOOLS += pg_virtualenv:postgresql psql:postgresql sqlite3:sqlite3
TOOLS += git:git ip:iproute2 mount:mount setfacl:acl
packages = $(sort $(foreach tool,$(1),$(lastword $(subst :, ,$(tool)))))
MISSING = $(strip $(foreach tool,$(TOOLS),$(if $(shell command -v $(firstword $(subst :, ,$(tool)))),,$(tool))))

# Spark and DuckDB have targets of their own, and an actor is the body of another test's child process.
# Only root can play several users.
test-tools:
	$(if $(MISSING),$(error these tests need more programs; on Debian: apt-get install $(call packages,$(MISSING))))
	$(CARGO) test $(CARGO_FLAGS) --tests -- --ignored --skip spark:: --skip with_duckdb --skip actor:: $(if $(AS_ROOT),--skip as_root)

tool-packages:
	@echo $(call packages,$(TOOLS))

# The Python package, installed as a user would install it, into an environment in the target directory.
.PHONY: test-python bench-python wheel
PYTHON ?= python3
VENV = $(abspath $(TARGET_DIR))/python-venv
IN_VENV = PATH="$(VENV)/bin:$$PATH" python
pip_install = $(IN_VENV) -m pip install -q --no-compile $(1)
# Without isolation the build's paths stay the same, so cargo builds only what has changed.
install_package = $(call pip_install,--no-build-isolation --force-reinstall --no-deps ./python)
DIST = $(abspath $(TARGET_DIR))/dist

$(VENV)/ready:
	$(PYTHON) -m venv $(VENV)
	$(call pip_install,'maturin<2' filelock gevent)
	touch $@

# Naming a test keeps the features of `make test`, so the programs are those that it has built.
test-python: $(VENV)/ready
	YFS_CARGO_BUILD='$(CARGO) build --test cli' MATURIN_PEP517_ARGS='--profile dev' $(install_package)
	$(VENV)/bin/python -m unittest discover -s python/tests

bench-python: $(VENV)/ready
	$(call pip_install,redis)
	$(install_package)
	$(VENV)/bin/python benches/python/peers.py $(BENCH_FLAGS)

# An sdist, and a wheel that is built from it. zig links for an older glibc than this machine's.
wheel: $(VENV)/ready
	$(call pip_install,auditwheel build cargo-zigbuild ziglang)
	rm -rf $(DIST)
	env -u CARGO_TARGET_DIR \
		YFS_CARGO_BUILD="cargo-zigbuild zigbuild --profile $(PROFILE) --target $$(rustc --print host-tuple).2.28" \
		MATURIN_PEP517_ARGS='--profile $(PROFILE) --zig --compatibility manylinux_2_28' \
		$(IN_VENV) -m build --no-isolation --outdir $(DIST) python
	$(IN_VENV) -m auditwheel show $(DIST)/*.whl | tr '\n' ' ' | grep -E 'platform +tag: +"manylinux_2_(17|2[0-8])_'

# This checkout beside a release: see tests/compat/README.md.
.PHONY: test-compat
OLD ?= 94ac26c

test-compat:
	CARGO="$(CARGO)" tests/compat/run "$(OLD)"

# Builds with other features than the default ones.
.PHONY: test-features test-small lint-features lint-oldest-rust oldest-rust
OLDEST_RUST := $(shell sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
OLDEST_CARGO ?= rustup run --install $(OLDEST_RUST) cargo

test-features:
	$(CARGO) test --locked --no-default-features --features cli --lib --test features feature

test-small:
	MAKE="$(MAKE)" CARGO="$(CARGO)" c_tests/small/run

lint-features:
	for feature in '' capi cli mapreduce tls etcd; do \
		$(CARGO) clippy --locked --no-default-features --features "$$feature" -- -D warnings || exit; done

lint-oldest-rust:
	$(OLDEST_CARGO) check --locked --all-features --target-dir $(TARGET_DIR)/oldest-rust

oldest-rust:
	@echo $(OLDEST_RUST)

# One at a time, since valgrind is slow enough for a crowded machine to run out a lease.
test-valgrind:
	YFS_TEST_VALGRIND=1 $(CARGO) test $(CARGO_FLAGS) --test c_tests -- --test-threads 1 cases:: examples:: typed_rpc::cases

# What only a release build can show.
test-release: demo
	RPC_LOSSY=5 packaging/demo $(OUT)
	! grep -q -e yfs_test_panic_at -e 'injected panic' $(OUT)/libyfs.so

demo: all
	packaging/demo $(OUT)

# The seeded simulations, for longer than the tests run them.
.PHONY: simulate
SEEDS ?= 100000
FIRST_SEED ?= 0
OF ?= locks calls

simulate:
	YFS_SEEDS=$(SEEDS) YFS_FIRST_SEED=$(FIRST_SEED) $(CARGO) test --profile simulation $(CARGO_FLAGS) --lib -- --nocapture $(OF:%=simulation::%)

# The parsers under libFuzzer: see fuzz/README.md.
.PHONY: fuzz
FUZZ_SECONDS ?= 600
FUZZ_TARGETS ?= frames rings messages addresses state segments

fuzz:
	CARGO="$(CARGO)" fuzz/run $(FUZZ_SECONDS) $(FUZZ_TARGETS)

# --all-targets leaves out the tests that have `test = false`.
lint:
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --all-targets -- -D warnings
	$(CARGO) clippy --locked --workspace --all-features --all-targets -- -D warnings
	$(CARGO) clippy --locked --all-features --test '*' -- -D warnings
	ruff check --no-cache --line-length 110 .
	mypy --disallow-untyped-defs --cache-dir target/mypy --ignore-missing-imports $(PYTHON_SOURCE)

header:
	YFS_UPDATE_HEADER=1 $(CARGO) test --test c_tests the_committed_header

# $(call configure,NAME,DIRECTORY) installs packaging/NAME.in with its blanks filled.
configure = umask 022 && mkdir -p "$(DESTDIR)$(2)" && sed -e 's|@VERSION@|$(VERSION)|g' -e 's|@BINDIR@|$(BINDIR)|g' \
	-e 's|@LIB_TO_INCLUDE@|$(shell realpath -ms --relative-to="$(LIBDIR)" "$(INCLUDEDIR)")|g' \
	-e 's|@STATIC_LIBS@|$(STATIC_LIBS)|g' packaging/$(1).in >"$(DESTDIR)$(2)/$(1)"

# Under sudo there is often no cargo, and then it installs what `make` has built.
install: $(if $(shell command -v $(firstword $(CARGO))),all)
	install -D -t "$(DESTDIR)$(BINDIR)" packaging/yfs-port
	install -D -m 644 -t "$(DESTDIR)$(DATADIR)/man/man1" packaging/yfs-port.1
	install -D $(OUT)/libyfs.so "$(DESTDIR)$(LIBDIR)/libyfs.so.$(VERSION)"
	ln -sf libyfs.so.$(VERSION) "$(DESTDIR)$(LIBDIR)/libyfs.so.0"
	ln -sf libyfs.so.0 "$(DESTDIR)$(LIBDIR)/libyfs.so"
	install -m 644 -t "$(DESTDIR)$(LIBDIR)" $(OUT)/sealed/libyfs.a
	for header in $$(find include/ -type f -printf '%P\n'); do \
		install -D -m 644 include/$$header "$(DESTDIR)$(INCLUDEDIR)/$$header" || exit; done
	$(call configure,yfs.pc,$(LIBDIR)/pkgconfig)
	$(call configure,yfs-compat.pc,$(LIBDIR)/pkgconfig)
	$(call configure,yfs-config.cmake,$(LIBDIR)/cmake/yfs)
	$(call configure,yfs-config-version.cmake,$(LIBDIR)/cmake/yfs)
ifneq ($(call with,mapreduce,on),)
	install -D -t "$(DESTDIR)$(LIBDIR)/yfs/mrapps" $(MRAPPS)
endif
ifneq ($(call with,cli,on),)
	install -t "$(DESTDIR)$(BINDIR)" $(OUT)/lock_server $(OUT)/lock_tester $(OUT)/yfs
	$(call configure,lock_server.service,$(PREFIX)/lib/systemd/system)
	umask 022 && $(OUT)/lock_server --write-manuals "$(DESTDIR)$(DATADIR)"
	umask 022 && $(OUT)/yfs write-manuals "$(DESTDIR)$(DATADIR)"
endif

clean:
	$(CARGO) clean
