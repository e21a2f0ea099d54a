# A thin layer over cargo: it adds the soname link, the C programs and installation.

CARGO ?= cargo
FEATURES ?=
CFLAGS ?= -O2 -g
OUT := $(or $(CARGO_TARGET_DIR),target)/release

CARGO_FLAGS := --locked $(if $(FEATURES),--features "$(FEATURES)")

.PHONY: all cargo-build test lint header clean

all: cargo-build mrapps

cargo-build:
	$(CARGO) build --release $(CARGO_FLAGS)
	ln -sf libyfs.so $(OUT)/libyfs.so.0

# MapReduce.
.PHONY: mrapps test-spark bench-mr
BUILD_PLUGIN = mkdir -p $(@D) && $(CC) -Wall -Wextra -Werror $(CFLAGS) -shared -fPIC -Iinclude $< -o $@ $(LDFLAGS)

mrapps: $(OUT)/mrapps/wc.so $(OUT)/mrapps/indexer.so

$(OUT)/mrapps/%.so: mrapps/%.c $(wildcard mrapps/*.h) include/yfs_mr_plugin.h
	$(BUILD_PLUGIN)

$(OUT)/bench/%.so: benches/mapreduce/%.c include/yfs_mr_plugin.h
	$(BUILD_PLUGIN)

test-spark:
	$(CARGO) test $(CARGO_FLAGS) --test mapreduce -- --ignored --test-threads 1 spark::

bench-mr: all $(OUT)/bench/count_lines.so
	python3 benches/mapreduce/compare.py $(OUT) $(BENCH_FLAGS)

test:
	$(CARGO) test $(CARGO_FLAGS)

lint:
	$(CARGO) fmt --check
	$(CARGO) clippy --all-targets $(CARGO_FLAGS) -- -D warnings

header:
	YFS_UPDATE_HEADER=1 $(CARGO) test --test c_tests the_committed_header

clean:
	$(CARGO) clean
