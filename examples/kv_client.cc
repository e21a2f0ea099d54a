// Calls kv_server.cc: first one call at a time, and then many at once from this one thread.
#include <iostream>

#include "kv.hpp"

int main(int argc, char **argv) try {
    yfs::rpc::client client(argc > 1 ? argv[1] : "7750", std::chrono::seconds(5));
    client.call(kv::put("greeting", "hello"));
    std::cout << client.call(kv::get("greeting")).value_or("nothing") << "\n";

    int64_t highest = client.call(kv::increment("visits"));
    for (int i = 1; i < 1000; i++) {
        auto done = [&](yfs::rpc::reply<int64_t> reply) { highest = std::max(highest, reply.get()); };
        client.start(kv::increment("visits"), done, std::chrono::minutes(1));
    }
    client.wait();
    std::cout << highest << " visits\n";
} catch (const std::exception &failure) {
    std::cerr << "kv_client: " << failure.what() << "\n";
    return 1;
}
