/* What the C and C++ tests share. Include it first.
 *
 * CASE(name) { ... } defines a case. The program runs the case named by its argument, or lists them.
 * A program with its own main defines NO_CASES. */
#ifndef YFS_TEST_CHECK_H
#define YFS_TEST_CHECK_H

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
#include <yfs.h>
#if __has_include(<valgrind/valgrind.h>)
#include <valgrind/valgrind.h>
#else
#define VALGRIND_CLO_CHANGE(option)
#endif

/* For a wait that must succeed: only a hang takes this long. */
#define PATIENCE_MS 120000

#define FAIL(...) \
    (fprintf(stderr, "%s:%d: ", __FILE__, __LINE__), fprintf(stderr, __VA_ARGS__), fputc('\n', stderr), _exit(1))
#define CHECK(condition) ((condition) ? (void)0 : FAIL("not true: %s", #condition))
#define EXPECT(status, call) \
    do { \
        int got_ = (call); \
        if (got_ != (status)) FAIL("%s gave %d, not %s (last error: %s)", #call, got_, #status, yfs_last_error()); \
    } while (0)
#define MUST(call) EXPECT(YFS_OK, call)
#define EXPECT_ERROR(status, words, call) \
    do { \
        EXPECT(status, call); \
        if (!strstr(yfs_last_error(), words)) FAIL("\"%s\" is not in \"%s\"", words, yfs_last_error()); \
    } while (0)
#define EVENTUALLY(condition) \
    for (long deadline_ = now_ms() + PATIENCE_MS; !(condition); usleep(1000)) \
        if (now_ms() > deadline_) FAIL("never true: %s", #condition)

static inline long now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

/* Counters that threads share. */
static inline int bump(int *counter) { return __atomic_add_fetch(counter, 1, __ATOMIC_SEQ_CST); }
static inline int peek(const int *counter) { return __atomic_load_n(counter, __ATOMIC_SEQ_CST); }
/* As a yfs_destroy_fn. */
static inline void count_destruction(void *counter) { bump((int *)counter); }

static inline pthread_t start_thread(void *(*body)(void *), void *argument) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, body, argument) == 0);
    return thread;
}

static inline void *join(pthread_t thread) {
    void *result;
    CHECK(pthread_join(thread, &result) == 0);
    return result;
}

/* For a thread whose result is a status. */
static inline void *as_result(int status) { return (void *)(intptr_t)status; }
static inline int join_status(pthread_t thread) { return (int)(intptr_t)join(thread); }

/* What the parent's other threads had is leaked in any child. */
static inline pid_t fork_child(void) {
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        VALGRIND_CLO_CHANGE("--leak-check=no");
    }
    return child;
}

static inline void expect_clean_exit(pid_t child) {
    int status;
    CHECK(waitpid(child, &status, 0) == child);
    if (status != 0) FAIL("the child ended with wait status %#x", status);
}

#ifndef NO_CASES
static struct test_case {
    const char *name;
    void (*run)(void);
    struct test_case *next;
} *test_cases;

#define CASE(name) \
    static void name(void); \
    __attribute__((constructor)) static void add_##name(void) { \
        static struct test_case entry = {#name, name, NULL}; \
        entry.next = test_cases; \
        test_cases = &entry; \
    } \
    static void name(void)

int main(int argc, char **argv) {
    for (struct test_case *entry = test_cases; entry; entry = entry->next) {
        if (argc == 1) {
            puts(entry->name);
        } else if (strcmp(argv[1], entry->name) == 0) {
            entry->run();
            return 0;
        }
    }
    if (argc > 1) FAIL("no case is named %s", argv[1]);
    return 0;
}
#endif

#endif
