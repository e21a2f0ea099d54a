// marshall and unmarshall as values: copied, assigned, moved, stored and returned.
#include "fixture.h"

static marshall numbers(int first, int last) {
    marshall out;
    while (first <= last) out << first++;
    return out;
}

static int next(unmarshall &in) {
    int number = -1;
    in >> number;
    return number;
}

static unmarshall without_first(unmarshall in) {
    next(in);
    return in;
}

// Where the bytes are. It stays the same for as long as they are not copied.
static const char *place(const marshall &out) {
    const char *bytes;
    size_t length;
    MUST(marshall_data(out.native_handle(), &bytes, &length));
    return bytes;
}

CASE(assigning_the_result_of_an_operator_changes_nothing) {
    marshall out;
    out = out << 1;
    const yfs_marshall *first = out.native_handle();
    for (int i = 2; i <= 1000; i++) {
        out = out << i;
        CHECK(out.native_handle() == first);
    }
    unmarshall in(out.str());
    for (int i = 1, number; i <= 1000; i++) {
        in = in >> number;
        CHECK(number == i);
    }
    CHECK(in.okdone());
}

CASE(a_copied_marshall_shares_its_bytes_until_it_goes_its_own_way) {
    marshall first = numbers(1, 2), second;
    first.pack_req_header(req_header(7));
    second = first;
    const marshall third(first);
    CHECK(place(second) == place(first) && place(third) == place(first));
    second << 3;
    first << 'x';
    CHECK(second.str() == numbers(1, 3).str() && third.str() == numbers(1, 2).str());
    CHECK(first.str() == third.str() + "x" && second.cstr()[7] == 7);

    marshall emptied = second;
    char *frame;
    int length;
    emptied.take_buf(&frame, &length);
    free(frame);
    CHECK(emptied.str().empty() && second.size() == length);
}

CASE(a_copied_unmarshall_reads_on_from_the_same_place_by_itself) {
    unmarshall *original = new unmarshall(numbers(1, 3).str());
    CHECK(next(*original) == 1);
    unmarshall copy(*original), assigned;
    assigned = *original;
    CHECK(next(*original) == 2 && next(*original) == 3 && original->okdone());
    delete original;
    CHECK(copy.ind() == RPC_HEADER_SZ + 4 && next(copy) == 2 && !copy.okdone());
    assigned = without_first(assigned);
    CHECK(next(assigned) == 3 && assigned.okdone() && next(copy) == 3);
}

CASE(a_copy_keeps_a_failure) {
    unmarshall in(std::string("ab"));
    unmarshall before = in;
    CHECK(next(in) == 0);
    unmarshall after = in;
    CHECK(!after.ok() && after.rawbyte() == 0 && before.rawbyte() == 'a' && before.ok());

    marshall oversized;
    oversized << std::string(11 << 20, 'x');
    marshall copy = oversized;
    EXPECT_THROW("limited to", (copy << 1).str());
}

CASE(both_live_in_containers) {
    std::vector<marshall> outs;
    std::vector<unmarshall> ins;
    std::map<int, unmarshall> by_number;
    for (int i = 0; i < 50; i++) {
        outs.insert(outs.begin(), numbers(i, i));
        ins.push_back(outs.front().str());
        by_number[i] = ins.back();
    }
    std::reverse(outs.begin(), outs.end());
    for (int i = 0; i < 50; i++) {
        CHECK(outs[i].str() == numbers(i, i).str() && next(ins[i]) == i && next(by_number[i]) == i);
    }
}

CASE(the_c_apis_readers_and_the_operators_take_turns) {
    unmarshall in(numbers(1, 3).str());
    CHECK(next(in) == 1 && in.read(unmarshall_i32) == 2 && next(in) == 3 && in.okdone());
    CHECK(in.read(unmarshall_u8) == 0 && !in.ok());
}

#if __cplusplus >= 201103L
CASE(a_move_copies_nothing_and_leaves_a_usable_object) {
    marshall from = numbers(1, 1);
    const yfs_marshall *body = from.native_handle();
    marshall to = std::move(from);
    to = std::move(to << 2);
    CHECK(to.native_handle() == body && (from << 'a').str() == "a");

    unmarshall source(to.str());
    unmarshall target = std::move(source);
    int number;
    target = std::move(target >> number);
    CHECK(number == 1 && next(target) == 2 && target.okdone());
    CHECK(next(source) == 0 && !source.ok());
}
#endif
