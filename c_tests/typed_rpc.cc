// yfs/rpc.hpp and yfs/marshal.hpp.
#include "check.h"

#include <atomic>
#include <yfs/rpc.hpp>

using namespace std::chrono_literals;
using std::string;
using yfs::rpc::procedure;

namespace {

enum class colour : uint16_t { red = 1, green = 513 };

struct shape {
    string name;
    colour fill;
    std::vector<std::pair<double, float>> corners;
    std::vector<shape> parts;

    static constexpr auto fields = std::tuple(&shape::name, &shape::fill, &shape::corners, &shape::parts);

    bool operator==(const shape &other) const {
        return name == other.name && fill == other.fill && corners == other.corners && parts == other.parts;
    }
};

constexpr procedure<int(int, int)> add{0x5001};
constexpr procedure<void(bool)> toggle{0x5002};

struct fixture {
    yfs::rpc::server server{"0"};
    yfs::rpc::client client{server.address(), std::chrono::milliseconds(PATIENCE_MS)};
};

template <class... T> string hex_of(const T &...values) {
    yfs_marshall *out = marshall_new();
    yfs::marshal(out, values...);
    const char *bytes;
    size_t length;
    MUST(marshall_data(out, &bytes, &length));
    string hex;
    for (unsigned char byte : std::string_view(bytes, length)) hex += {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
    marshall_free(out);
    return hex;
}

template <class Work> void expect_error(int status, const char *words, Work work) {
    try {
        work();
    } catch (const yfs::error &error) {
        if (error.status() == status && strstr(error.what(), words)) return;
        FAIL("wanted %d with \"%s\", and got %d: %s", status, words, error.status(), error.what());
    }
    FAIL("nothing was thrown where %d was wanted", status);
}

template <class T> void expect_echo(fixture &ends, T value) {
    constexpr procedure<T(const T &)> echo{0x5100};
    ends.server.handle(echo, [](T given) { return given; });
    CHECK(ends.client.call(echo(value)) == value);
}

} // namespace

CASE(values_have_the_labs_bytes) {
    CHECK(hex_of(true, 'a', short{-2}, 77, 1ULL << 40) == "01" "61" "fffe" "0000004d" "0000010000000000");
    CHECK(hex_of(string("a\0b", 3)) == "00000003" "610062");
    CHECK(hex_of(std::vector<int>{1, 2}) == "00000002" "00000001" "00000002");
    CHECK(hex_of(std::vector<char>{'a', 'b'}) == "00000002" "6162");
    CHECK(hex_of(std::map<char, string>{{'b', ""}, {'a', "x"}}) == "00000002" "61" "0000000178" "62" "00000000");
    CHECK(hex_of(std::optional<int>(), std::optional<char>('a'), colour::green, 1.0) == "00" "0161" "0201" "3ff0000000000000");
}

CASE(every_kind_of_value_comes_back) {
    fixture ends;
    expect_echo(ends, INT64_MIN);
    expect_echo(ends, string(100000, '\0'));
    expect_echo(ends, std::vector<bool>{true, false});
    expect_echo(ends, std::vector<uint8_t>{0, 255});
    expect_echo(ends, std::map<string, std::vector<int>>{{"a", {1, -1}}, {"b", {}}});
    expect_echo(ends, std::unordered_map<int, std::optional<string>>{{1, "one"}, {2, {}}});
    expect_echo(ends, std::optional<std::optional<int>>(std::in_place));
    expect_echo(ends, std::tuple<int, string, std::tuple<>>(1, "two", {}));
    expect_echo(ends, shape{"house", colour::red, {{0.1, -2.5f}}, {{"door", colour::green, {}, {}}}});
}

CASE(handlers_take_any_number_of_arguments_and_may_give_nothing) {
    std::atomic<bool> state{false};
    fixture ends;
    constexpr procedure<bool()> look{0x5003};
    constexpr procedure<uint64_t(std::string_view)> measure{0x5004};
    ends.server.handle_inline(add, std::plus<int>());
    ends.server.handle(toggle, [&](bool on) { state = on; });
    ends.server.handle(look, [&] { return state.load(); });
    ends.server.handle(measure, [](std::string_view text) { return text.size(); });
    CHECK(ends.client.call(add(2, 3)) == 5);
    ends.client.call(toggle(true));
    CHECK(ends.client.call(look()));
    CHECK(ends.client.call(measure("four")) == 4);
    constexpr procedure<string(std::string_view)> tail{0x5005};
    ends.server.handle(tail, [](std::string_view text) { return text.substr(1); });
    CHECK(ends.client.call(tail("four")) == "our");
}

CASE(an_exception_reaches_the_caller_with_its_text) {
    fixture ends;
    // A nested call's refusal must not be taken for this call's.
    ends.server.handle(add, [](int, int) -> int { throw yfs::error(YFS_BAD_ARGUMENTS, "too big to add"); });
    ends.server.handle_inline(toggle, [](bool) { throw 7; });
    expect_error(YFS_HANDLER, "too big to add", [&] { ends.client.call(add(1, 2)); });
    expect_error(YFS_HANDLER, "no std::exception", [&] { ends.client.call(toggle(true)); });
}

CASE(another_signature_is_refused_and_says_whether_the_call_ran) {
    std::atomic<int> runs{0};
    fixture ends;
    ends.server.handle(add, [&](int, int) { return ++runs; });
    expect_error(YFS_BAD_ARGUMENTS, "", [&] { ends.client.call(procedure<int(int)>{add.number}(1)); });
    expect_error(YFS_BAD_ARGUMENTS, "", [&] { ends.client.call(procedure<int(int, int, int)>{add.number}(1, 2, 3)); });
    expect_error(YFS_NO_PROCEDURE, "", [&] { ends.client.call(toggle(true)); });
    CHECK(runs == 0);
    expect_error(YFS_BAD_REPLY, "", [&] { ends.client.call(procedure<void(int, int)>{add.number}(1, 2)); });
    expect_error(YFS_BAD_REPLY, "", [&] { ends.client.call(procedure<std::vector<int>(int, int)>{add.number}(1, 2)); });
    CHECK(runs == 2);
}

CASE(structs_that_are_nested_too_deeply_are_refused_at_either_end) {
    auto nested = [](int depth) {
        shape outer{};
        for (shape *inner = &outer; depth > 1; depth--) inner = &inner->parts.emplace_back();
        return outer;
    };
    constexpr procedure<shape(shape, int)> replace{0x5003};
    fixture ends;
    ends.server.handle(replace, [&](shape, int depth) { return nested(depth); });
    expect_error(YFS_BAD_ARGUMENTS, "100 deep", [&] { ends.client.call(replace(nested(101), 1)); });
    expect_error(YFS_BAD_REPLY, "100 deep", [&] { ends.client.call(replace(nested(1), 101)); });
    CHECK(ends.client.call(replace(nested(100), 100)) == nested(100));
}

CASE(a_status_of_an_untyped_handler_is_thrown) {
    fixture ends;
    MUST(rpcs_reg(ends.server.get(), toggle.number, [](void *, yfs_unmarshall *, yfs_marshall *) { return 3; }, NULL, NULL));
    expect_error(3, "status 3", [&] { ends.client.call(toggle(true)); });
}

CASE(a_handler_knows_its_caller_and_when_that_gives_up) {
    std::atomic<bool> running{false}, noticed{false};
    yfs::rpc::server server("unix:socket");
    yfs::rpc::client client(server.address(), 1h);
    constexpr procedure<std::tuple<uint32_t, std::optional<int64_t>, std::optional<string>>()> who{0x5003};
    server.handle(who, [] {
        yfs::rpc::current_call call;
        return std::tuple(call.time_left().ms, call.caller().pid, call.caller().name);
    });
    auto [ms, pid, name] = client.call(who());
    CHECK(ms > 3000000 && ms < 3700000 && pid == getpid() && !name);
    CHECK(std::get<0>(client.call(who(), yfs::timeout::forever())) == YFS_FOREVER);

    server.handle(toggle, [&](bool) {
        running = true;
        EVENTUALLY(yfs::rpc::current_call().abandoned());
        noticed = true;
    });
    int status = YFS_OK;
    uint64_t started = client.start(toggle(true), [&](auto reply) { status = reply.status(); });
    EVENTUALLY(running);
    CHECK(client.cancel(started));
    client.wait();
    CHECK(status == YFS_CANCELLED && !client.cancel(started));
    EVENTUALLY(noticed);
    expect_error(YFS_INVALID, "not running a handler", [] { yfs::rpc::current_call(); });
}

CASE(each_started_call_gets_its_own_reply_or_error) {
    fixture ends;
    ends.server.handle(add, [](int a, int b) { return a % 10 ? a + b : throw std::range_error("no " + std::to_string(a)); });
    int ended = 0;
    for (int i = 0; i < 100; i++) {
        ends.client.start(add(i, 1), [&, i](yfs::rpc::reply<int> reply) {
            if (i % 10) CHECK(reply.get() == i + 1);
            else expect_error(YFS_HANDLER, ("no " + std::to_string(i)).c_str(), [&] { reply.get(); });
            ends.client.start(add(1, 1), [&, owned = std::make_unique<int>(2)](auto nested) { ended += nested.get() == *owned; });
        });
    }
    ends.client.wait();
    CHECK(ended == 100 && ends.server.metrics(add).calls == 200 && ends.server.metrics(add).errors == 10);
    CHECK(ends.server.metrics_text().find("yfs_rpc_errors_total{procedure=\"0x5001\"} 10\n") != string::npos);
}
