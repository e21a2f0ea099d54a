/* A server with the procedures of the lab's rpctest, and one that waits to be let go. */
#ifndef YFS_TEST_RPC_FIXTURE_H
#define YFS_TEST_RPC_FIXTURE_H

#include "check.h"

enum { JOIN = 22, ADD_ONE, ADD_TWO_SLOWLY, MAKE_STRING, WAIT, FIRST_FREE_PROCEDURE };

static int waits_begun, waits_allowed;

static int serve_join(void *user, yfs_unmarshall *args, yfs_marshall *result) {
    const char *left, *right;
    size_t left_length, right_length;
    (void)user;
    unmarshall_string(args, &left, &left_length);
    unmarshall_string(args, &right, &right_length);
    if (unmarshall_done(args)) return YFS_BAD_ARGUMENTS;
    marshall_u32(result, (uint32_t)(left_length + right_length));
    marshall_raw(result, left, left_length);
    return marshall_raw(result, right, right_length);
}

static int serve_add_one(void *user, yfs_unmarshall *args, yfs_marshall *result) {
    int32_t number;
    (void)user;
    unmarshall_i32(args, &number);
    return unmarshall_done(args) ? YFS_BAD_ARGUMENTS : marshall_i32(result, number + 1);
}

static int serve_add_two_slowly(void *user, yfs_unmarshall *args, yfs_marshall *result) {
    int32_t number;
    (void)user;
    MUST(unmarshall_i32(args, &number));
    usleep(number * 37 % 500);
    return marshall_i32(result, number + 2);
}

static int serve_make_string(void *user, yfs_unmarshall *args, yfs_marshall *result) {
    uint32_t length;
    (void)user;
    MUST(unmarshall_u32(args, &length));
    char *text = (char *)memset(malloc(length), 'x', length);
    marshall_string(result, text, length);
    free(text);
    return YFS_OK;
}

static int serve_wait(void *user, yfs_unmarshall *args, yfs_marshall *result) {
    (void)user, (void)args, (void)result;
    bump(&waits_begun);
    EVENTUALLY(peek(&waits_allowed));
    return YFS_OK;
}

static inline yfs_rpcs *start_server_at(const char *address) {
    yfs_rpcs *server;
    MUST(rpcs_new(address, &server));
    MUST(rpcs_reg(server, JOIN, serve_join, NULL, NULL));
    MUST(rpcs_reg(server, ADD_ONE, serve_add_one, NULL, NULL));
    MUST(rpcs_reg(server, ADD_TWO_SLOWLY, serve_add_two_slowly, NULL, NULL));
    MUST(rpcs_reg(server, MAKE_STRING, serve_make_string, NULL, NULL));
    MUST(rpcs_reg(server, WAIT, serve_wait, NULL, NULL));
    return server;
}

static inline yfs_rpcs *start_server(void) { return start_server_at("0"); }

static inline yfs_rpcc *bound_client(const yfs_rpcs *server) {
    yfs_rpcc *client;
    MUST(rpcc_new(rpcs_address(server), &client));
    MUST(rpcc_bind(client, PATIENCE_MS));
    return client;
}

/* Calls a procedure from one number to another. */
static inline int call_number(yfs_rpcc *client, uint32_t procedure, int32_t number, int32_t *answer) {
    yfs_marshall *args = marshall_new();
    yfs_unmarshall *result = NULL;
    marshall_i32(args, number);
    int status = rpcc_call(client, procedure, args, &result, PATIENCE_MS);
    if (status >= 0) {
        unmarshall_i32(result, answer);
        MUST(unmarshall_done(result));
    }
    unmarshall_free(result);
    marshall_free(args);
    return status;
}

static inline void expect_service(yfs_rpcc *client) {
    int32_t answer;
    MUST(call_number(client, ADD_ONE, 41, &answer));
    CHECK(answer == 42);
}

static inline void *call_wait(void *client) {
    return as_result(rpcc_call((yfs_rpcc *)client, WAIT, NULL, NULL, YFS_FOREVER));
}

/* Returns once the call has reached its handler. */
static inline pthread_t start_blocked_call(yfs_rpcc *client) {
    int before = peek(&waits_begun);
    pthread_t thread = start_thread(call_wait, client);
    EVENTUALLY(peek(&waits_begun) > before);
    return thread;
}

#endif
