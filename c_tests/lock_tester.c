/* The lab's five lock tests, against any lock server: lock_tester [host:]port [1-5]
 *
 * It makes only acquire and release calls, so a server built on the lab's library can be tested too. */
#define _POSIX_C_SOURCE 200809L
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <yfs.h>

enum { CLIENTS = 6, ROUNDS = 10, LOCK_A = 1, LOCK_B = 2 };

static yfs_lock_client *clients[CLIENTS];
static int holders[LOCK_B + 1];

static void check(int status, const char *action, uint64_t lid) {
    if (status == YFS_OK) return;
    fprintf(stderr, "error: %s %016" PRIx64 " gave %d: %s\n", action, lid, status, yfs_last_error());
    exit(1);
}

static void acquire(int client, uint64_t lid) {
    check(lock_client_acquire(clients[client], lid), "acquire", lid);
    if (__atomic_fetch_add(&holders[lid], 1, __ATOMIC_SEQ_CST) != 0) {
        fprintf(stderr, "error: server granted %016" PRIx64 " twice\n", lid);
        exit(1);
    }
}

static void release(int client, uint64_t lid) {
    __atomic_fetch_sub(&holders[lid], 1, __ATOMIC_SEQ_CST);
    check(lock_client_release(clients[client], lid), "release", lid);
}

struct worker {
    pthread_t thread;
    int test, number, client;
};

static void *hold_for_a_second(void *argument) {
    const struct worker *worker = argument;
    printf("test2: client %d asks for a\n", worker->client);
    acquire(worker->client, LOCK_A);
    printf("test2: client %d has a\n", worker->client);
    sleep(1);
    release(worker->client, LOCK_A);
    printf("test2: client %d has released a\n", worker->client);
    return NULL;
}

static void *take_repeatedly(void *argument) {
    const struct worker *worker = argument;
    for (int round = 0; round < ROUNDS; round++) {
        acquire(worker->client, LOCK_A);
        printf("test%d: thread %d has a through client %d\n", worker->test, worker->number, worker->client);
        release(worker->client, LOCK_A);
    }
    return NULL;
}

/* Thread i works through client i / threads_per_client. */
static void run_threads(int test, int threads, int threads_per_client, void *(*body)(void *)) {
    struct worker workers[CLIENTS];
    for (int i = 0; i < threads; i++) {
        workers[i] = (struct worker){.test = test, .number = i, .client = i / threads_per_client};
        int error = pthread_create(&workers[i].thread, NULL, body, &workers[i]);
        if (error) {
            fprintf(stderr, "error: cannot start a thread: %s\n", strerror(error));
            exit(1);
        }
    }
    for (int i = 0; i < threads; i++) pthread_join(workers[i].thread, NULL);
}

static void run_test(int test) {
    switch (test) {
    case 1:
        puts("test1: one client takes a twice, then a and b together");
        for (int round = 0; round < 2; round++) {
            acquire(0, LOCK_A);
            release(0, LOCK_A);
        }
        acquire(0, LOCK_A);
        acquire(0, LOCK_B);
        release(0, LOCK_B);
        release(0, LOCK_A);
        break;
    case 2: run_threads(test, CLIENTS, 1, hold_for_a_second); break;
    case 3: run_threads(test, CLIENTS, 1, take_repeatedly); break;
    case 4: run_threads(test, 2, 2, take_repeatedly); break;
    case 5: run_threads(test, CLIENTS, 5, take_repeatedly); break;
    }
}

int main(int argc, char **argv) {
    int first = 1, last = 5;
    if (argc == 3 && strlen(argv[2]) == 1 && strchr("12345", argv[2][0])) {
        first = last = atoi(argv[2]);
    } else if (argc != 2 || argv[1][0] == '-') {
        fprintf(stderr, "usage: %s [host:]port [1-5]\n", argv[0]);
        return 1;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);

    puts("simple lock client");
    for (int i = 0; i < CLIENTS; i++) {
        if (lock_client_new(argv[1], &clients[i]) != YFS_OK) {
            fprintf(stderr, "error: %s\n", yfs_last_error());
            return 1;
        }
    }
    for (int test = first; test <= last; test++) run_test(test);
    for (int i = 0; i < CLIENTS; i++) lock_client_free(clients[i]);
    printf("%s: passed all tests successfully\n", argv[0]);
    return 0;
}
