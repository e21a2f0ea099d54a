# The programs of `make bench-rpc` and `make bench-overload`. BUILT is the absolute path of the folder that has libyfs.so.
TO := $(BUILT)/bench/rpc
COMPILE = $(CXX) -std=c++17 -O2 -Wall -Wextra -Werror -pthread -I../../include -isystem $(TO)
HEADERS := $(shell find ../../include -type f)
WITH_YFS := -L$(BUILT) -lyfs -Wl,-rpath,$(BUILT)
WITH_GRPC := -DNDEBUG $(TO)/echo.pb.cc $(TO)/echo.grpc.pb.cc $$(pkg-config --libs grpc++ protobuf)
PEERS := Debian's libgrpc++-dev, libprotobuf-dev, protobuf-compiler-grpc, libcapnp-dev and capnproto

.PHONY: all ours peers
.DELETE_ON_ERROR:

all: ours peers
ours: $(TO)/c_api $(TO)/typed $(TO)/lab
peers: $(TO)/grpc $(TO)/capnp

$(TO)/load.o: load.cc driver.h
	mkdir -p $(TO)
	$(COMPILE) -c -o $@ $<

$(TO)/c_api $(TO)/typed $(TO)/lab: $(TO)/%: %.cc $(TO)/load.o $(HEADERS)
	$(COMPILE) -o $@ $< $(TO)/load.o $(WITH_YFS)

$(TO)/echo.pb.cc: echo.proto
	@pkg-config --exists grpc++ || { echo "the peers need $(PEERS)"; false; }
	mkdir -p $(TO)
	protoc --cpp_out=$(TO) --grpc_out=$(TO) --plugin=protoc-gen-grpc=$$(command -v grpc_cpp_plugin) echo.proto

$(TO)/grpc: grpc.cc $(TO)/echo.pb.cc $(TO)/load.o
	$(COMPILE) -o $@ $< $(TO)/load.o $(WITH_GRPC)

$(TO)/overload: overload.cc $(TO)/echo.pb.cc $(HEADERS)
	$(COMPILE) -o $@ $< $(WITH_GRPC) $(WITH_YFS)

$(TO)/capnp: capnp.cc echo.capnp $(TO)/load.o
	@pkg-config --exists capnp-rpc || { echo "the peers need $(PEERS)"; false; }
	capnp compile -oc++:$(TO) echo.capnp
	$(COMPILE) -DNDEBUG -o $@ $< $(TO)/echo.capnp.c++ $(TO)/load.o $$(pkg-config --libs capnp-rpc)
