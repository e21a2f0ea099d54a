// What the tests of the lab's headers share. Include it first.
#ifndef YFS_TEST_COMPAT_FIXTURE_H
#define YFS_TEST_COMPAT_FIXTURE_H

#include "../check.h"

#include "rpc.h"

#define EXPECT_THROW(words, statement) \
    try { \
        statement; \
        FAIL("no exception from %s", #statement); \
    } catch (const std::runtime_error &error) { \
        if (!strstr(error.what(), words)) FAIL("\"%s\" is not in \"%s\"", words, error.what()); \
    }

__attribute__((constructor)) static void stay_on_loopback() { setenv("YFS_LISTEN_HOST", "127.0.0.1", 1); }

inline sockaddr_in address_of(rpcs &server) {
    sockaddr_in address;
    make_sockaddr(rpcs_address(server.native_handle()), &address);
    return address;
}

#endif
