/* Two bare round trips a pair, and no lock. The option is how many microseconds to poll before sleeping. */
#include <sched.h>

#include "driver.h"
#include "tcp.h"

struct client {
    int fd;
    uint64_t poll_ns;
};

client *connect_client(const char *port, long poll_us) {
    static client self;
    self = (client){dial(port), poll_us * 1000};
    return &self;
}

void acquire(client *self, uint64_t lock) {
    uint64_t message[ECHO_BYTES / sizeof lock] = {lock};
    ssize_t got = -1;

    send_all(self->fd, message, ECHO_BYTES);
    for (uint64_t until = now_ns() + self->poll_ns; got < 0 && now_ns() < until;) {
        sched_yield();
        got = recv(self->fd, message, ECHO_BYTES, MSG_DONTWAIT);
    }
    if (got < 0) got = recv(self->fd, message, ECHO_BYTES, 0);
    if (got != ECHO_BYTES) errx(1, "the echo was cut short");
}

void release(client *self, uint64_t lock) { acquire(self, lock); }

void close_client(client *self) { close(self->fd); }
