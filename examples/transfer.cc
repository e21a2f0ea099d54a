// Locks from C++: one under std::lock_guard, then three together: transfer ADDRESS
#include <iostream>
#include <mutex>
#include <yfs.hpp>

int main(int argc, char **argv) try {
    yfs::lock_client client(argc > 1 ? argv[1] : "7749");

    yfs::mutex journal(client, "journal");
    {
        std::lock_guard<yfs::mutex> held(journal);
        std::cout << "writing the journal with token " << journal.token() << '\n';
    }

    yfs::grant accounts = client.acquire(
        {yfs::exclusive("account/1"), yfs::exclusive("account/2"), yfs::shared("rates")}, std::chrono::seconds(60));
    std::cout << "moving money with token " << accounts.token() << '\n';
    accounts.release();
} catch (const yfs::error &error) {
    std::cerr << "transfer: " << error.what() << '\n';
    return 1;
}
