/* A panic inside the library, injected through an export that only debug builds have. */
#include "lock_fixture.h"
#include "rpc_fixture.h"

#include <poll.h>

enum { IN_RPC_CALL = 1, IN_ACQUIRE, IN_LEASE_THREAD, IN_SERVER_THREAD };
void yfs_test_panic_at(uint8_t site);

static int panics_logged;

static void count_panics(void *user, int level, const char *message) {
    (void)user;
    if (level == YFS_LOG_ERROR && strstr(message, "injected panic")) bump(&panics_logged);
}

static void count_loss(void *losses, const char *name, size_t length, uint64_t token) {
    (void)name, (void)length, (void)token;
    bump((int *)losses);
}

CASE(a_panic_in_a_call_fails_it_and_wakes_the_others_in_silence) {
    yfs_rpcs *server = start_server();
    yfs_rpcc *client = bound_client(server);
    pthread_t first = start_blocked_call(client), second = start_blocked_call(client);
    int saved = dup(2);
    FILE *printed = tmpfile();
    MUST(yfs_set_log(YFS_LOG_OFF, NULL, NULL, NULL));
    dup2(fileno(printed), 2);
    yfs_test_panic_at(IN_RPC_CALL);
    int status = rpcc_call(client, ADD_ONE, NULL, NULL, YFS_FOREVER);
    CHECK(dup2(saved, 2) == 2 && lseek(fileno(printed), 0, SEEK_END) == 0);
    EXPECT_ERROR(YFS_INTERNAL, "internal error", status);
    EXPECT(YFS_INTERNAL, join_status(first));
    EXPECT(YFS_INTERNAL, join_status(second));
    EXPECT(YFS_INTERNAL, rpcc_call(client, ADD_ONE, NULL, NULL, YFS_FOREVER));
    rpcc_free(client);
    expect_service(client = bound_client(server));
    bump(&waits_allowed);
    rpcc_free(client);
    rpcs_free(server);
}

CASE(a_panic_in_an_acquire_fails_the_client_closed) {
    yfs_lock_server *server = start_lock_server("0");
    yfs_lock_client *victim = lock_client_of(server), *other = lock_client_of(server);
    uint64_t token;
    MUST(yfs_set_log(YFS_LOG_ERROR, count_panics, NULL, NULL));
    int losses = 0;
    MUST(lock_client_on_loss(victim, count_loss, &losses, NULL));
    MUST(lock_client_acquire(victim, 2));
    share_lock_1(other);
    pthread_t waiter = start_blocked_acquire(victim, other);
    yfs_test_panic_at(IN_ACQUIRE);
    EXPECT(YFS_INTERNAL, lock_client_acquire(victim, 3));
    EXPECT(YFS_INTERNAL, join_status(waiter));
    EXPECT(YFS_INTERNAL, lock_client_token(victim, 2, &token));
    EVENTUALLY(peek(&panics_logged) == 1 && peek(&losses) == 1);
    lock_client_free(victim);
    MUST(lock_client_acquire(other, 4));
    lock_client_free(other);
    lock_server_free(server);
}

CASE(a_panic_in_the_clients_thread_fails_it_closed) {
    yfs_lock_server *server = start_lock_server("0");
    yfs_lock_client *victim = lock_client_of(server);
    yfs_lock taken = named("1", YFS_EXCLUSIVE);
    uint64_t token, request;
    int losses = 0;
    struct pollfd ready = {.events = POLLIN};
    yfs_finished finished;
    MUST(lock_client_on_loss(victim, count_loss, &losses, count_destruction));
    MUST(lock_client_fd(victim, &ready.fd));
    share_lock_1(victim);
    pthread_t waiter = start_blocked_acquire(victim, victim);
    yfs_test_panic_at(IN_LEASE_THREAD);
    /* Only to wake that thread, which may have panicked already. */
    lock_client_start(victim, &taken, 1, YFS_FOREVER, &request);
    EXPECT(YFS_INTERNAL, join_status(waiter));
    EXPECT(YFS_INTERNAL, lock_client_token(victim, 1, &token));
    EVENTUALLY(peek(&losses) == 1);
    CHECK(poll(&ready, 1, PATIENCE_MS) == 1);
    EXPECT(YFS_INTERNAL, lock_client_next(victim, &finished));
    lock_client_free(victim);
    /* The destructor counts too. */
    CHECK(peek(&losses) == 2);
    lock_server_free(server);
}

static int log_may_go_on;

static void block_the_log(void *user, int level, const char *message) {
    count_panics(user, level, message);
    while (!peek(&log_may_go_on)) usleep(1000);
}

CASE(a_blocked_log_does_not_hold_up_the_loss_that_a_panic_causes) {
    yfs_lock_server *server = start_lock_server("0");
    yfs_lock_client *victim = lock_client_of(server);
    yfs_lock taken = named("1", YFS_EXCLUSIVE);
    uint64_t request;
    int losses = 0;
    MUST(lock_client_on_loss(victim, count_loss, &losses, NULL));
    share_lock_1(victim);
    MUST(yfs_set_log(YFS_LOG_ERROR, block_the_log, NULL, NULL));
    yfs_test_panic_at(IN_LEASE_THREAD);
    /* Only to wake that thread. A free lock could be granted first, and would be a second loss. */
    lock_client_start(victim, &taken, 1, YFS_FOREVER, &request);
    EVENTUALLY(peek(&panics_logged) == 1 && peek(&losses) == 1);
    bump(&log_may_go_on);
    lock_client_free(victim);
    lock_server_free(server);
}

CASE(a_panic_in_the_servers_thread_closes_its_port) {
    yfs_lock_server *server = start_lock_server("0?state=state");
    yfs_lock_client *client = lock_client_of(server);
    yfs_rpcc *probe;
    MUST(yfs_set_log(YFS_LOG_ERROR, count_panics, NULL, NULL));
    MUST(lock_client_acquire(client, 1));
    yfs_test_panic_at(IN_SERVER_THREAD);
    CHECK(lock_client_acquire_timeout(client, 1, 20) != YFS_OK);
    EVENTUALLY(peek(&panics_logged) == 1);
    MUST(rpcc_new(lock_server_address(server), &probe));
    EVENTUALLY(rpcc_bind(probe, 20) == YFS_UNREACHABLE);
    rpcc_free(probe);
    lock_server_free(server);
    lock_client_free(client);
}
