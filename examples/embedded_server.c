/* A lock server inside your program, serving until standard input ends: embedded_server ADDRESS */
#include <stdio.h>
#include <yfs.h>

int main(int argc, char **argv) {
    yfs_lock_server *server;

    if (lock_server_new(argc > 1 ? argv[1] : "7749", &server) != YFS_OK) {
        fprintf(stderr, "embedded_server: %s\n", yfs_last_error());
        return 1;
    }
    printf("listening on %s\n", lock_server_address(server));
    fflush(stdout);
    while (getchar() != EOF) {
    }
    lock_server_free(server);
    return 0;
}
