/* Preloaded, makes thread starts fail as they do at RLIMIT_NPROC, which does not bind root.
 * The first $THREADS_ALLOWED succeed, and none does while the file $NO_THREADS_FILE exists. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

typedef int create_fn(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);

int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*body)(void *), void *argument) {
    static atomic_long asked;
    const char *allowed = getenv("THREADS_ALLOWED"), *file = getenv("NO_THREADS_FILE");
    if ((allowed && asked++ >= atol(allowed)) || (file && access(file, F_OK) == 0)) return EAGAIN;
    return ((create_fn *)dlsym(RTLD_NEXT, "pthread_create"))(thread, attributes, body, argument);
}
