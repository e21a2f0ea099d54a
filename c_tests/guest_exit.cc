// The library while its host exits.
#include "lock_fixture.h"
#include "rpc_fixture.h"

static yfs_lock_server *server;
static yfs_lock_client *client, *onlooker;
static yfs_rpcs *rpcs;
static yfs_rpcc *rpcc;

static void use_everything() {
    MUST(lock_client_acquire(client, 2));
    MUST(lock_client_release(client, 2));
    EXPECT_ERROR(YFS_IOERR, "2", lock_client_release(client, 2));
    expect_service(rpcc);
    yfs_lock_client *fresh = caching_client_of(server);
    CHECK(is_free(fresh, "2", YFS_EXCLUSIVE));
    lock_client_free(fresh);
    rpcs_free(start_server());
}

static void set_up() {
    server = start_lock_server("0");
    client = caching_client_of(server), onlooker = lock_client_of(server);
    rpcs = start_server();
    rpcc = bound_client(rpcs);
    use_everything();
}

static void use_and_free_everything() {
    use_everything();
    lock_client_free(client), lock_client_free(onlooker);
    lock_server_free(server);
    rpcc_free(rpcc);
    rpcs_free(rpcs);
    _exit(0);
}

// Each exits with 1, so it passes only if its hook runs to the end.
CASE(calls_work_from_atexit_after_the_librarys_own_hook) {
    atexit(use_and_free_everything);
    set_up();
    exit(1);
}

CASE(calls_work_from_a_static_destructor) {
    set_up();
    static struct last_words {
        ~last_words() { use_and_free_everything(); }
    } words;
    exit(1);
}

static void *use_at_thread_exit(void *key) {
    use_everything();
    pthread_setspecific(*static_cast<pthread_key_t *>(key), key);
    return nullptr;
}

CASE(calls_work_from_a_thread_local_destructor) {
    pthread_key_t key;
    set_up();
    pthread_key_create(&key, [](void *) { use_and_free_everything(); });
    join(start_thread(use_at_thread_exit, &key));
    exit(1);
}

CASE(exit_does_not_wait_for_blocked_calls) {
    set_up();
    share_lock_1(onlooker);
    start_blocked_call(rpcc);
    start_blocked_acquire(client, onlooker);
    exit(0);
}

CASE(idle_cached_locks_go_back_at_exit) {
    server = start_lock_server("0");
    onlooker = lock_client_of(server);
    pid_t child = fork_child();
    if (child == 0) {
        client = caching_client_of(server);
        CHECK(!lock_client_acquire(client, 1) && !lock_client_release(client, 1));
        exit(0);
    }
    expect_clean_exit(child);
    // Well inside the child's lease.
    MUST(lock_client_acquire_timeout(onlooker, 1, PATIENCE_MS / 4));
}

static void connect_for_an_hour() { client = lock_client_at(lock_server_address(server), "lease=1h"); }

static void use_lock_2() { CHECK(!lock_client_acquire(client, 2) && !lock_client_release(client, 2)); }

// Runs the program in a child. If that left a session, the restarted server would wait an hour for it.
static void expect_no_session_after(void (*program)()) {
    server = start_lock_server("0?state=state");
    onlooker = lock_client_of(server);
    share_lock_1(onlooker);
    pid_t child = fork_child();
    if (child == 0) {
        program();
        exit(0);
    }
    expect_clean_exit(child);
    // The child's exit has left alone the client that it inherited.
    uint64_t token;
    MUST(lock_client_token(onlooker, 1, &token));
    lock_client_free(onlooker);
    lock_server_free(server);
    server = start_lock_server("0?state=state");
    onlooker = lock_client_of(server);
    MUST(lock_client_acquire_timeout(onlooker, 2, PATIENCE_MS));
}

CASE(exit_ends_a_session_that_holds_nothing) {
    expect_no_session_after([] {
        connect_for_an_hour();
        use_lock_2();
    });
}

CASE(a_release_from_a_static_destructor_ends_the_session) {
    expect_no_session_after([] {
        static struct holder {
            ~holder() { MUST(lock_client_release(client, 2)); }
        } made_before_the_client;
        connect_for_an_hour();
        MUST(lock_client_acquire(client, 2));
    });
}

CASE(a_client_that_an_exit_handler_makes_leaves_no_session) {
    expect_no_session_after([] {
        atexit([] {
            connect_for_an_hour();
            use_lock_2();
        });
        connect_for_an_hour();
    });
}

CASE(an_exit_handler_can_wait_for_a_thread_that_waits_for_a_lock) {
    static pthread_t waiter;
    atexit([] {
        MUST(lock_client_release(onlooker, 1));
        MUST(join_status(waiter));
        _exit(0);
    });
    server = start_lock_server("0");
    client = lock_client_of(server), onlooker = lock_client_of(server);
    share_lock_1(onlooker);
    waiter = start_blocked_acquire(client, onlooker);
    exit(1);
}
