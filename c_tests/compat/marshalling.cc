// marshall and unmarshall, and the utilities that need no network.
#include "fixture.h"

#include "jsl_log.h"
#include "method_thread.h"

template <class T> static std::string hex_of(const T &value) {
    marshall out;
    out << value;
    const std::string bytes = out.str();
    std::string text;
    for (size_t i = 0; i < bytes.size(); i++) {
        char digits[3];
        snprintf(digits, sizeof digits, "%02x", static_cast<unsigned char>(bytes[i]));
        text += digits;
    }
    return text;
}

template <class T> static bool travels_as(const T &value, const char *hex) {
    marshall out;
    out << value;
    unmarshall in(out.str());
    T copy = T();
    in >> copy;
    return hex_of(value) == hex && in.okdone() && copy == value;
}

CASE(each_type_has_the_labs_encoding) {
    CHECK(travels_as(true, "01"));
    CHECK(travels_as('\xfe', "fe"));
    CHECK(travels_as(static_cast<unsigned char>(200), "c8"));
    CHECK(travels_as(static_cast<short>(-2), "fffe"));
    CHECK(travels_as(static_cast<unsigned short>(0x102), "0102"));
    CHECK(travels_as(-2, "fffffffe"));
    CHECK(travels_as(0x80000001u, "80000001"));
    CHECK(travels_as(0x8102030405060708ull, "8102030405060708"));
    CHECK(travels_as(5ul, "0000000000000005"));
    CHECK(travels_as(-2l, "fffffffffffffffe"));
    CHECK(travels_as(-2ll, "fffffffffffffffe"));
    CHECK(travels_as(std::string("a\0b", 3), "00000003610062"));
    CHECK(travels_as(std::vector<bool>(2, true), "000000020101"));
    std::map<char, std::vector<short> > nested;
    nested['b'];
    nested['a'].push_back(7);
    CHECK(travels_as(nested, "00000002" "61" "000000010007" "62" "00000000"));
    CHECK(hex_of(JSL_DBG_3) == "00000003");
}

CASE(a_pair_goes_as_its_two_members) {
    std::map<char, std::pair<std::string, short> > holders;
    holders['a'] = std::make_pair(std::string("b"), short(7));
    CHECK(travels_as(holders, "00000001" "61" "0000000162" "0007"));
}

CASE(a_literal_goes_as_a_string_and_not_as_a_bool) {
    char changeable[] = "hi";
    CHECK(hex_of("hi") == "000000026869");
    CHECK(hex_of(&changeable[0]) == "000000026869");
}

CASE(decoding_appends_to_a_vector_and_clears_a_map) {
    std::vector<int> items(1, 7);
    std::map<int, int> entries;
    marshall out;
    out << items << entries;
    entries[1] = 2;
    unmarshall in(out.str());
    in >> items >> entries;
    CHECK(in.okdone() && items == std::vector<int>(2, 7) && entries.empty());
}

CASE(missing_bytes_spare_bytes_and_false_counts_are_noticed) {
    marshall out;
    out << 20000000;
    int number = 1;
    unmarshall spare(out.str() + "x");
    CHECK((spare >> number).ok() && !spare.okdone() && spare.rawbyte() == 'x' && spare.okdone());
    unmarshall missing(out.str().substr(1));
    CHECK(!(missing >> number).ok() && number == 0);
    CHECK(!unmarshall().ok());

    std::vector<int> items;
    std::map<int, int> entries;
    std::string text;
    unmarshall as_vector(out.str()), as_map(out.str()), as_string(out.str());
    CHECK(!(as_vector >> items).ok() && items.empty());
    CHECK(!(as_map >> entries).ok() && entries.empty());
    CHECK(!(as_string >> text).ok() && text.empty());
}

CASE(a_frame_built_by_hand_reads_back) {
    const req_header sent(1, 2, -3, 4, 5);
    marshall out;
    out.pack_req_header(sent);
    CHECK(out.size() == 24 && RPC_HEADER_SZ == 24);
    out << 6;
    CHECK(out.str().size() == 4);
    char *frame;
    int length, number;
    out.take_buf(&frame, &length);
    CHECK(length == 28 && memcmp(frame, "\0\0\0\x1c\0\0\0\1\0\0\0\2\xff\xff\xff\xfd\0\0\0\4\0\0\0\5\0\0\0\6", 28) == 0);

    unmarshall in(frame, length);
    req_header received;
    in.unpack_req_header(&received);
    CHECK(in.ind() == 24 && memcmp(&sent, &received, sizeof sent) == 0);
    CHECK((in >> number).okdone() && number == 6);
}

CASE(an_oversized_message_is_never_mistaken_for_a_short_one) {
    marshall out;
    out << std::string(11 << 20, 'x');
    EXPECT_THROW("limited to", out.str());
}

CASE(addresses_parse_as_in_the_lab) {
    sockaddr_in bare, named, empty;
    make_sockaddr("3772", &bare);
    CHECK(bare.sin_family == AF_INET && ntohs(bare.sin_port) == 3772 && ntohl(bare.sin_addr.s_addr) == INADDR_LOOPBACK);
    make_sockaddr("localhost:3772", &named);
    CHECK(memcmp(&bare, &named, sizeof bare) == 0);
    make_sockaddr("", &empty);
    CHECK(empty.sin_port == 0 && empty < bare && !(bare < named));
    // An IPv6 literal has no IPv4 address, and the resolver knows so without asking anyone.
    EXPECT_THROW("cannot resolve ::2", make_sockaddr("::2", "1", &named));
}

CASE(times_carry_into_seconds) {
    const timespec start = {10, 900000000};
    timespec end;
    add_timespec(start, 1100, &end);
    CHECK(end.tv_sec == 12 && end.tv_nsec == 0 && diff_timespec(end, start) == 1100);
    CHECK(cmp_timespec(start, end) == -1 && cmp_timespec(end, start) == 1 && cmp_timespec(end, end) == 0);
}

CASE(verify_evaluates_and_jsl_log_does_so_only_at_its_level) {
    int evaluated = 0;
    VERIFY(++evaluated);
    jsl_log(JSL_DBG_1, "%d\n", ++evaluated);
    jsl_set_debug(JSL_DBG_2);
    jsl_log(JSL_DBG_3, "%d\n", ++evaluated);
    CHECK(evaluated == 1);
    jsl_log(JSL_DBG_2, "%d\n", ++evaluated);
    CHECK(evaluated == 2);
}

struct worker {
    worker() : queue(2), started(0), allowed(0), total(0) {}
    void produce(int first, int last) {
        while (first <= last) queue.enq(first++);
    }
    void add(int amount) { total += amount; }
    void hold() {
        bump(&started);
        EVENTUALLY(peek(&allowed));
    }
    fifo<int> queue;
    int started, allowed, total;
};

CASE(a_fifo_keeps_its_order_and_its_limit) {
    worker shared;
    const pthread_t producer = method_thread(&shared, false, &worker::produce, 1, 100);
    EVENTUALLY(shared.queue.size() == 2);
    CHECK(!shared.queue.enq(0, false));
    for (int expected = 1, item; expected <= 100; expected++) {
        shared.queue.deq(&item);
        CHECK(item == expected);
    }
    join(producer);
}

CASE(a_pool_finishes_its_jobs_and_refuses_more_than_it_can_queue) {
    worker shared;
    int accepted = 0;
    {
        ThrPool pool(1, false);
        pool.addObjJob(&shared, &worker::hold);
        EVENTUALLY(peek(&shared.started));
        while (pool.addObjJob(&shared, &worker::add, 1)) accepted++;
        bump(&shared.allowed);
    }
    CHECK(accepted == 100 && shared.total == 100);
}

CASE(a_destroyed_pool_takes_no_more_jobs) {
    worker shared;
    ThrPool pool(2);
    pool.destroy();
    CHECK(!pool.addObjJob(&shared, &worker::add, 1));
}
