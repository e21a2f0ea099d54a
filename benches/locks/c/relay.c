/* A slow wire to a port on loopback: every byte is late by half the round trip. It prints its own port. */
#include <poll.h>
#include <pthread.h>
#include <sys/prctl.h>

#include "tcp.h"

enum { MAX_CHUNKS = 64, CHUNK_BYTES = 4096 };

struct direction {
    int from, to;
    /* Those from `sent` up to `received` are on their way. */
    uint64_t sent, received;
    struct chunk {
        uint64_t due;
        ssize_t length;
        char bytes[CHUNK_BYTES];
    } chunks[MAX_CHUNKS];
};

static uint64_t delay_ns;

/* A chunk of no bytes is the end of the stream. */
static void *forward(void *argument) {
    struct direction *way = argument;

    for (int open = 1;;) {
        struct chunk *oldest = way->sent < way->received ? &way->chunks[way->sent % MAX_CHUNKS] : NULL;
        uint64_t now = now_ns();
        if (oldest && oldest->due <= now) {
            if (oldest->length <= 0 || send(way->to, oldest->bytes, oldest->length, MSG_NOSIGNAL) < 0) break;
            way->sent++;
            continue;
        }
        struct timespec wait = {0, oldest ? oldest->due - now : 0};
        struct pollfd input = {open && way->received - way->sent < MAX_CHUNKS ? way->from : -1, POLLIN, 0};
        if (ppoll(&input, 1, oldest ? &wait : NULL, NULL) > 0) {
            struct chunk *newest = &way->chunks[way->received++ % MAX_CHUNKS];
            newest->due = now_ns() + delay_ns;
            newest->length = recv(way->from, newest->bytes, CHUNK_BYTES, 0);
            open = newest->length > 0;
        }
    }
    shutdown(way->to, SHUT_RDWR);
    close(way->from);
    close(way->to);
    free(way);
    return NULL;
}

static void start(int from, int to) {
    struct direction *way = calloc(1, sizeof *way);
    pthread_t thread;

    if (!way || from < 0 || to < 0) err(1, "relay");
    way->from = from;
    way->to = to;
    if (pthread_create(&thread, NULL, forward, way) || pthread_detach(thread)) errx(1, "cannot start a thread");
}

int main(int argc, char **argv) {
    if (argc != 3) errx(2, "usage: PORT ROUND_TRIP_MICROSECONDS");
    delay_ns = atol(argv[2]) * 1000 / 2;
    /* By default a timer may be 50 µs late. */
    prctl(PR_SET_TIMERSLACK, 1);
    for (int listener = listen_and_say_where();;) {
        int near = accept(listener, NULL, NULL), far = dial(argv[1]);
        start(dup(near), dup(far));
        start(far, near);
    }
}
