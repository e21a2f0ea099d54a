/* Serves rpc.c with an ordinary C handler. It prints its address. */
#include "rpc.h"

static int measure(void *user, yfs_unmarshall *args, yfs_marshall *result) {
    const char *bytes;
    size_t size;

    (void)user;
    unmarshall_string(args, &bytes, &size);
    return unmarshall_done(args) == YFS_OK ? marshall_u64(result, size) : YFS_BAD_ARGUMENTS;
}

int main(int argc, char **argv) {
    yfs_rpcs *server;

    if (argc != 2) errx(2, "usage: ADDRESS");
    check(rpcs_new(argv[1], &server));
    check(rpcs_reg(server, MEASURE, measure, NULL, NULL));
    say_and_wait(rpcs_address(server));
    rpcs_free(server);
    return 0;
}
