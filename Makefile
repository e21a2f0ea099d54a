# A thin layer over cargo: it adds the soname link, the C programs and installation.

CARGO ?= cargo
FEATURES ?=
CFLAGS ?= -O2 -g
OUT := $(or $(CARGO_TARGET_DIR),target)/release

CARGO_FLAGS := --locked $(if $(FEATURES),--features "$(FEATURES)")

.PHONY: all cargo-build test lint header clean

all: cargo-build

cargo-build:
	$(CARGO) build --release $(CARGO_FLAGS)
	ln -sf libyfs.so $(OUT)/libyfs.so.0

test:
	$(CARGO) test $(CARGO_FLAGS)

lint:
	$(CARGO) fmt --check
	$(CARGO) clippy --all-targets $(CARGO_FLAGS) -- -D warnings

header:
	YFS_UPDATE_HEADER=1 $(CARGO) test --test c_tests the_committed_header

clean:
	$(CARGO) clean
