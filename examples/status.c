/* Lists who holds or waits for the locks whose names start with a prefix: status [ADDRESS [PREFIX]] */
#include <stdio.h>
#include <string.h>
#include <yfs.h>

int main(int argc, char **argv) {
    const char *prefix = argc > 2 ? argv[2] : "";
    yfs_lock_client *client = NULL;
    int result = lock_client_new(argc > 1 ? argv[1] : "7749", &client);

    yfs_status *status = NULL;
    yfs_status_row row = {.size = sizeof row};
    if (result == YFS_OK) result = lock_client_status(client, prefix, strlen(prefix), YFS_STATUS_PREFIX, &status);
    while (result == YFS_OK && (result = yfs_status_next(status, &row)) == YFS_OK) {
        const char *verb = row.state == YFS_WAITING ? "waits for" : row.state == YFS_AWAITED ? "is awaited" : "holds";
        printf("pid %u %s %.*s\n", row.pid, verb, (int)row.lock.length, row.lock.bytes);
    }
    if (result != YFS_NOENT) fprintf(stderr, "status: %s\n", yfs_last_error());
    yfs_status_free(status);

    lock_client_free(client);
    return result != YFS_NOENT;
}
