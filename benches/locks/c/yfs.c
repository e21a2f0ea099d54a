/* yfs through its C ABI; the same client serves for any server of the lab's protocol. */
#include "driver.h"
#include "yfs_check.h"

client *connect_client(const char *address, long unused) {
    yfs_lock_client *made;
    (void)unused;
    check(lock_client_new(address, &made));
    return (client *)made;
}

void acquire(client *self, uint64_t lock) { check(lock_client_acquire((yfs_lock_client *)self, lock)); }

void release(client *self, uint64_t lock) { check(lock_client_release((yfs_lock_client *)self, lock)); }

void close_client(client *self) { lock_client_free((yfs_lock_client *)self); }
