// yfs.hpp.
#include "lock_fixture.h"

#include <mutex>
#include <poll.h>
#include <shared_mutex>
#include <thread>
#include <yfs.hpp>

using namespace std::chrono;

template <class Body> static int thrown_by(Body body) {
    try {
        body();
    } catch (const yfs::error &error) {
        CHECK(*error.what());
        return error.status();
    }
    return YFS_OK;
}

struct fixture {
    yfs::lock_client connect(const std::string &options = "") {
        return yfs::lock_client(server.address() + "?lease=2m&timeout=2m&" + options);
    }
    bool is_free(const char *name, int mode = YFS_EXCLUSIVE) { return ::is_free(onlooker.get(), name, mode); }

    yfs::lock_server server{"0"};
    yfs::lock_client client = connect(), onlooker = connect();
};

CASE(lock_guard_excludes_threads_and_clients) {
    fixture f;
    yfs::mutex ours(f.client, 0), theirs(f.onlooker, "0");
    int inside = 0;
    auto count = [&](yfs::mutex *mutex) {
        for (int round = 0; round < 50; round++) {
            std::lock_guard<yfs::mutex> held(*mutex);
            CHECK(bump(&inside) == 1 && mutex->token() > 0);
            std::this_thread::yield();
            __atomic_store_n(&inside, 0, __ATOMIC_SEQ_CST);
        }
    };
    std::thread first(count, &ours), second(count, &ours);
    count(&theirs);
    first.join();
    second.join();
    CHECK(f.client.stat() == 150);
    EXPECT(YFS_IOERR, thrown_by([&] { ours.token(); }));
}

CASE(unique_and_shared_locks_try_and_time_out) {
    fixture f;
    yfs::mutex ours(f.client, "x"), theirs(f.onlooker, "x");
    using writer = std::unique_lock<yfs::mutex>;
    using reader = std::shared_lock<yfs::mutex>;
    auto tries = [&] {
        {
            reader held(theirs);
            CHECK(reader(ours, hours(1)) && reader(ours, std::try_to_lock) && reader(ours, steady_clock::now()));
            CHECK(!writer(ours, std::try_to_lock) && !writer(ours, microseconds(1)) && !writer(ours, seconds(-1)));
            CHECK(!writer(ours, system_clock::now() + milliseconds(5)));
        }
        writer held(ours, hours::max());
        CHECK(held && !reader(theirs, milliseconds(5)));
    };
    MUST(ANSWER(thrown_by(tries)));
}

CASE(timeouts_round_up_and_saturate) {
    CHECK(yfs::timeout(nanoseconds(1)).ms == 1 && yfs::timeout(duration<double>(1.5)).ms == 1500);
    CHECK(yfs::timeout(hours::min()).ms == 0 && yfs::timeout(nanoseconds::max()).ms == YFS_FOREVER);
}

CASE(a_grant_releases_once_wherever_it_is_moved) {
    fixture f;
    {
        yfs::grant both = f.client.acquire({yfs::exclusive("x"), yfs::shared(7)});
        yfs::grant moved = std::move(both);
        moved.check();
        CHECK(!f.is_free("x") && !f.is_free("7") && f.is_free("7", YFS_SHARED));
        moved = f.client.acquire({yfs::exclusive("y")});
        CHECK(f.is_free("x") && f.is_free("7") && !f.is_free("y"));
    }
    yfs::grant released = f.client.acquire({yfs::exclusive("y")}, minutes(1));
    released.release();
    CHECK(f.is_free("y"));
    EXPECT(YFS_IOERR, thrown_by([&] { released.check(); }));
}

CASE(failures_are_exceptions_and_guarded_code_does_not_run) {
    fixture f;
    yfs::grant held = f.onlooker.acquire({yfs::exclusive("x")});
    auto guarded = [&] {
        yfs::grant never = f.client.acquire({yfs::exclusive("x")}, milliseconds(5));
        FAIL("ran without the lock");
    };
    EXPECT(YFS_RETRY, ANSWER(thrown_by(guarded)));
    EXPECT(YFS_INVALID, thrown_by([] { yfs::lock_client client("no port"); }));
    EXPECT(YFS_SYSTEM, thrown_by([&] { yfs::lock_server busy(std::to_string(f.server.port())); }));
}

CASE(a_cancelled_lock_throws) {
    fixture f;
    yfs::grant held = f.onlooker.acquire({yfs::exclusive("x")});
    std::thread waiter([&] { EXPECT(YFS_CANCELLED, thrown_by([&] { yfs::mutex(f.client, "x").lock(); })); });
    EVENTUALLY(f.client.cancel("x"));
    waiter.join();
}

CASE(an_event_loop_adopts_its_grant) {
    fixture f;
    std::vector<yfs::claim> wanted{yfs::exclusive("x")};
    yfs_finished finished;
    CHECK(!f.client.next(finished));
    uint64_t request = f.client.start(wanted);
    pollfd entry{f.client.fd(), POLLIN, 0};
    CHECK(poll(&entry, 1, PATIENCE_MS) == 1 && f.client.next(finished));
    CHECK(finished.request == request && finished.status == YFS_OK && !f.client.cancel_request(request));
    f.client.adopt(wanted, finished.token).check();
    CHECK(f.is_free("x"));
}

CASE(a_callback_that_throws_is_survived_and_destroyed) {
    fixture f;
    auto flushed = std::make_shared<std::string>();
    {
        yfs::lock_client caching = f.connect("cache=on");
        caching.on_return([flushed](const std::string &lock, uint64_t) {
            *flushed += lock;
            throw std::runtime_error("the disk is full");
        });
        caching.acquire({yfs::exclusive("x")});
        f.client.acquire({yfs::exclusive("x")});
    }
    EVENTUALLY(flushed.use_count() == 1);
    CHECK(*flushed == "x");
}

CASE(a_request_has_slots_a_value_and_a_minimum_hold) {
    fixture f;
    yfs::watch watch("api");
    CHECK(!f.onlooker.next_leader(watch));
    f.onlooker.start_watch(watch);
    yfs::grant held =
        f.client.acquire_on(yfs::request().lock(yfs::exclusive("api")).slots("gpu", 4, 2).value("a").at_least(hours(1)));
    CHECK(held.slots().empty() && held.slots(1) == (std::vector<uint32_t>{0, 1}) && !held.has_waiters());
    yfs_finished finished;
    EVENTUALLY(f.onlooker.next(finished));
    CHECK(watch.leader().value == "a" && watch.leader().token == held.token());
    held.set_value("b");
    CHECK(f.onlooker.find_leader("api").value == "b");
    f.onlooker.start_on(yfs::request().slots("gpu", 4, 3));
    EVENTUALLY(held.has_waiters());
    EXPECT(YFS_INVALID, thrown_by([&] { held.downgrade(); }));
    held.release();
    CHECK(!f.is_free("api") && !f.onlooker.find_leader("api"));
}

CASE(a_request_has_a_maximum_hold) {
    fixture f;
    EXPECT(YFS_INVALID, thrown_by([] { yfs::request().at_most(milliseconds(0)); }));
    yfs::grant held = f.client.acquire_on(yfs::request().lock(yfs::exclusive("job")).at_most(milliseconds(200)));
    EVENTUALLY(f.server.metrics().breaks == 1);
    EVENTUALLY(f.is_free("job"));
    EXPECT(YFS_LOST, thrown_by([&] { held.release(); }));
}

CASE(a_grant_converts_and_releases_under_its_new_token) {
    fixture f;
    {
        yfs::grant held = f.client.acquire({yfs::shared("x")});
        uint64_t old = held.token();
        held.upgrade();
        CHECK(held.token() > old && !f.is_free("x", YFS_SHARED));
        held.downgrade();
        CHECK(f.is_free("x", YFS_SHARED));
    }
    CHECK(f.is_free("x"));
}

CASE(a_lost_grant_says_so_and_cannot_release_its_successor) {
    yfs_rpcs *rpcs;
    MUST(rpcs_new("0", &rpcs));
    {
        int losses = 0;
        yfs::lock_server server(*rpcs);
        // Under valgrind the first acquire of a process can outlast a short lease.
        yfs::lock_client(server.address() + "?lease=2m&timeout=2m").acquire({yfs::exclusive("y")});
        yfs::lock_client client(server.address() + "?lease=5s&timeout=2m");
        client.on_loss([&](const std::string &lock, uint64_t) { CHECK(lock == "x" && bump(&losses)); });
        yfs::grant lost = client.acquire({yfs::exclusive("x")});
        MUST(rpcs_set_reachable(rpcs, false));
        EVENTUALLY(peek(&losses));
        CHECK(client.loss_reason("x", lost.token()) != "" && client.loss_reason("x", lost.token() + 1) == "");
        EXPECT(YFS_LOST, thrown_by([&] { lost.check(); }));
        MUST(rpcs_set_reachable(rpcs, true));
        yfs::grant successor = client.acquire({yfs::exclusive("x")});
        EXPECT(YFS_LOST, thrown_by([&] { lost.check(); }));
        EXPECT(YFS_LOST, thrown_by([&] { lost.release(); }));
        successor.release();
    }
    rpcs_free(rpcs);
}

CASE(on_one_host_a_grant_spends_a_token_only_if_it_can_still_show_it) {
    yfs::lock_server server("unix:locks.sock?state=state");
    yfs::lock_client client(server.address() + "?lease=2m&timeout=2m");
    auto take = [&] { return client.acquire({yfs::exclusive("x")}); };
    uint64_t before = 0;
    // Enough to have a loan with tokens to spare.
    for (int round = 0; round < 24; round++) before = take().token();
    for (int round = 0; round < 100; round++) take().check();

    yfs::grant released = take();
    released.release();
    yfs::grant stale = take();
    yfs::mutex(client, "x").unlock();
    {
        yfs::grant fresh = take();
        CHECK(released.token() == before + 1 && stale.token() == before + 2 && fresh.token() == before + 3);
        EXPECT(YFS_LOST, thrown_by([&] { stale.check(); }));
        EXPECT(YFS_LOST, thrown_by([&] { stale.release(); }));
        yfs::grant moved = std::move(fresh);
        moved.check();
    }
    CHECK(take().token() == before + 4);
}
