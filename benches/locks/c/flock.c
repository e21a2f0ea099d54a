/* flock(2) on a file for each lock, which each thread opens once. The address is their directory. */
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include "driver.h"

static _Thread_local int file = -1;

client *connect_client(const char *directory, long unused) {
    (void)unused;
    if (chdir(directory)) err(1, "%s", directory);
    return NULL;
}

/* A thread of the load keeps to one lock. */
void acquire(client *self, uint64_t lock) {
    (void)self;
    if (file < 0) {
        char name[sizeof "-2147483648"];
        snprintf(name, sizeof name, "%d", (int)lock);
        file = open(name, O_RDWR | O_CREAT, 0600);
    }
    if (file < 0 || flock(file, LOCK_EX)) err(1, "flock");
}

void release(client *self, uint64_t lock) {
    (void)self, (void)lock;
    if (flock(file, LOCK_UN)) err(1, "flock");
}

void close_client(client *self) { (void)self; }
