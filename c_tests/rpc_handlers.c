/* What a handler can ask and say, where it runs, and what the server counts and logs. */
#include "rpc_fixture.h"

#include <errno.h>

enum { OWN = FIRST_FREE_PROCEDURE };
enum { ASKS, RETURNS_ENOENT, FAILS, REJECTS };

static int serve_as_told(void *user, yfs_unmarshall *args, yfs_marshall *result) {
    const yfs_call *call = rpcs_current_call();
    yfs_peer peer = {.size = sizeof peer};
    int32_t task;
    (void)user;
    unmarshall_i32(args, &task);
    if (unmarshall_done(args)) return YFS_BAD_ARGUMENTS;
    if (task == RETURNS_ENOENT) return -ENOENT;
    if (task == FAILS) return marshall_fail(result, "no such key");
    if (task == REJECTS) return unmarshall_fail(args, "the key is too long");
    MUST(rpcs_call_peer(call, &peer));
    CHECK(strcmp(peer.address, "unix") == 0 && !peer.name && peer.uid == getuid() && peer.pid == getpid());
    CHECK(!rpcs_call_abandoned(call) && rpcs_call_time_left(call) > 0);
    return marshall_i32(result, 7);
}

static void serve_as_told_deferred(void *user, yfs_unmarshall *args, yfs_call *call) {
    yfs_marshall *result = marshall_new();
    CHECK(rpcs_current_call() == call);
    rpcs_reply(call, serve_as_told(user, args, result), result);
    CHECK(!rpcs_current_call());
    marshall_free(result);
}

CASE(every_kind_of_handler_knows_its_caller_and_says_whether_it_ran) {
    yfs_rpcs *server = start_server_at("unix:rpc.sock");
    yfs_rpcc *client = bound_client(server);
    MUST(rpcs_reg(server, OWN, serve_as_told, NULL, NULL));
    MUST(rpcs_reg_inline(server, OWN + 1, serve_as_told, NULL, NULL));
    MUST(rpcs_reg_deferred(server, OWN + 2, serve_as_told_deferred, NULL, NULL));
    yfs_procedure_metrics metrics = {.size = sizeof metrics};
    for (uint32_t procedure = OWN; procedure < OWN + 3; procedure++) {
        int32_t answer = 0;
        CHECK(call_number(client, procedure, ASKS, &answer) == YFS_OK && answer == 7);
        EXPECT_ERROR(YFS_HANDLER, "returned -2", call_number(client, procedure, RETURNS_ENOENT, &answer));
        EXPECT_ERROR(YFS_HANDLER, "no such key", call_number(client, procedure, FAILS, &answer));
        EXPECT_ERROR(YFS_BAD_ARGUMENTS, "too long", call_number(client, procedure, REJECTS, &answer));
        EXPECT_ERROR(YFS_BAD_ARGUMENTS, "are needed", rpcc_call(client, procedure, NULL, NULL, PATIENCE_MS));
        MUST(rpcs_metrics(server, procedure, &metrics));
        CHECK(metrics.calls == 5 && metrics.errors == 4 && metrics.refusals + metrics.queued + metrics.running == 0);
        CHECK(metrics.time_count == 5 && metrics.time_buckets[6] == 5);
    }
    EXPECT(YFS_NOENT, rpcs_metrics(server, OWN + 3, &metrics));
    CHECK(!rpcs_current_call() && rpcs_call_time_left(NULL) == YFS_FOREVER && !rpcs_call_abandoned(NULL));
    rpcc_free(client);
    rpcs_free(server);
}

static int32_t stack_kib(void) {
    pthread_attr_t attributes;
    size_t bytes;
    CHECK(!pthread_getattr_np(pthread_self(), &attributes) && !pthread_attr_getstacksize(&attributes, &bytes));
    pthread_attr_destroy(&attributes);
    return (int32_t)(bytes >> 10);
}

static int serve_stack_size(void *user, yfs_unmarshall *args, yfs_marshall *result) {
    (void)user, (void)args;
    return marshall_i32(result, stack_kib());
}

static void expect_stacks(const char *address, int32_t pooled_kib, int32_t inline_kib) {
    yfs_rpcs *server = start_server_at(address);
    yfs_rpcc *client = bound_client(server);
    int32_t kib;
    MUST(rpcs_reg(server, OWN, serve_stack_size, NULL, NULL));
    CHECK(call_number(client, OWN, 0, &kib) == YFS_OK && kib >= pooled_kib && kib <= 4 * pooled_kib);
    MUST(rpcs_reg_inline(server, OWN, serve_stack_size, NULL, NULL));
    CHECK(call_number(client, OWN, 0, &kib) == YFS_OK && kib >= inline_kib);
    rpcc_free(client);
    rpcs_free(server);
}

CASE(a_handler_has_the_stack_of_the_processs_threads_or_the_one_asked_for) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 12 << 20);
    CHECK(!pthread_setattr_default_np(&attributes));
    pthread_attr_destroy(&attributes);
    expect_stacks("0", 12 << 10, 12 << 10);
    expect_stacks("0?stack=64MiB", 64 << 10, 64 << 10);
    expect_stacks("0?stack=256KiB", 256, 2 << 10);
}

static int misfits_logged, unknowns_logged, last_logged;

static void count_complaints(void *user, int level, const char *message) {
    (void)user, (void)level;
    if (strstr(message, "procedure 0x17: its arguments do not fit")) bump(&misfits_logged);
    if (strstr(message, "procedure 0x999: no such procedure")) bump(&unknowns_logged);
    if (strstr(message, "procedure 0x16")) bump(&last_logged);
}

CASE(a_wrong_call_is_logged_once_for_its_procedure) {
    MUST(yfs_set_log(YFS_LOG_WARN, count_complaints, NULL, NULL));
    yfs_rpcs *server = start_server();
    yfs_rpcc *client = bound_client(server);
    for (int round = 0; round < 3; round++) {
        EXPECT(YFS_BAD_ARGUMENTS, rpcc_call(client, ADD_ONE, NULL, NULL, PATIENCE_MS));
        EXPECT(YFS_NO_PROCEDURE, rpcc_call(client, 0x999, NULL, NULL, PATIENCE_MS));
    }
    EXPECT(YFS_BAD_ARGUMENTS, rpcc_call(client, JOIN, NULL, NULL, PATIENCE_MS));
    EVENTUALLY(peek(&last_logged));
    CHECK(peek(&misfits_logged) == 1 && peek(&unknowns_logged) == 1);
    rpcc_free(client);
    rpcs_free(server);
}

CASE(a_result_that_is_misread_is_not_said_not_to_have_run) {
    yfs_rpcs *server = start_server();
    yfs_rpcc *client = bound_client(server);
    yfs_marshall *args = marshall_new();
    yfs_unmarshall *result;
    uint64_t too_wide;
    char *metrics;
    marshall_i32(args, 1);
    MUST(rpcc_call(client, ADD_ONE, args, &result, PATIENCE_MS));
    EXPECT_ERROR(YFS_BAD_REPLY, "8 bytes are needed", unmarshall_u64(result, &too_wide));
    EXPECT(YFS_BAD_REPLY, unmarshall_done(result));
    MUST(rpcs_metrics_text(server, &metrics));
    CHECK(strstr(metrics, "\nyfs_rpc_calls_total{procedure=\"0x17\"} 1\n"));
    free(metrics);
    unmarshall_free(result);
    marshall_free(args);
    rpcc_free(client);
    rpcs_free(server);
}
