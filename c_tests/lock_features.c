/* Every lock feature, through the C API. */
#include "lock_fixture.h"
#include "rpc_fixture.h"

#include <poll.h>

static yfs_lock_server *server;
static yfs_lock_client *a, *b, *c;
static int destroyed;

static void set_up(void) {
    server = start_lock_server("0");
    a = lock_client_of(server), b = lock_client_of(server), c = lock_client_of(server);
}

static void tear_down(void) {
    lock_client_free(a), lock_client_free(b), lock_client_free(c);
    lock_server_free(server);
}

CASE(a_lock_has_one_holder_and_a_rising_token) {
    set_up();
    uint64_t first, second = 0, grants;
    MUST(lock_client_acquire(a, 42));
    MUST(lock_client_token(a, 42, &first));
    EXPECT(YFS_RETRY, ANSWER(lock_client_acquire_timeout(a, 42, 0)));
    EXPECT(YFS_RETRY, ANSWER(lock_client_acquire_timeout(b, 42, 20)));
    EXPECT(YFS_IOERR, lock_client_release(b, 42));
    EXPECT(YFS_IOERR, lock_client_token(b, 42, &second));
    CHECK(second == 0 && !is_free(b, "42", YFS_SHARED));
    MUST(lock_client_release(a, 42));
    EXPECT(YFS_IOERR, lock_client_token(a, 42, &second));
    MUST(ANSWER(lock_client_acquire_timeout(b, 42, 0)));
    MUST(lock_client_check(b, "42", 2, 0, &second));
    CHECK(second > first);
    CHECK(!lock_client_stat(c, 1, &grants) && grants == 2);
    tear_down();
}

CASE(names_are_bytes) {
    set_up();
    yfs_lock one = {"x\0\xff", 3, YFS_EXCLUSIVE}, other = {"x\0\xfe", 3, YFS_EXCLUSIVE};
    MUST(ANSWER(lock_client_acquire_all(a, &one, 1, 0, NULL)));
    MUST(ANSWER(lock_client_acquire_all(b, &other, 1, 0, NULL)));
    EXPECT(YFS_RETRY, ANSWER(lock_client_acquire_all(b, &one, 1, 0, NULL)));
    MUST(lock_client_check(a, one.name, one.length, 0, NULL));
    tear_down();
}

CASE(readers_share_and_a_writer_is_not_starved) {
    set_up();
    share_lock_1(a);
    CHECK(is_free(c, "1", YFS_SHARED) && !is_free(c, "1", YFS_EXCLUSIVE));
    pthread_t writer = start_blocked_acquire(b, c);
    MUST(lock_client_release(a, 1));
    MUST(join_status(writer));
    tear_down();
}

CASE(several_locks_are_taken_all_or_none) {
    set_up();
    yfs_lock both[] = {named("1", YFS_EXCLUSIVE), named("2", YFS_SHARED)};
    uint64_t token = 0, held;
    MUST(lock_client_acquire(a, 2));
    EXPECT(YFS_RETRY, ANSWER(lock_client_acquire_all(b, both, 2, 20, &token)));
    CHECK(token == 0 && is_free(c, "1", YFS_EXCLUSIVE));
    MUST(lock_client_release(a, 2));
    MUST(lock_client_acquire_all(b, both, 2, YFS_FOREVER, &token));
    CHECK(!lock_client_token(b, 2, &held) && held == token);
    CHECK(!is_free(c, "1", YFS_SHARED) && is_free(c, "2", YFS_SHARED));
    EXPECT(YFS_IOERR, lock_client_release_all(b, both, 2, token + 1));
    MUST(lock_client_release_all(b, both, 2, token));
    CHECK(is_free(c, "1", YFS_EXCLUSIVE) && is_free(c, "2", YFS_EXCLUSIVE));
    tear_down();
}

static void *take_both_many_times(void *client) {
    yfs_lock both[] = {named(client == a ? "x" : "y", YFS_EXCLUSIVE), named(client == a ? "y" : "x", YFS_EXCLUSIVE)};
    for (int round = 0; round < 100; round++) {
        MUST(lock_client_acquire_all(client, both, 2, PATIENCE_MS, NULL));
        MUST(lock_client_release_all(client, both, 2, 0));
    }
    return NULL;
}

CASE(opposite_orders_do_not_deadlock) {
    set_up();
    pthread_t other = start_thread(take_both_many_times, b);
    take_both_many_times(a);
    join(other);
    tear_down();
}

static int wait_and_be_cancelled(void) {
    pthread_t waiter = start_thread(acquire_lock_1, b);
    EVENTUALLY(lock_client_cancel(b, "1", 1) == YFS_OK);
    return join_status(waiter);
}

CASE(another_thread_can_cancel_a_wait) {
    set_up();
    share_lock_1(a);
    EXPECT(YFS_NOENT, lock_client_cancel(b, "1", 1));
    EXPECT(YFS_CANCELLED, ANSWER(wait_and_be_cancelled()));
    EVENTUALLY(is_free(c, "1", YFS_SHARED));
    tear_down();
}

CASE(freeing_a_client_wakes_its_waiters_and_frees_its_locks) {
    set_up();
    share_lock_1(a);
    MUST(lock_client_acquire(b, 2));
    pthread_t waiter = start_blocked_acquire(b, c);
    lock_client_free(b), b = NULL;
    EXPECT(YFS_CANCELLED, join_status(waiter));
    MUST(lock_client_acquire_timeout(c, 2, PATIENCE_MS / 4));
    tear_down();
}

static bool is_readable(yfs_lock_client *client, int ms) {
    struct pollfd entry = {.events = POLLIN};
    MUST(lock_client_fd(client, &entry.fd));
    return poll(&entry, 1, ms) == 1;
}

static yfs_finished end_of(uint64_t request) {
    yfs_finished finished;
    CHECK(is_readable(b, PATIENCE_MS));
    MUST(lock_client_next(b, &finished));
    CHECK(finished.request == request && (finished.token != 0) == (finished.status == YFS_OK));
    return finished;
}

static uint64_t ask_for_lock_1(uint32_t ms) {
    yfs_lock lock = named("1", YFS_EXCLUSIVE);
    uint64_t request;
    MUST(lock_client_start(b, &lock, 1, ms, &request));
    return request;
}

static int ask_and_withdraw(void) {
    uint64_t request = ask_for_lock_1(YFS_FOREVER);
    MUST(lock_client_cancel_request(b, request));
    return end_of(request).status;
}

CASE(an_event_loop_hears_of_timeouts_cancels_and_grants) {
    set_up();
    yfs_finished finished;
    uint64_t held;
    MUST(lock_client_acquire(a, 1));
    uint64_t patient = ask_for_lock_1(YFS_FOREVER);
    EXPECT(YFS_NOENT, lock_client_next(b, &finished));
    EXPECT(YFS_RETRY, ANSWER(end_of(ask_for_lock_1(20)).status));
    EXPECT_ERROR(YFS_CANCELLED, "cancel", ANSWER(ask_and_withdraw()));
    CHECK(!is_readable(b, 0));
    MUST(lock_client_release(a, 1));
    finished = end_of(patient);
    CHECK(finished.status == YFS_OK && !lock_client_token(b, 1, &held) && held == finished.token);
    EXPECT(YFS_NOENT, lock_client_cancel_request(b, patient));
    tear_down();
}

static int flushes;

static void flush(void *user, const char *name, size_t length, uint64_t token) {
    CHECK(peek(user) == 0 && length == 1 && *name == '1');
    CHECK(token != 0);
    EXPECT(YFS_IOERR, lock_client_check(b, name, length, token, NULL));
    bump(&flushes);
}

CASE(a_cached_lock_costs_no_grant_and_is_flushed_before_it_goes_back) {
    set_up();
    yfs_lock_client *caching = caching_client_of(server);
    uint64_t grants;
    MUST(lock_client_on_return(caching, flush, &destroyed, count_destruction));
    for (int round = 0; round < 100; round++) CHECK(!lock_client_acquire(caching, 1) && !lock_client_release(caching, 1));
    CHECK(!lock_client_stat(b, 1, &grants) && grants == 1 && peek(&flushes) == 0);
    MUST(lock_client_acquire(b, 1));
    CHECK(peek(&flushes) == 1);
    lock_client_free(caching);
    EVENTUALLY(peek(&destroyed) == 1);
    tear_down();
}

static void free_own_client(void *user, const char *name, size_t length, uint64_t token) {
    (void)name, (void)length, (void)token;
    lock_client_free(a);
    CHECK(peek(user) == 0);
}

CASE(a_callback_may_free_its_client) {
    server = start_lock_server("0");
    a = caching_client_of(server), b = lock_client_of(server);
    MUST(lock_client_on_return(a, free_own_client, &destroyed, count_destruction));
    CHECK(!lock_client_acquire(a, 1) && !lock_client_release(a, 1));
    MUST(lock_client_acquire_timeout(b, 1, PATIENCE_MS / 4));
    EVENTUALLY(peek(&destroyed) == 1);
    a = NULL;
    tear_down();
}

static uint64_t lost_token;
static int losses;

static void note_loss(void *user, const char *name, size_t length, uint64_t token) {
    CHECK(peek(user) == 0 && length == 1 && *name == '1');
    lost_token = token;
    bump(&losses);
}

CASE(a_holder_that_is_cut_off_hears_of_its_loss_and_then_works_again) {
    yfs_rpcs *rpcs = start_server();
    uint64_t first, second;
    MUST(lock_server_attach(rpcs, NULL, &server));
    /* Under valgrind the first acquire of a process can outlast a short lease. */
    MUST(lock_client_acquire(b = lock_client_of(server), 2));
    a = lock_client_at(lock_server_address(server), "lease=5s");
    MUST(lock_client_on_loss(a, note_loss, &destroyed, count_destruction));
    yfs_lock lock = named("1", YFS_EXCLUSIVE);
    MUST(lock_client_acquire_all(a, &lock, 1, YFS_FOREVER, &first));
    MUST(rpcs_set_reachable(rpcs, false));
    EVENTUALLY(peek(&losses) == 1);
    CHECK(lost_token == first);
    EXPECT(YFS_LOST, lock_client_token(a, 1, &second));
    MUST(rpcs_set_reachable(rpcs, true));
    int cause = 0;
    char why[11];
    MUST(lock_client_loss_reason(a, "1", 1, first, &cause, why, sizeof why));
    CHECK(cause == YFS_LOSS_NOT_RENEWED && !strcmp(why, "its lease "));
    EXPECT(YFS_NOENT, lock_client_loss_reason(a, "1", 1, first + 1, NULL, NULL, 0));
    EXPECT_ERROR(YFS_LOST, "could not be renewed", lock_client_release(a, 1));
    MUST(lock_client_acquire_all(a, &lock, 1, YFS_FOREVER, &second));
    CHECK(second > first);
    rpcs_free(rpcs);
    tear_down();
    EVENTUALLY(peek(&destroyed) == 1);
}

CASE(with_a_state_directory_a_holder_outlives_its_server) {
    uint64_t before, after;
    yfs_lock_server *second = NULL;
    server = start_lock_server("unix:locks.sock?state=state");
    CHECK(lock_server_port(server) == 0);
    EXPECT_ERROR(YFS_STORE, "state", lock_server_new("0?state=state", &second));
    a = lock_client_of(server);
    CHECK(!lock_client_acquire(a, 1) && !lock_client_token(a, 1, &before));
    lock_server_free(server);
    server = start_lock_server("unix:locks.sock?state=state");
    b = lock_client_of(server);
    MUST(lock_client_acquire(b, 2));
    CHECK(!is_free(b, "1", YFS_SHARED));
    CHECK(!lock_client_token(a, 1, &after) && after == before);
    MUST(lock_client_release(a, 1));
    CHECK(!lock_client_acquire(b, 1) && !lock_client_token(b, 1, &after) && after > before);
    tear_down();
}

CASE(an_attached_server_shares_its_port_with_your_procedures) {
    yfs_rpcs *rpcs = start_server();
    yfs_lock_server *second = NULL;
    EXPECT_ERROR(YFS_INVALID, "colour", lock_server_attach(rpcs, "colour=red", &server));
    MUST(lock_server_attach(rpcs, "", &server));
    EXPECT(YFS_INVALID, lock_server_attach(rpcs, NULL, &second));
    CHECK(lock_server_port(server) == rpcs_port(rpcs));
    yfs_rpcc *client = bound_client(rpcs);
    a = lock_client_of(server);
    MUST(lock_client_acquire(a, 1));
    tear_down();
    expect_service(client);
    rpcc_free(client);
    rpcs_free(rpcs);
}

CASE(bad_arguments_are_named_and_take_nothing) {
    set_up();
    static char long_name[1025];
    yfs_lock twice[] = {named("x", YFS_SHARED), named("x", YFS_SHARED)}, bad_mode = named("x", 7);
    yfs_lock empty = named("", YFS_SHARED), too_long = {long_name, sizeof long_name, YFS_SHARED}, null = {NULL, 1, YFS_SHARED};
    yfs_lock_client *none = NULL;
    EXPECT_ERROR(YFS_INVALID, "twice", lock_client_acquire_all(a, twice, 2, 0, NULL));
    EXPECT_ERROR(YFS_INVALID, "mode 7", lock_client_acquire_all(a, &bad_mode, 1, 0, NULL));
    EXPECT_ERROR(YFS_INVALID, "empty", lock_client_acquire_all(a, &empty, 1, 0, NULL));
    EXPECT_ERROR(YFS_LIMIT, "1024", lock_client_acquire_all(a, &too_long, 1, 0, NULL));
    EXPECT_ERROR(YFS_INVALID, "name is NULL", lock_client_acquire_all(a, &null, 1, 0, NULL));
    EXPECT_ERROR(YFS_INVALID, "locks is NULL", lock_client_acquire_all(a, NULL, 1, 0, NULL));
    EXPECT_ERROR(YFS_INVALID, "no lock", lock_client_acquire_all(a, NULL, 0, 0, NULL));
    EXPECT_ERROR(YFS_INVALID, "request is NULL", lock_client_start(a, twice, 1, 0, NULL));
    EXPECT_ERROR(YFS_INVALID, "token is NULL", lock_client_token(a, 1, NULL));
    EXPECT_ERROR(YFS_INVALID, "client is NULL", lock_client_acquire(NULL, 1));
    EXPECT_ERROR(YFS_INVALID, "callback is NULL", lock_client_on_loss(a, NULL, &destroyed, count_destruction));
    EXPECT_ERROR(YFS_INVALID, "leese", lock_client_new("0?leese=1s", &none));
    CHECK(!none && destroyed == 1 && is_free(b, "x", YFS_EXCLUSIVE));
    CHECK(!lock_server_port(NULL) && !lock_server_address(NULL));
    lock_server_free(NULL);
    tear_down();
}
