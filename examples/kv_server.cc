// Serves the procedures of kv.hpp until it is interrupted.
#include <unistd.h>

#include <iostream>

#include "kv.hpp"

int main(int argc, char **argv) try {
    std::mutex mutex;
    std::map<std::string, std::string> values;
    std::map<std::string, int64_t> counters;

    yfs::rpc::server server(argc > 1 ? argv[1] : "7750");
    server.handle(kv::put, [&](std::string key, std::string value) {
        if (key.empty()) throw std::invalid_argument("a key cannot be empty");
        std::lock_guard held(mutex);
        values[key] = value;
    });
    server.handle(kv::get, [&](std::string key) -> std::optional<std::string> {
        std::lock_guard held(mutex);
        if (values.count(key) == 0) return std::nullopt;
        return values[key];
    });
    server.handle(kv::increment, [&](std::string counter) {
        std::lock_guard held(mutex);
        return ++counters[counter];
    });

    std::cout << "listening on " << server.address() << std::endl;
    pause();
} catch (const std::exception &failure) {
    std::cerr << "kv_server: " << failure.what() << "\n";
    return 1;
}
