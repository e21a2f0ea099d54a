/* Connects idle yfs clients that hold locks, says "holding", releases when told, and says "released". */
#include <inttypes.h>
#include <stdlib.h>

#include "yfs_check.h"

/* Many locks in a call, so that a million take a moment. */
enum { BATCH = 250 };

enum action { ACQUIRE, RELEASE };

static void apply(enum action action, yfs_lock_client *client, uint64_t first, uint64_t count) {
    char names[BATCH][sizeof "18446744073709551615"];
    yfs_lock locks[BATCH];

    for (uint64_t next = first; next < first + count;) {
        size_t size = 0;
        for (; size < BATCH && next < first + count; size++) {
            locks[size] = (yfs_lock){names[size], sprintf(names[size], "%" PRIu64, next++), YFS_EXCLUSIVE};
        }
        check(action == ACQUIRE ? lock_client_acquire_all(client, locks, size, YFS_FOREVER, NULL)
                                : lock_client_release_all(client, locks, size, 0));
    }
}

int main(int argc, char **argv) {
    if (argc != 5) errx(2, "usage: ADDRESS CLIENTS LOCKS_EACH FIRST_LOCK");
    uint64_t count = atol(argv[2]), each = atol(argv[3]), first = atol(argv[4]);
    yfs_lock_client **clients = calloc(count, sizeof *clients);
    if (!clients) err(1, "calloc");

    for (uint64_t i = 0; i < count; i++) {
        check(lock_client_new(argv[1], &clients[i]));
        apply(ACQUIRE, clients[i], first + i * each, each);
    }
    say_and_wait("holding");
    /* This fails if a lease ran out meanwhile, so the load was there throughout. */
    for (uint64_t i = 0; i < count; i++) apply(RELEASE, clients[i], first + i * each, each);
    say_and_wait("released");
    for (uint64_t i = 0; i < count; i++) lock_client_free(clients[i]);
    free(clients);
    return 0;
}
