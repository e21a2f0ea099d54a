/*
 Redis through hiredis: SET NX with an expiry, and a release that checks the owner. The address is a
 port or a socket's path. hiredis cannot share a connection, so each thread has its own.
 */
#include <hiredis/hiredis.h>
#include <stdbool.h>
#include <stdlib.h>
#include <unistd.h>

#include "driver.h"

/* The option. Redis has no queue, so a waiter tries again. */
enum manner { RETRY_AT_ONCE, RETRY_AFTER_1_MS, RELEASE_UNAWAITED, RELEASE_WITH_NEXT_ACQUIRE };

static const char RELEASE_SCRIPT[] =
    "return redis.call('GET', KEYS[1]) == ARGV[1] and redis.call('DEL', KEYS[1]) or 0";

static const char *address;
static enum manner manner;

static _Thread_local struct {
    redisContext *redis;
    int owner;
    /* NULL if the server has DELEX, which is faster. */
    redisReply *script_hash;
    bool release_is_unconfirmed;
} own;

static redisReply *checked(redisReply *reply) {
    if (!reply || reply->type == REDIS_REPLY_ERROR) errx(1, "redis: %s", reply ? reply->str : own.redis->errstr);
    return reply;
}

/* It first sends whatever is appended. */
static redisReply *next_reply(void) {
    void *reply = NULL;
    redisGetReply(own.redis, &reply);
    return checked(reply);
}

static void connect_thread(void) {
    own.redis = *address == '/' ? redisConnectUnix(address) : redisConnect("127.0.0.1", atoi(address));
    own.owner = gettid();
    redisReply *delex = checked(redisCommand(own.redis, "COMMAND INFO DELEX"));
    if (delex->element[0]->type == REDIS_REPLY_NIL) {
        own.script_hash = checked(redisCommand(own.redis, "SCRIPT LOAD %s", RELEASE_SCRIPT));
    }
    freeReplyObject(delex);
}

static void confirm_release(void) {
    if (!own.release_is_unconfirmed) return;
    redisReply *reply = next_reply();
    if (reply->integer != 1) errx(1, "redis: the lock was not ours to release");
    freeReplyObject(reply);
    own.release_is_unconfirmed = false;
}

client *connect_client(const char *where, long option) {
    address = where;
    manner = option;
    return NULL;
}

void acquire(client *self, uint64_t lock) {
    (void)self;
    if (!own.redis) connect_thread();
    for (;;) {
        redisAppendCommand(own.redis, "SET %d %d NX PX 10000", (int)lock, own.owner);
        confirm_release();
        redisReply *reply = next_reply();
        bool granted = reply->type == REDIS_REPLY_STATUS;
        freeReplyObject(reply);
        if (granted) return;
        if (manner == RETRY_AFTER_1_MS) usleep(1000);
    }
}

void release(client *self, uint64_t lock) {
    (void)self;
    if (own.script_hash) {
        redisAppendCommand(own.redis, "EVALSHA %s 1 %d %d", own.script_hash->str, (int)lock, own.owner);
    } else {
        redisAppendCommand(own.redis, "DELEX %d IFEQ %d", (int)lock, own.owner);
    }
    own.release_is_unconfirmed = true;
    if (manner == RELEASE_UNAWAITED) {
        for (int done = 0; !done;) {
            if (redisBufferWrite(own.redis, &done) != REDIS_OK) checked(NULL);
        }
    } else if (manner != RELEASE_WITH_NEXT_ACQUIRE) {
        confirm_release();
    }
}

void close_client(client *self) {
    (void)self;
    confirm_release();
    freeReplyObject(own.script_hash);
    redisFree(own.redis);
}
