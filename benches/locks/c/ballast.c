/* Connects idle yfs clients that hold locks, says "holding", releases when told, and says "released". */
#include <stdlib.h>

#include "yfs_check.h"

int main(int argc, char **argv) {
    if (argc != 5) errx(2, "usage: ADDRESS CLIENTS LOCKS_EACH FIRST_LOCK");
    uint64_t count = atol(argv[2]), each = atol(argv[3]), first = atol(argv[4]);
    yfs_lock_client **clients = calloc(count, sizeof *clients);
    if (!clients) err(1, "calloc");

    for (uint64_t i = 0; i < count; i++) check(lock_client_new(argv[1], &clients[i]));
    for (uint64_t i = 0; i < count * each; i++) check(lock_client_acquire(clients[i / each], first + i));
    say_and_wait("holding");
    /* This fails if a lease ran out meanwhile, so the load was there throughout. */
    for (uint64_t i = 0; i < count * each; i++) check(lock_client_release(clients[i / each], first + i));
    say_and_wait("released");
    for (uint64_t i = 0; i < count; i++) lock_client_free(clients[i]);
    free(clients);
    return 0;
}
