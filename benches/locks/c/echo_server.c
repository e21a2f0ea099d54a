/* Serves echo.c from one thread, until it is killed. It prints its port. */
#include <sched.h>
#include <sys/epoll.h>

#include "tcp.h"

enum { MAX_EVENTS = 64 };

static void watch(int epoll, int fd) {
    struct epoll_event event = {.events = EPOLLIN, .data.fd = fd};
    if (epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event)) err(1, "epoll_ctl");
}

static void echo(int fd) {
    char message[ECHO_BYTES];
    ssize_t got = recv(fd, message, sizeof message, 0);
    if (got > 0) {
        send_all(fd, message, got);
    } else {
        close(fd);
    }
}

int main(int argc, char **argv) {
    if (argc != 2) errx(2, "usage: POLL_MICROSECONDS");
    uint64_t poll_ns = atol(argv[1]) * 1000;
    int listener = listen_and_say_where(), epoll = epoll_create1(0);
    watch(epoll, listener);

    for (;;) {
        struct epoll_event events[MAX_EVENTS];
        int count = 0;
        for (uint64_t until = now_ns() + poll_ns; count == 0 && now_ns() < until;) {
            count = epoll_wait(epoll, events, MAX_EVENTS, 0);
            if (count == 0) sched_yield();
        }
        if (count == 0) count = epoll_wait(epoll, events, MAX_EVENTS, -1);
        for (int i = 0; i < count; i++) {
            if (events[i].data.fd == listener) {
                watch(epoll, accept(listener, NULL, NULL));
            } else {
                echo(events[i].data.fd);
            }
        }
    }
}
