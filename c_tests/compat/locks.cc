// lock_client, lock_client_cache and lock_server.
#include "fixture.h"

#include "lock_client.h"
#include "lock_client_cache.h"
#include "lock_server.h"
#include "lock_server_cache.h"
#include "method_thread.h"

template <class Server> static std::string serve(rpcs &server, Server &locks) {
    server.reg(lock_protocol::stat, &locks, &Server::stat);
    server.reg(lock_protocol::acquire, &locks, &Server::acquire);
    server.reg(lock_protocol::release, &locks, &Server::release);
    return rpcs_address(server.native_handle());
}

static bool is_free(const std::string &address, lock_protocol::lockid_t lid) {
    lock_client other(address);
    return lock_client_acquire_timeout(other.native_handle(), lid, 0) == YFS_OK;
}

struct contest {
    contest() : inside(0), turns(0) {}
    void take_turns(lock_client *client, int count) {
        while (count-- > 0) {
            MUST(client->acquire(1));
            CHECK(bump(&inside) == 1);
            bump(&turns);
            sched_yield();
            __atomic_store_n(&inside, 0, __ATOMIC_SEQ_CST);
            MUST(client->release(1));
        }
    }
    // Two threads to a client.
    void run(lock_client &first, lock_client &second) {
        pthread_t threads[4];
        for (int i = 0; i < 4; i++) {
            threads[i] = method_thread(this, false, &contest::take_turns, i % 2 ? &first : &second, 25);
        }
        for (int i = 0; i < 4; i++) join(threads[i]);
        CHECK(turns == 100);
    }
    int inside, turns;
};

// A client as the lab's solutions write it.
struct classic_client : lock_client {
    explicit classic_client(const std::string &address) : lock_client(address) {}
    lock_protocol::status acquire(lock_protocol::lockid_t lid) { return call(lock_protocol::acquire, lid); }
    lock_protocol::status release(lock_protocol::lockid_t lid) { return call(lock_protocol::release, lid); }
    int call(int procedure, lock_protocol::lockid_t lid) {
        rpcc *same = cl;
        int result;
        return cl->call(procedure, same->id(), lid, result);
    }
};

CASE(our_clients_and_classic_ones_exclude_each_other_under_loss) {
    setenv("RPC_LOSSY", "5", 1);
    lock_server locks;
    rpcs server(0);
    const std::string address = serve(server, locks);
    lock_client ours(address);
    classic_client classic(address);
    contest().run(ours, classic);
    CHECK(ours.stat(1) >= 100);
    EXPECT(lock_protocol::IOERR, ours.release(1));
    EXPECT(lock_protocol::IOERR, classic.release(1));
}

CASE(direct_calls_share_the_locks_of_remote_clients) {
    rpcs server(0);
    lock_server locks;
    const std::string address = serve(server, locks);
    int result = 1;
    MUST(locks.acquire(5, 1, result));
    CHECK(result == 0 && !is_free(address, 1));
    EXPECT(lock_protocol::IOERR, locks.release(6, 1, result));
    MUST(locks.release(5, 1, result));
    CHECK(is_free(address, 1));
    MUST(locks.stat(5, 1, result));
    CHECK(result == 2);
}

CASE(a_lock_taken_before_registration_stays_held) {
    lock_server locks;
    int result;
    MUST(locks.acquire(5, 1, result));
    rpcs server(0);
    const std::string address = serve(server, locks);
    rpcc remote(address_of(server));
    MUST(remote.bind());
    EXPECT(lock_protocol::IOERR, remote.call(lock_protocol::release, 6, 1ull, result));
    MUST(remote.call(lock_protocol::release, 5, 1ull, result));
    // To our client this is a classic server, made of ordinary handlers.
    lock_client ours(address);
    classic_client classic(address);
    contest().run(ours, classic);
}

struct counting_server : lock_server {
    counting_server() : acquires(0) {}
    lock_protocol::status acquire(int clt, lock_protocol::lockid_t lid, int &result) {
        bump(&acquires);
        return lock_server::acquire(clt, lid, result);
    }
    int acquires;
};

CASE(a_subclass_is_not_bypassed) {
    counting_server locks;
    rpcs server(0);
    lock_client client(serve(server, locks));
    MUST(client.acquire(1));
    MUST(client.release(1));
    CHECK(peek(&locks.acquires) == 1);
}

CASE(a_client_that_found_no_server_tries_again) {
    lock_server locks;
    reserved_port port;
    lock_client client(port.text + std::string("?timeout=1s"));
    EXPECT(rpc_const::timeout_failure, client.acquire(1));
    EXPECT(lock_protocol::IOERR, client.release(1));
    rpcs second(port.number);
    serve(second, locks);
    EVENTUALLY(client.acquire(1) == lock_protocol::OK);
    EXPECT_ERROR(YFS_INVALID, "colour", lock_client("1?colour=red").stat(1));
}

CASE(a_client_waits_for_a_server_that_starts_late) {
    lock_server locks;
    reserved_port port;
    lock_client client(port.text);
    contest early;
    const pthread_t thread = method_thread(&early, false, &contest::take_turns, &client, 1);
    // Longer than the C API's own patience with a closed port.
    usleep(1500000);
    rpcs late(port.number);
    serve(late, locks);
    join(thread);
}

struct flusher : lock_release_user {
    flusher() : flushes(0), last(0) {}
    void dorelease(lock_protocol::lockid_t lid) {
        last = lid;
        if (bump(&flushes) == 1) throw std::runtime_error("the disk is full");
    }
    int flushes;
    lock_protocol::lockid_t last;
};

CASE(a_cached_lock_costs_no_grant_and_is_flushed_before_it_goes_back) {
    const lock_protocol::lockid_t big = 0xfffffffffffffffeull;
    lock_server_cache locks;
    rpcs server(0);
    const std::string address = serve(server, locks);
    flusher user;
    lock_client plain(address);
    lock_client *cache = new lock_client_cache(address + "?label=cache", &user);
    for (int i = 0; i < 10; i++) CHECK(cache->acquire(big) == YFS_OK && cache->release(big) == YFS_OK);
    CHECK(cache->stat(big) == 1 && peek(&user.flushes) == 0);
    MUST(plain.acquire(big));
    CHECK(peek(&user.flushes) == 1 && user.last == big);

    const yfs_lock named = {"07", 2, YFS_EXCLUSIVE};
    MUST(lock_client_acquire_all(cache->native_handle(), &named, 1, 0, NULL));
    MUST(lock_client_release_all(cache->native_handle(), &named, 1, 0));
    CHECK(cache->acquire(2) == YFS_OK && cache->release(2) == YFS_OK);
    delete cache;
    CHECK(peek(&user.flushes) == 2 && user.last == 2 && is_free(address, 2));
}

CASE(caching_clients_exclude_each_other) {
    lock_server_cache locks;
    rpcs server(0);
    lock_client_cache first(serve(server, locks)), second(rpcs_address(server.native_handle()));
    contest().run(first, second);
}
