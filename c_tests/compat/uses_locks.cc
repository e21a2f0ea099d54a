// Knows the lock classes only by the lab's names, as lock_smain.cc and lock_tester.cc do.
#include "lock_client_cache.h"
#include "lock_server_cache.h"

int main() {
    lock_server_cache locks;
    rpcs server(0);
    server.reg(lock_protocol::acquire, &locks, &lock_server_cache::acquire);
    std::ostringstream port;
    port << server.port();
    lock_client_cache client(port.str());
    for (int i = 0; i < 3; i++) VERIFY(client.acquire(1) == lock_protocol::OK && client.release(1) == lock_protocol::OK);
    printf("grants=%d", client.stat(1));
}
