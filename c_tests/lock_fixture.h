/* A lock server inside the test, and short ways to use it. */
#ifndef YFS_TEST_LOCK_FIXTURE_H
#define YFS_TEST_LOCK_FIXTURE_H

#include "check.h"

/* An acquire with a short timeout gives the server little time to say yes or no, and a busy machine
 * may miss it. This asks until the server has answered. */
#define ANSWER(call) \
    ({ \
        int answer_; \
        EVENTUALLY((answer_ = (call)) != YFS_TIMEOUT && answer_ != YFS_UNREACHABLE); \
        answer_; \
    })

static inline yfs_lock_server *start_lock_server(const char *address) {
    yfs_lock_server *server;
    MUST(lock_server_new(address, &server));
    return server;
}

static inline yfs_lock_client *lock_client_at(const char *endpoint, const char *options) {
    char address[256];
    yfs_lock_client *client;
    snprintf(address, sizeof address, "%s?timeout=%dms&%s", endpoint, PATIENCE_MS, options);
    MUST(lock_client_new(address, &client));
    return client;
}

/* Its lease is long enough to outlast any stall of a busy machine. */
static inline yfs_lock_client *lock_client_of(const yfs_lock_server *server) {
    return lock_client_at(lock_server_address(server), "lease=2m");
}

static inline yfs_lock_client *caching_client_of(const yfs_lock_server *server) {
    return lock_client_at(lock_server_address(server), "lease=2m&cache=on");
}

static inline yfs_lock named(const char *name, int mode) {
    yfs_lock lock = {name, strlen(name), mode};
    return lock;
}

static inline bool is_free(yfs_lock_client *onlooker, const char *name, int mode) {
    yfs_lock lock = named(name, mode);
    int status = ANSWER(lock_client_acquire_all(onlooker, &lock, 1, 0, NULL));
    if (status == YFS_RETRY) return false;
    MUST(status);
    MUST(lock_client_release_all(onlooker, &lock, 1, 0));
    return true;
}

static inline void *acquire_lock_1(void *client) {
    return as_result(lock_client_acquire((yfs_lock_client *)client, 1));
}

/* Lock 1 must be held shared. A writer in the queue keeps new readers out, which shows that it waits. */
static inline pthread_t start_blocked_acquire(yfs_lock_client *client, yfs_lock_client *onlooker) {
    pthread_t thread = start_thread(acquire_lock_1, client);
    EVENTUALLY(!is_free(onlooker, "1", YFS_SHARED));
    return thread;
}

static inline void share_lock_1(yfs_lock_client *client) {
    yfs_lock lock = named("1", YFS_SHARED);
    MUST(lock_client_acquire_all(client, &lock, 1, PATIENCE_MS, NULL));
}

#endif
