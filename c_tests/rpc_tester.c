/* Calls: what the lab's rpctest covers, with executions counted under loss. */
#include "rpc_fixture.h"

#include <arpa/inet.h>
#include <malloc.h>

enum { THREADS = 10, CALLS_PER_THREAD = 200 };

static int call_join(yfs_rpcc *client, const char *left, const char *right, yfs_unmarshall **result) {
    yfs_marshall *args = marshall_new();
    marshall_string(args, left, strlen(left));
    marshall_string(args, right, strlen(right));
    int status = rpcc_call(client, JOIN, args, result, PATIENCE_MS);
    marshall_free(args);
    return status;
}

static int call_make_string(yfs_rpcc *client, uint32_t wanted) {
    yfs_marshall *args = marshall_new();
    yfs_unmarshall *result = NULL;
    const char *text;
    size_t length;
    marshall_u32(args, wanted);
    int status = rpcc_call(client, MAKE_STRING, args, &result, PATIENCE_MS);
    if (status == YFS_OK) CHECK(!unmarshall_string(result, &text, &length) && length == wanted && text[length - 1] == 'x');
    unmarshall_free(result);
    marshall_free(args);
    return status;
}

CASE(small_and_large_messages_go_both_ways) {
    yfs_rpcs *server = start_server();
    yfs_rpcc *client = bound_client(server);
    yfs_unmarshall *result;
    const char *text;
    size_t length;
    MUST(call_join(client, "hello", " goodbye", &result));
    CHECK(!unmarshall_string(result, &text, &length) && length == 13 && memcmp(text, "hello goodbye", 13) == 0);
    unmarshall_free(result);

    char *large = memset(calloc(1000001, 1), 'y', 1000000);
    MUST(call_join(client, large, "z", &result));
    CHECK(!unmarshall_string(result, &text, &length) && length == 1000001);
    CHECK(memcmp(text, large, 1000000) == 0 && text[1000000] == 'z');
    unmarshall_free(result);
    free(large);

    MUST(call_make_string(client, 70000));
    EXPECT_ERROR(YFS_HANDLER, "limited", call_make_string(client, 11 << 20));
    rpcc_free(client);
    rpcs_free(server);
}

static int serve_status(void *user, yfs_unmarshall *args, yfs_marshall *result) {
    int32_t status;
    (void)user;
    MUST(unmarshall_i32(args, &status));
    marshall_i32(result, 7);
    return status;
}

CASE(a_handlers_status_arrives_but_never_passes_for_the_librarys) {
    yfs_rpcs *server = start_server();
    yfs_rpcc *client = bound_client(server);
    int32_t answer = 0;
    MUST(rpcs_reg(server, FIRST_FREE_PROCEDURE, serve_status, NULL, NULL));
    EXPECT(YFS_IOERR, call_number(client, FIRST_FREE_PROCEDURE, YFS_IOERR, &answer));
    CHECK(answer == 7);
    EXPECT_ERROR(YFS_HANDLER, "-8", call_number(client, FIRST_FREE_PROCEDURE, YFS_UNREACHABLE, &answer));
    rpcc_free(client);
    rpcs_free(server);
}

CASE(wrong_calls_fail_and_the_server_carries_on) {
    yfs_rpcs *server = start_server();
    yfs_rpcc *client = bound_client(server);
    yfs_marshall *args = marshall_new();
    yfs_unmarshall *result = NULL;
    EXPECT_ERROR(YFS_BAD_ARGUMENTS, "are needed", rpcc_call(client, ADD_ONE, NULL, &result, PATIENCE_MS));
    marshall_i32(args, 1000);
    EXPECT_ERROR(YFS_BAD_ARGUMENTS, "a count of 1000", rpcc_call(client, JOIN, args, &result, PATIENCE_MS));
    marshall_i32(args, 2);
    EXPECT_ERROR(YFS_BAD_ARGUMENTS, "left over", rpcc_call(client, ADD_ONE, args, &result, PATIENCE_MS));
    EXPECT_ERROR(YFS_NO_PROCEDURE, "0x999", rpcc_call(client, 0x999, args, &result, PATIENCE_MS));
    marshall_string(args, NULL, 1);
    EXPECT_ERROR(YFS_INVALID, "bytes is NULL", rpcc_call(client, ADD_ONE, args, &result, PATIENCE_MS));
    CHECK(result == NULL);
    expect_service(client);
    marshall_free(args);
    rpcc_free(client);
    rpcs_free(server);
}

CASE(binding_to_a_dead_port_fails) {
    /* Bound but not listening, so nobody else can take the port. */
    struct sockaddr_in dead = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t size = sizeof dead;
    int holder = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(!bind(holder, (struct sockaddr *)&dead, size) && !getsockname(holder, (struct sockaddr *)&dead, &size));
    char port[8];
    snprintf(port, sizeof port, "%d", ntohs(dead.sin_port));
    yfs_rpcc *client;
    MUST(rpcc_new(port, &client));
    EXPECT(YFS_BIND, rpcc_call(client, ADD_ONE, NULL, NULL, PATIENCE_MS));
    EXPECT_ERROR(YFS_UNREACHABLE, port, rpcc_bind(client, 100));
    rpcc_free(client);
}

static void *add_many(void *client) {
    for (int32_t number = 0, answer; number < CALLS_PER_THREAD; number++) {
        int slowly = number % 2;
        MUST(call_number(client, slowly ? ADD_TWO_SLOWLY : ADD_ONE, number, &answer));
        CHECK(answer == number + 1 + slowly);
    }
    return NULL;
}

/* On stacks as small as those of the lab's rpctest. */
static void share_two_clients(yfs_rpcs *server, void *(*body)(void *)) {
    yfs_rpcc *clients[] = {bound_client(server), bound_client(server)};
    pthread_t threads[THREADS];
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 32 << 10);
    for (int i = 0; i < THREADS; i++) CHECK(!pthread_create(&threads[i], &small, body, clients[i % 2]));
    for (int i = 0; i < THREADS; i++) join(threads[i]);
    pthread_attr_destroy(&small);
    rpcc_free(clients[0]);
    rpcc_free(clients[1]);
}

CASE(threads_that_share_a_client_each_get_their_own_reply) {
    yfs_rpcs *server = start_server();
    share_two_clients(server, add_many);
    rpcs_free(server);
}

static int executions[THREADS * CALLS_PER_THREAD], calls_made, connections_cut;

static int serve_count(void *user, yfs_unmarshall *args, yfs_marshall *result) {
    int32_t call;
    (void)user;
    MUST(unmarshall_i32(args, &call));
    bump(&executions[call]);
    return marshall_i32(result, ~call);
}

static void *count_many(void *client) {
    for (int i = 0; i < CALLS_PER_THREAD; i++) {
        int32_t call = bump(&calls_made) - 1, answer;
        MUST(call_number(client, FIRST_FREE_PROCEDURE, call, &answer));
        CHECK(answer == ~call);
    }
    return NULL;
}

static void count_cuts(void *user, int level, const char *message) {
    (void)user, (void)level;
    if (strstr(message, "RPC_LOSSY")) bump(&connections_cut);
}

static yfs_rpcs *start_lossy_counter(void) {
    setenv("RPC_LOSSY", "5", 1);
    MUST(yfs_set_log(YFS_LOG_DEBUG, count_cuts, NULL, NULL));
    yfs_rpcs *server = start_server();
    MUST(rpcs_reg(server, FIRST_FREE_PROCEDURE, serve_count, NULL, NULL));
    return server;
}

CASE(under_loss_every_call_runs_exactly_once) {
    yfs_rpcs *server = start_lossy_counter();
    share_two_clients(server, count_many);
    rpcs_free(server);
    for (int call = 0; call < THREADS * CALLS_PER_THREAD; call++) CHECK(executions[call] == 1);
    CHECK(connections_cut >= 10);
}

CASE(without_retransmission_a_cut_call_fails_and_is_not_run_again) {
    yfs_rpcs *server = start_lossy_counter();
    char address[64];
    snprintf(address, sizeof address, "%s?retransmit=off", rpcs_address(server));
    yfs_rpcc *client;
    MUST(rpcc_new(address, &client));
    CHECK(rpcc_id(client) == 0 && rpcc_islossy(client));
    EVENTUALLY(rpcc_bind(client, PATIENCE_MS) == YFS_OK);
    int failures = 0;
    for (int32_t call = 0, answer; call < 1000; call++) {
        int status = call_number(client, FIRST_FREE_PROCEDURE, call, &answer);
        CHECK(status == YFS_OK ? peek(&executions[call]) == 1 : status == YFS_TIMEOUT);
        failures += status != YFS_OK;
    }
    rpcc_free(client);
    rpcs_free(server);
    for (int call = 0; call < 1000; call++) CHECK(executions[call] <= 1);
    CHECK(failures > 0);
}

CASE(a_restarted_server_refuses_old_clients_and_serves_new_ones) {
    yfs_rpcs *server = start_server();
    yfs_rpcc *old = bound_client(server);
    char *address = strdup(rpcs_address(server));
    int32_t answer;
    expect_service(old);
    rpcs_free(server);
    server = start_server_at(address);
    EXPECT(YFS_SERVER_RESTARTED, call_number(old, ADD_ONE, 1, &answer));
    EXPECT(YFS_BIND, rpcc_bind(old, PATIENCE_MS));
    share_two_clients(server, add_many);
    rpcc_free(old);
    rpcs_free(server);
    free(address);
}

static size_t heap_in_use(void) {
    struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}

CASE(acknowledged_replies_are_freed) {
    yfs_rpcs *server = start_server();
    yfs_rpcc *client = bound_client(server);
    size_t before = heap_in_use();
    for (int i = 0; i < 100; i++) MUST(call_make_string(client, 250000));
    CHECK(heap_in_use() < before + 10000000);
    rpcc_free(client);
    rpcs_free(server);
}

CASE(an_unreachable_end_times_out_and_recovers) {
    yfs_rpcs *server = start_server();
    yfs_rpcc *client = bound_client(server);
    MUST(rpcc_set_reachable(client, false));
    EXPECT(YFS_UNREACHABLE, rpcc_call(client, WAIT, NULL, NULL, 50));
    MUST(rpcc_set_reachable(client, true));
    expect_service(client);
    CHECK(peek(&waits_begun) == 0);
    bump(&waits_allowed);
    MUST(rpcs_set_reachable(server, false));
    EXPECT(YFS_TIMEOUT, rpcc_call(client, WAIT, NULL, NULL, 50));
    MUST(rpcs_set_reachable(server, true));
    expect_service(client);
    rpcc_free(client);
    rpcs_free(server);
}

CASE(a_late_reply_does_not_answer_the_next_call) {
    yfs_rpcs *server = start_server();
    yfs_rpcc *client = bound_client(server);
    EXPECT_ERROR(YFS_TIMEOUT, "may have run", rpcc_call(client, WAIT, NULL, NULL, 20));
    bump(&waits_allowed);
    add_many(client);
    rpcc_free(client);
    rpcs_free(server);
}

CASE(a_unix_socket_serves_like_a_port) {
    yfs_rpcs *server = start_server_at("unix:rpc.sock");
    yfs_rpcc *client = bound_client(server);
    CHECK(rpcs_port(server) == 0 && rpcc_id(client) != 0);
    expect_service(client);
    rpcc_free(client);
    rpcs_free(server);
}
