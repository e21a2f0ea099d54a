# Has the shape of a lab's makefile, and knows nothing of yfs.
CXXFLAGS = -MMD -Wall -Wextra -Werror -I. -I./rpc
LDLIBS = -lpthread -ldl
CC = $(CXX)

probe: $(patsubst %.cc,%.o,$(wildcard *.cc)) rpc/librpc.a

rpc/librpc.a: rpc/rpc.o rpc/connection.o rpc/pollmgr.o rpc/thr_pool.o rpc/jsl_log.o
	rm -f $@
	ar cq $@ $^

clean:
	rm -f probe *.o *.d rpc/*.o rpc/*.d rpc/librpc.a

-include *.d
