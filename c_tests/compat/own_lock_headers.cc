// With tree/ first on the include path, our classes must build on the tree's own headers.
#include "fixture.h"

#include "lock_client_cache.h"
#include "lock_server.h"

lock_client::lock_client(std::string) : own_member(7) {}

lock_protocol::status lock_client::acquire(lock_protocol::lockid_t) { return lock_protocol::RPCERR; }

CASE(our_cache_derives_from_the_trees_client) {
    lock_server locks;
    rpcs server(0);
    server.reg(lock_protocol::acquire, &locks, &lock_server::acquire);
    lock_client_cache cache(rpcs_address(server.native_handle()));
    lock_client &client = cache;
    MUST(client.acquire(1));
    CHECK(client.own_member == 7);
}

struct own_server {
    int stat(int, lock_protocol::lockid_t, int &grants) { return grants = 42, lock_protocol::OK; }
};

CASE(stat_takes_its_number_from_the_trees_protocol) {
    own_server locks;
    rpcs server(0);
    server.reg(0x7004, &locks, &own_server::stat);
    CHECK(yfs_compat::lock_session(rpcs_address(server.native_handle())).stat(1) == 42);
}
