/*
 Redis through hiredis: SET NX with an expiry, and a release that checks the owner.
 Redis has no queue, so a waiter tries again; the option is its pause in microseconds.
 */
#include <hiredis/hiredis.h>
#include <stdbool.h>
#include <stdlib.h>
#include <unistd.h>

#include "driver.h"

static const char RELEASE_SCRIPT[] =
    "return redis.call('GET', KEYS[1]) == ARGV[1] and redis.call('DEL', KEYS[1]) or 0";

struct client {
    redisContext *redis;
    int owner;
    long pause_us;
    /* NULL if the server has DELEX, which is faster. */
    redisReply *script_hash;
};

static redisReply *checked(client *self, redisReply *reply) {
    if (!reply || reply->type == REDIS_REPLY_ERROR) errx(1, "redis: %s", reply ? reply->str : self->redis->errstr);
    return reply;
}

client *connect_client(const char *port, long pause_us) {
    static client self;
    self = (client){redisConnect("127.0.0.1", atoi(port)), getpid(), pause_us, NULL};
    redisReply *delex = checked(&self, redisCommand(self.redis, "COMMAND INFO DELEX"));
    if (delex->element[0]->type == REDIS_REPLY_NIL) {
        self.script_hash = checked(&self, redisCommand(self.redis, "SCRIPT LOAD %s", RELEASE_SCRIPT));
    }
    freeReplyObject(delex);
    return &self;
}

void acquire(client *self, uint64_t lock) {
    for (;;) {
        redisReply *reply = checked(self, redisCommand(self->redis, "SET %d %d NX PX 10000", (int)lock, self->owner));
        bool granted = reply->type == REDIS_REPLY_STATUS;
        freeReplyObject(reply);
        if (granted) return;
        if (self->pause_us) usleep(self->pause_us);
    }
}

void release(client *self, uint64_t lock) {
    redisReply *reply = self->script_hash
        ? redisCommand(self->redis, "EVALSHA %s 1 %d %d", self->script_hash->str, (int)lock, self->owner)
        : redisCommand(self->redis, "DELEX %d IFEQ %d", (int)lock, self->owner);
    if (checked(self, reply)->integer != 1) errx(1, "redis: the lock was not ours to release");
    freeReplyObject(reply);
}

void close_client(client *self) {
    freeReplyObject(self->script_hash);
    redisFree(self->redis);
}
