// Reports how the RPC library of its tree behaves.
#include "jsl_log.h"
#include "lang/verify.h"
#include "rpc.h"

struct service {
    int twice(int number, int &result) { return result = 2 * number, 0; }
} object;

// Global, so that the library is loaded before main.
rpcs server(0);

int main() {
    server.reg(22, &object, &service::twice);
    sockaddr_in address;
    make_sockaddr(rpcs_address(server.native_handle()), &address);
    rpcc client(address);
    int result = 0;
    VERIFY(client.bind() == 0 && client.call(22, 21, result) == 0);

    marshall flag, empty;
    flag << true;
    empty << std::vector<int>();
    std::vector<int> items(1);
    unmarshall in(empty.str());
    in >> items;
    printf("result=%d bool=%zu kept=%zu", result, flag.str().size(), items.size());

    // A call that is due to fail at once gets ample time for it.
    const rpcc::TO limit = rpcc::to(rpcc::to_max.to < 120000 ? 120000 : 20);
    server.set_reachable(false);
    printf(" server_cut=%d", client.call(22, 1, result, limit));
    client.set_reachable(false);
    printf(" client_cut=%d", client.call(22, 1, result, limit));
#ifdef OWN_ADDITION
    printf(" own=%d", OWN_ADDITION);
#endif
}
