/* Takes a lock, uses its fencing token, and releases it: lock ADDRESS */
#include <inttypes.h>
#include <stdio.h>
#include <yfs.h>

int main(int argc, char **argv) {
    yfs_lock_client *client = NULL;
    uint64_t token;

    int status = lock_client_new(argc > 1 ? argv[1] : "7749", &client);
    if (status == YFS_OK) status = lock_client_acquire(client, 42);
    if (status == YFS_OK) status = lock_client_token(client, 42, &token);
    if (status == YFS_OK) {
        printf("holding lock 42 with token %" PRIu64 "\n", token);
        status = lock_client_release(client, 42);
    }
    if (status != YFS_OK) fprintf(stderr, "lock: %s\n", yfs_last_error());
    lock_client_free(client);
    return status != YFS_OK;
}
