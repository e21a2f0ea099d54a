// rpcc and rpcs.
#include "fixture.h"

#include "method_thread.h"

enum { JOIN = 22, SEVEN, UNSET, STATUS, THROW, HOLD, COUNT_DOWN, MISSING };

struct service {
    explicit service(unsigned int port = 0) : held(0), allowed(0), server(port), client(address_of(server)) {
        server.reg(JOIN, this, &service::join);
        server.reg(SEVEN, this, &service::seven);
        server.reg(UNSET, this, &service::unset);
        server.reg(STATUS, this, &service::status);
        server.reg(THROW, this, &service::raise);
        server.reg(HOLD, this, &service::hold);
        server.reg(COUNT_DOWN, this, &service::count_down);
        MUST(client.bind());
    }

    int join(std::string left, const std::string &right, std::string &result) { return result = left + right, 0; }
    int seven(int a, char b, short c, std::string d, bool e, unsigned f, unsigned long long g, std::string &result) {
        std::ostringstream text;
        text << a << b << c << d << e << f << g;
        return result = text.str(), 0;
    }
    int unset(int &) { return 0; }
    int status(int wanted, int &result) { return result = wanted; }
    int raise(bool standard, int &) { return standard ? throw std::logic_error("out of inodes") : throw 1, 0; }
    int hold(int, int &) {
        bump(&held);
        EVENTUALLY(peek(&allowed));
        return 0;
    }
    int count_down(int left, int &depth) {
        const int outcome = left > 0 ? client.call(COUNT_DOWN, left - 1, depth) : 0;
        return depth++, outcome;
    }

    void expect_from_hold(int expected) {
        int result;
        EXPECT(expected, client.call(HOLD, 0, result));
    }
    void expect_service() {
        std::string result;
        MUST(client.call(JOIN, "a", std::string("b"), result));
        CHECK(result == "ab");
    }

    int held, allowed;
    rpcs server;
    rpcc client;
};

CASE(calls_take_up_to_seven_arguments) {
    service lab;
    std::string text;
    int number = 1;
    MUST(lab.client.call(SEVEN, 1, '2', static_cast<short>(3), "4", true, 6u, 7ull, text));
    CHECK(text == "1234167");
    MUST(lab.client.call(UNSET, number));
    CHECK(number == 0 && lab.client.count() == 2);
}

CASE(a_trailing_timeout_is_not_taken_for_the_result) {
    service lab;
    rpcc::TO changeable = rpcc::to(PATIENCE_MS);
    int argument = 3, result = 0;
    EXPECT(3, lab.client.call(STATUS, argument, result, changeable));
    EXPECT(4, lab.client.call(STATUS, 4, result, rpcc::to_max));
    CHECK(result == 4 && argument == 3);
    MUST(lab.client.call(UNSET, result, changeable));
    EXPECT(rpc_const::timeout_failure, lab.client.call(HOLD, 0, result, rpcc::to(20)));
    EXPECT(rpc_const::timeout_failure, lab.client.call(HOLD, 0, result, rpcc::to(-1)));
    bump(&lab.allowed);
}

CASE(mistakes_fail_the_call_and_spare_the_server) {
    service lab;
    std::string text;
    int number = 9;
    EXPECT(rpc_const::unmarshal_args_failure, lab.client.call(JOIN, "one", text));
    EXPECT(rpc_const::unmarshal_args_failure, lab.client.call(STATUS, 1, 2, number));
    EXPECT(YFS_HANDLER, lab.client.call(STATUS, -5, number));
    EXPECT(YFS_HANDLER, lab.client.call(STATUS, -2, number));
    EXPECT(YFS_NO_PROCEDURE, lab.client.call(MISSING, 1, number));
    EXPECT_ERROR(YFS_HANDLER, "out of inodes", lab.client.call(THROW, true, number));
    EXPECT_ERROR(YFS_HANDLER, "exception", lab.client.call(THROW, false, number));
    EXPECT(YFS_LIMIT, lab.client.call(JOIN, std::string(11 << 20, 'x'), "", text));
    CHECK(number == 9);
    EXPECT(rpc_const::unmarshal_reply_failure, lab.client.call(JOIN, "a", "b", number));
    EXPECT(rpc_const::bind_failure, lab.client.bind());
    lab.expect_service();
}

CASE(a_wrong_call_is_printed_once_with_its_procedure) {
    service lab;
    std::string text;
    const int terminal = dup(STDERR_FILENO);
    FILE *printed = tmpfile();
    dup2(fileno(printed), STDERR_FILENO);
    for (int round = 0; round < 2; round++) {
        lab.client.call(JOIN, "one", text);
        lab.client.call(0x999, 1, text);
    }
    dup2(terminal, STDERR_FILENO);
    char line[200];
    rewind(printed);
    CHECK(fgets(line, sizeof line, printed) && strstr(line, "its arguments do not fit (bytes are missing)"));
    CHECK(fgets(line, sizeof line, printed) && strstr(line, "procedure 0x999: no such procedure"));
    CHECK(!fgets(line, sizeof line, printed));
    fclose(printed);
}

CASE(handlers_nest_deeper_than_the_labs_pool) {
    service lab;
    int depth;
    MUST(lab.client.call(COUNT_DOWN, 20, depth));
    CHECK(depth == 21);
}

static void *serve_and_call(void *) {
    service lab;
    std::string text;
    MUST(lab.client.call(JOIN, std::string(1000000, 'x'), "y", text));
    CHECK(text.size() == 1000001);
    for (int i = 0; i < 100; i++) lab.expect_service();
    CHECK(lab.client.islossy());
    return NULL;
}

CASE(a_stack_of_32_kib_is_enough_even_under_loss) {
    setenv("RPC_LOSSY", "5", 1);
    pthread_attr_t small;
    pthread_t thread;
    pthread_attr_init(&small);
    // Some processors have a higher minimum.
    CHECK(pthread_attr_setstacksize(&small, std::max<size_t>(32 << 10, PTHREAD_STACK_MIN)) == 0);
    CHECK(pthread_create(&thread, &small, serve_and_call, NULL) == 0);
    join(thread);
}

CASE(a_call_that_was_never_sent_times_out_as_in_the_lab) {
    service lab;
    int result;
    lab.client.set_reachable(false);
    EXPECT(rpc_const::timeout_failure, lab.client.call(UNSET, result, rpcc::to(20)));
    lab.client.set_reachable(true);
    lab.server.set_reachable(false);
    EXPECT(rpc_const::timeout_failure, lab.client.call(UNSET, result, rpcc::to(20)));
    lab.server.set_reachable(true);
    lab.expect_service();

    sockaddr_in nobody;
    make_sockaddr("0", &nobody);
    rpcc unbound(nobody);
    EXPECT(rpc_const::timeout_failure, unbound.bind(rpcc::to(20)));
    EXPECT(rpc_const::bind_failure, unbound.call(UNSET, result));
}

CASE(a_new_server_on_the_same_port_refuses_old_clients) {
    reserved_port port;
    service *first = new service(port.number);
    rpcc old(address_of(first->server));
    MUST(old.bind());
    delete first;
    // The lab cuts a port to 16 bits.
    service second(port.number + 0x10000);
    int result;
    EXPECT(rpc_const::oldsrv_failure, old.call(UNSET, result));
}

struct heartbeat {
    explicit heartbeat(sockaddr_in peer) : client(peer), status(0) { MUST(client.bind()); }
    void send(int timeout_ms) {
        int result;
        status = client.call(UNSET, result, rpcc::to(timeout_ms));
    }
    rpcc client;
    int status;
};

static void restart_during_a_call(int timeout_ms, bool was_sent) {
    reserved_port port;
    service *first = new service(port.number);
    heartbeat beat(address_of(first->server));
    if (was_sent) first->server.set_reachable(false);
    else delete first;
    const pthread_t caller = method_thread(&beat, false, &heartbeat::send, timeout_ms);
    EVENTUALLY(beat.client.count() == 1);
    // The length of the outage is the input here. A longer one gives the same result.
    sleep(1);
    if (was_sent) delete first;
    service second(port.number);
    join(caller);
    EXPECT(rpc_const::timeout_failure, beat.status);
    for (int later = 0; later < 3; later++) {
        beat.send(PATIENCE_MS);
        EXPECT(rpc_const::oldsrv_failure, beat.status);
    }
}

CASE(a_heartbeat_that_waits_for_a_restarting_peer_times_out) { restart_during_a_call(5000, false); }

// Only the new server's refusal can end this call, so the test shows that it does not wait out its timeout.
CASE(a_call_that_the_old_server_took_ends_as_a_timeout_at_the_restart) { restart_during_a_call(0x7fffffff, true); }

static int after(yfs_compat::restart_filter &filter, int start, int end, int timeout, int status) {
    return filter.end(filter.begin(start, timeout), end, status);
}

CASE(only_a_call_that_waited_for_its_refusal_counts_as_in_flight) {
    const int OLD = YFS_SERVER_RESTARTED;
    const int rows[][3] = {{1000, 99, OLD},     {1000, 100, YFS_TIMEOUT}, {5000, 3500, YFS_TIMEOUT},
                           {120000, 999, OLD}, {120000, 1000, YFS_TIMEOUT}};
    for (size_t i = 0; i < sizeof rows / sizeof *rows; i++) {
        yfs_compat::restart_filter filter;
        EXPECT(rows[i][2], after(filter, 0, rows[i][1], rows[i][0], OLD));
        // Once the restart is known, no wait hides it.
        EXPECT(OLD, after(filter, 5000, 9000, 5000, OLD));
    }

    // This call waited only for the library's pause between two dials.
    yfs_compat::restart_filter paused;
    EXPECT(YFS_TIMEOUT, after(paused, 0, 1000, 1000, YFS_UNREACHABLE));
    EXPECT(OLD, after(paused, 1000, 1400, 1000, OLD));

    yfs_compat::restart_filter two_threads;
    const yfs_compat::restart_filter::call waiting = two_threads.begin(0, 5000);
    EXPECT(YFS_TIMEOUT, after(two_threads, 0, 2000, 5000, OLD));
    EXPECT(YFS_TIMEOUT, two_threads.end(waiting, 2000, OLD));
}

CASE(a_copy_of_a_handlers_arguments_outlives_the_call) {
    struct saver : handler {
        explicit saver(unmarshall *place) : kept(place) {}
        int fn(unmarshall &arguments, marshall &result) { return *kept = arguments, result << 0, 0; }
        unmarshall *kept;
    };
    unmarshall kept;
    {
        service lab;
        int result;
        lab.server.reg1(MISSING, new saver(&kept));
        MUST(lab.client.call(MISSING, "kept", result));
    }
    std::string text;
    CHECK((kept >> text).okdone() && text == "kept");
}

struct curious {
    int time_left(unsigned int &ms) {
        ms = rpcs_call_time_left(rpcs_current_call());
        return 0;
    }

    int flood(std::string &text) {
        text.assign(11 << 20, 'x');
        return 0;
    }
};

CASE(a_method_knows_its_call_and_cannot_send_half_of_a_result_that_is_too_large) {
    curious own;
    service lab;
    unsigned int ms;
    std::string text;
    lab.server.reg(MISSING, &own, &curious::time_left);
    MUST(lab.client.call(MISSING, ms, rpcc::to(3600000)));
    CHECK(ms > 3000000 && ms < 3700000);
    lab.server.reg(MISSING, &own, &curious::flood);
    EXPECT_ERROR(YFS_HANDLER, "limited to", lab.client.call(MISSING, text));
}

CASE(cancel_ends_a_waiting_call) {
    service lab;
    const pthread_t caller = method_thread(&lab, false, &service::expect_from_hold, +rpc_const::cancel_failure);
    EVENTUALLY(peek(&lab.held));
    lab.client.cancel();
    join(caller);
    bump(&lab.allowed);
}

CASE(a_server_is_deleted_even_if_a_handler_never_returns) {
    static service lab;
    rpcs *server = new rpcs(0);
    server->reg(HOLD, &lab, &service::hold);
    rpcc client(address_of(*server));
    MUST(client.bind());
    int result;
    while (!peek(&lab.held)) EXPECT(rpc_const::timeout_failure, client.call(HOLD, 0, result, rpcc::to(100)));
    delete server;
    bump(&lab.allowed);
}

CASE(an_unreliable_server_fails_some_calls) {
    service lab;
    int result, status = YFS_OK;
    lab.server.set_reliable(false);
    EVENTUALLY((status = lab.client.call(UNSET, result)) != YFS_OK);
    EXPECT_ERROR(YFS_HANDLER, "set_reliable", status);
    lab.server.set_reliable(true);
    for (int i = 0; i < 100; i++) lab.expect_service();
    lab.server.unreg_all();
    EXPECT(YFS_NO_PROCEDURE, lab.client.call(UNSET, result));
}

CASE(a_server_asks_for_every_interface_unless_told_otherwise) {
    rpcs narrow(0);
    CHECK(strstr(rpcs_address(narrow.native_handle()), "127.0.0.1:"));
    unsetenv("YFS_LISTEN_HOST");
    // The port is busy, so the test learns the address without opening it to the network.
    EXPECT_THROW("listen on 0.0.0.0:", rpcs wide(narrow.port()));
}

CASE(constructors_seed_random_as_in_the_lab) {
    srandom(1);
    const long unseeded[] = {random(), random()};
    srandom(1);
    service lab;
    CHECK(random() != unseeded[0] || random() != unseeded[1]);
}
