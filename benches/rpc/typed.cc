// yfs through the typed C++ header.
#include <yfs/rpc.hpp>

#include "driver.h"

constexpr yfs::rpc::procedure<std::string(std::string_view)> echoed{0x5001};

struct client {
    yfs::rpc::client calls;
};

void serve(bool is_inline) {
    yfs::rpc::server server("127.0.0.1:0");
    auto handler = [](std::string_view bytes) { return bytes; };
    if (is_inline) {
        server.handle_inline(echoed, handler);
    } else {
        server.handle(echoed, handler);
    }
    announce(server.address());
}

client *connect_client(const std::string &address, bool) {
    return new client{yfs::rpc::client(address, std::chrono::seconds(60))};
}

void echo(client *self, const std::string &payload) { check_echo(payload, self->calls.call(echoed(payload))); }

void keep_in_flight(client *self, const std::string &payload, int count, const std::function<bool()> &again) {
    std::function<void()> start = [&] {
        self->calls.start(echoed(payload), [&](yfs::rpc::reply<std::string> reply) {
            check_echo(payload, reply.get());
            if (again()) start();
        });
    };
    for (int i = 0; i < count; i++) start();
    self->calls.wait();
}
