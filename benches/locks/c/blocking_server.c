/* A lock server beside a handler that blocks until our input has a line. It prints its address. */
#include <pthread.h>

#include "rpc.h"

static pthread_rwlock_t gate = PTHREAD_RWLOCK_INITIALIZER;

static int wait_at_gate(void *user, yfs_unmarshall *args, yfs_marshall *result) {
    (void)user, (void)args, (void)result;
    pthread_rwlock_rdlock(&gate);
    pthread_rwlock_unlock(&gate);
    return YFS_OK;
}

int main(void) {
    yfs_rpcs *server;
    yfs_lock_server *locks;

    pthread_rwlock_wrlock(&gate);
    check(rpcs_new("127.0.0.1:0?poll=off", &server));
    check(lock_server_attach(server, "", &locks));
    check(rpcs_reg(server, WAIT_AT_GATE, wait_at_gate, NULL, NULL));
    say_and_wait(rpcs_address(server));
    pthread_rwlock_unlock(&gate);
    getchar();
    lock_server_free(locks);
    rpcs_free(server);
    return 0;
}
