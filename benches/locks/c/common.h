/* What the benchmark's C programs share. Any failure ends the program, with its cause. */
#ifndef COMMON_H
#define COMMON_H

#include <err.h>
#include <stdint.h>
#include <stdio.h>
#include <time.h>

static inline uint64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (uint64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

/* Tells the harness one line, and waits until it answers or closes our input. */
static inline void say_and_wait(const char *line) {
    puts(line);
    fflush(stdout);
    getchar();
}

#endif
