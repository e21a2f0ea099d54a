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

// A port that refuses connections, and that only an rpcs which asks for it by number can take.
struct reserved_port {
    reserved_port() : holder(socket(AF_INET, SOCK_STREAM, 0)) {
        sockaddr_in local;
        socklen_t length = sizeof local;
        const int on = 1;
        make_sockaddr("0", &local);
        CHECK(setsockopt(holder, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0);
        CHECK(bind(holder, reinterpret_cast<sockaddr *>(&local), length) == 0);
        CHECK(getsockname(holder, reinterpret_cast<sockaddr *>(&local), &length) == 0);
        number = ntohs(local.sin_port);
        snprintf(text, sizeof text, "%hu", ntohs(local.sin_port));
    }
    ~reserved_port() { close(holder); }

    int holder, number;
    char text[sizeof "65535"];
};

#endif
