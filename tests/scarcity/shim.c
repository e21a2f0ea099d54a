/* Preloaded, makes thread starts fail as they do at RLIMIT_NPROC, which does not bind root.
 * The first $THREADS_ALLOWED succeed, and none does while the file $NO_THREADS_FILE exists.
 * No directory can be read while the file $NO_LISTING_FILE exists. */
#define _GNU_SOURCE
#include <dirent.h>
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

typedef struct dirent *read_fn(DIR *);

struct dirent *readdir(DIR *directory) {
    const char *file = getenv("NO_LISTING_FILE");
    int before = errno;
    if (file && access(file, F_OK) == 0) {
        errno = ENOMEM;
        return NULL;
    }
    read_fn *next = (read_fn *)dlsym(RTLD_NEXT, "readdir");
    errno = before; /* The caller tells the end from a failure by it. */
    return next(directory);
}
