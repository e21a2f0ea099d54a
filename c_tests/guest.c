/* The library in someone else's process: forks, signals, cancellation and other programs. */
#include "lock_fixture.h"
#include "rpc_fixture.h"

#include <signal.h>

static yfs_rpcs *rpcs;
static yfs_rpcc *rpcc;
static yfs_lock_server *server;
static yfs_lock_client *holder, *waiter, *onlooker;

/* Starts every kind of thread and descriptor that the library has. Lock 1 is held shared. */
static void set_up(void) {
    int fd;
    rpcs = start_server();
    rpcc = bound_client(rpcs);
    expect_service(rpcc);
    server = start_lock_server("unix:locks.sock?state=state");
    holder = lock_client_of(server), waiter = caching_client_of(server), onlooker = lock_client_of(server);
    MUST(lock_client_fd(waiter, &fd));
    share_lock_1(holder);
}

static void tear_down(void) {
    lock_client_free(holder), lock_client_free(waiter), lock_client_free(onlooker);
    lock_server_free(server);
    rpcc_free(rpcc);
    rpcs_free(rpcs);
}

CASE(after_a_fork_old_handles_fail_new_ones_work_and_the_parent_is_untouched) {
    set_up();
    CHECK(!lock_client_acquire(waiter, 2) && !lock_client_release(waiter, 2));
    pthread_t call = start_blocked_call(rpcc), acquire = start_blocked_acquire(waiter, onlooker);
    uint64_t token;
    pid_t child = fork_child();
    if (child == 0) {
        EXPECT_ERROR(YFS_FORKED, "fork", lock_client_release(holder, 1));
        EXPECT(YFS_FORKED, lock_client_token(holder, 1, &token));
        EXPECT(YFS_FORKED, lock_client_acquire(waiter, 2));
        EXPECT(YFS_FORKED, rpcc_call(rpcc, ADD_ONE, NULL, NULL, YFS_FOREVER));
        EXPECT(YFS_FORKED, rpcs_stop(rpcs, YFS_FOREVER));
        yfs_lock_client *fresh = lock_client_of(server);
        yfs_rpcc *fresh_rpcc = bound_client(rpcs);
        tear_down();
        CHECK(!is_free(fresh, "1", YFS_EXCLUSIVE) && is_free(fresh, "3", YFS_EXCLUSIVE));
        expect_service(fresh_rpcc);
        lock_client_free(fresh);
        rpcc_free(fresh_rpcc);
        exit(0);
    }
    expect_clean_exit(child);
    bump(&waits_allowed);
    MUST(join_status(call));
    MUST(lock_client_token(holder, 1, &token));
    MUST(lock_client_release(holder, 1));
    MUST(join_status(acquire));
    lock_client_free(lock_client_of(server));
    tear_down();
}

CASE(a_forked_child_cannot_touch_the_words_that_it_shares_with_its_parent) {
    set_up();
    /* From its second take on, each of these locks comes with a word. */
    for (uint64_t round = 0; round < 6; round++) {
        CHECK(!lock_client_acquire(holder, 2 + round % 2) && !lock_client_release(holder, 2 + round % 2));
    }
    MUST(lock_client_acquire(holder, 2));
    pid_t child = fork_child();
    if (child == 0) {
        EXPECT(YFS_FORKED, lock_client_release(holder, 2));
        EXPECT(YFS_FORKED, lock_client_acquire(holder, 3));
        tear_down();
        exit(0);
    }
    expect_clean_exit(child);
    CHECK(!is_free(onlooker, "2", YFS_EXCLUSIVE) && is_free(onlooker, "3", YFS_EXCLUSIVE));
    MUST(lock_client_release(holder, 2));
    tear_down();
}

static int stop_churning;

static void *churn(void *client) {
    while (!peek(&stop_churning)) CHECK(!lock_client_acquire(client, 2) && !lock_client_release(client, 2));
    return NULL;
}

CASE(a_fork_amid_busy_threads_inherits_no_locked_mutex) {
    set_up();
    pthread_t first = start_thread(churn, waiter), second = start_thread(churn, onlooker);
    for (int round = 0; round < 10; round++) {
        pid_t child = fork_child();
        if (child == 0) {
            yfs_lock_client *fresh = caching_client_of(server);
            tear_down();
            MUST(lock_client_acquire(fresh, 3));
            lock_client_free(fresh);
            _exit(0);
        }
        expect_clean_exit(child);
    }
    bump(&stop_churning);
    join(first), join(second);
    tear_down();
}

CASE(a_peer_that_closes_raises_no_sigpipe) {
    signal(SIGPIPE, SIG_DFL);
    /* On a Unix socket the very first send to a closed peer would raise it. */
    rpcs = start_server_at("unix:rpc.sock");
    rpcc = bound_client(rpcs);
    rpcs_free(rpcs);
    EXPECT(YFS_TIMEOUT, rpcc_call(rpcc, ADD_ONE, NULL, NULL, 50));
    rpcc_free(rpcc);
}

CASE(signal_dispositions_and_the_callers_mask_stay_the_hosts) {
    void (*before[SIGSYS + 1])(int);
    struct sigaction action;
    sigset_t mask;
    sigemptyset(&mask);
    pthread_sigmask(SIG_SETMASK, &mask, NULL);
    for (int number = 1; number <= SIGSYS; number++) sigaction(number, NULL, &action), before[number] = action.sa_handler;
    set_up();
    pthread_sigmask(SIG_SETMASK, NULL, &mask);
    for (int number = 1; number <= SIGSYS; number++) {
        CHECK(!sigaction(number, NULL, &action) && action.sa_handler == before[number]);
        CHECK(!sigismember(&mask, number));
    }
    tear_down();
}

CASE(library_threads_leave_signals_to_sigwait) {
    /* Blocked only afterwards, so that no thread inherits it. One that took the signal would die of it. */
    set_up();
    sigset_t wanted;
    int taken;
    sigemptyset(&wanted);
    sigaddset(&wanted, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &wanted, NULL);
    kill(getpid(), SIGTERM);
    expect_service(rpcc);
    CHECK(is_free(onlooker, "2", YFS_EXCLUSIVE));
    CHECK(!sigwait(&wanted, &taken) && taken == SIGTERM);
    tear_down();
}

static int signals_taken;

static void count_signal(int number) {
    (void)number;
    bump(&signals_taken);
}

static int serve_crash(void *user, yfs_unmarshall *args, yfs_marshall *result) {
    (void)user, (void)args, (void)result;
    return raise(SIGSEGV);
}

CASE(a_crash_in_a_handler_reaches_the_hosts_crash_reporter) {
    set_up();
    signal(SIGSEGV, count_signal);
    MUST(rpcs_reg(rpcs, WAIT, serve_crash, NULL, NULL));
    MUST(rpcc_call(rpcc, WAIT, NULL, NULL, PATIENCE_MS));
    CHECK(signals_taken == 1);
    tear_down();
}

static int deadlines_met;

static void *time_out_twice(void *unused) {
    long start = now_ms();
    EXPECT(YFS_TIMEOUT, rpcc_call(rpcc, WAIT, NULL, NULL, 100));
    EXPECT(YFS_RETRY, ANSWER(lock_client_acquire_timeout(onlooker, 1, 100)));
    CHECK(now_ms() - start >= 199);
    bump(&deadlines_met);
    return unused;
}

CASE(signals_neither_fail_a_call_nor_move_its_deadline) {
    set_up();
    struct sigaction without_restart = {.sa_handler = count_signal};
    sigaction(SIGUSR1, &without_restart, NULL);
    pthread_t patient = start_blocked_acquire(waiter, onlooker), timed = start_thread(time_out_twice, NULL);
    /* A wait that began anew at each signal would never end. */
    EVENTUALLY((pthread_kill(patient, SIGUSR1), pthread_kill(timed, SIGUSR1), peek(&deadlines_met)));
    join(timed);
    CHECK(peek(&signals_taken) > 0);
    MUST(lock_client_release(holder, 1));
    MUST(join_status(patient));
    bump(&waits_allowed);
    tear_down();
}

static int calls_completed;

static void *call_then_notice_cancellation(void *unused) {
    MUST(rpcc_call(rpcc, WAIT, NULL, NULL, YFS_FOREVER));
    MUST(lock_client_acquire(waiter, 1));
    bump(&calls_completed);
    pthread_testcancel();
    return unused;
}

CASE(pthread_cancel_waits_until_the_call_returns) {
    set_up();
    pthread_t thread = start_thread(call_then_notice_cancellation, NULL);
    EVENTUALLY(peek(&waits_begun));
    pthread_cancel(thread);
    bump(&waits_allowed);
    EVENTUALLY(!is_free(onlooker, "1", YFS_SHARED));
    MUST(lock_client_release(holder, 1));
    CHECK(join(thread) == PTHREAD_CANCELED && calls_completed == 1);
    tear_down();
}

static int descriptors_of_another_program(void) {
    int count = 0;
    FILE *listing = popen("ls /proc/self/fd | wc -l", "r");
    CHECK(fscanf(listing, "%d", &count) == 1 && pclose(listing) == 0 && count >= 3);
    return count;
}

CASE(another_program_inherits_no_descriptor) {
    int before = descriptors_of_another_program();
    set_up();
    CHECK(descriptors_of_another_program() == before);
    tear_down();
}
