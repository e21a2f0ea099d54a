/* The library with `capi` alone serves a client program, and names what it lacks: without_features CLIENT */
#define NO_CASES
#include "../check.h"

int main(int argc, char **argv) {
    yfs_lock_server *server;
    yfs_lock_client *client;
    char command[256];
    CHECK(argc == 2);

    EXPECT_ERROR(YFS_UNSUPPORTED, "feature `tls`", lock_server_new("0?tls_cert=a&tls_key=b&tls_ca=c", &server));
    EXPECT_ERROR(YFS_UNSUPPORTED, "feature `tls`", lock_client_new("1?tls_cert=a&tls_key=b&tls_ca=c", &client));
    EXPECT_ERROR(YFS_UNSUPPORTED, "FEATURES=etcd", lock_server_new("0?etcd=http://127.0.0.1:1", &server));
    EXPECT_ERROR(YFS_UNSUPPORTED, "feature `mapreduce`", yfs_mr_run(NULL, 0, NULL, 0, NULL, NULL));

    MUST(lock_server_new("0", &server));
    snprintf(command, sizeof command, "%s %s", argv[1], lock_server_address(server));
    CHECK(system(command) == 0);
    lock_server_free(server);
    return 0;
}
