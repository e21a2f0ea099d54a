/* The bytes that marshall writes, and what unmarshall makes of bad ones. */
#include "check.h"

static yfs_unmarshall *reading(const char *bytes, size_t length) {
    yfs_unmarshall *input;
    MUST(unmarshall_new(bytes, length, &input));
    return input;
}

CASE(every_type_has_the_labs_bytes_and_comes_back) {
    static const char expected[] = "\1\xfe\x12\x34\x80\0\0\1\xff\xff\xff\xfe\1\2\3\4\5\6\7\x08"
                                   "\xff\xff\xff\xff\xff\xff\xff\xfd\0\0\0\3a\0b\0\0\0\0raw";
    yfs_marshall *output = marshall_new();
    marshall_bool(output, true);
    marshall_u8(output, 0xfe);
    marshall_u16(output, 0x1234);
    marshall_u32(output, 0x80000001);
    marshall_i32(output, -2);
    marshall_u64(output, 0x0102030405060708);
    marshall_i64(output, -3);
    marshall_string(output, "a\0b", 3);
    marshall_string(output, NULL, 0);
    marshall_raw(output, "raw", 3);
    const char *bytes;
    size_t length;
    MUST(marshall_data(output, &bytes, &length));
    CHECK(length == sizeof expected - 1 && memcmp(bytes, expected, length) == 0);

    yfs_unmarshall *input = reading(bytes, length);
    marshall_free(output);
    bool flag;
    uint8_t u8;
    uint16_t u16;
    uint32_t u32;
    int32_t i32;
    uint64_t u64;
    int64_t i64;
    CHECK(!unmarshall_bool(input, &flag) && flag);
    CHECK(!unmarshall_u8(input, &u8) && u8 == 0xfe);
    CHECK(!unmarshall_u16(input, &u16) && u16 == 0x1234);
    CHECK(!unmarshall_u32(input, &u32) && u32 == 0x80000001);
    CHECK(!unmarshall_i32(input, &i32) && i32 == -2);
    CHECK(!unmarshall_u64(input, &u64) && u64 == 0x0102030405060708);
    CHECK(!unmarshall_i64(input, &i64) && i64 == -3);
    CHECK(!unmarshall_string(input, &bytes, &length) && length == 3 && memcmp(bytes, "a\0b", 3) == 0);
    CHECK(!unmarshall_string(input, &bytes, &length) && length == 0);
    CHECK(unmarshall_remaining(input) == 3);
    CHECK(!unmarshall_raw(input, 3, &bytes) && memcmp(bytes, "raw", 3) == 0);
    MUST(unmarshall_done(input));
    unmarshall_free(input);
}

CASE(a_failed_read_sticks_and_writes_no_output) {
    yfs_unmarshall *input = reading("\0\1", 2);
    uint32_t wide = 7;
    uint16_t narrow = 7;
    EXPECT_ERROR(YFS_BAD_ARGUMENTS, "4 bytes are needed", unmarshall_u32(input, &wide));
    EXPECT(YFS_BAD_ARGUMENTS, unmarshall_u16(input, &narrow));
    EXPECT_ERROR(YFS_BAD_ARGUMENTS, "4 bytes are needed", unmarshall_done(input));
    CHECK(wide == 7 && narrow == 7);
    unmarshall_free(input);
}

CASE(spare_bytes_are_an_error) {
    yfs_unmarshall *input = reading("ab", 2);
    EXPECT_ERROR(YFS_BAD_ARGUMENTS, "left over", unmarshall_done(input));
    unmarshall_free(input);
}

CASE(a_false_count_is_refused) {
    yfs_unmarshall *honest = reading("\0\0\0\2ab", 6), *lying = reading("\1\0\0\0ab", 6);
    size_t count;
    CHECK(!unmarshall_count(honest, &count) && count == 2);
    EXPECT_ERROR(YFS_BAD_ARGUMENTS, "16777216", unmarshall_count(lying, &count));
    unmarshall_free(honest);
    unmarshall_free(lying);
}

CASE(an_oversized_message_fails_until_it_is_cleared) {
    size_t length = 10 << 20;
    char *large = calloc(length, 1);
    const char *bytes;
    yfs_marshall *output = marshall_new();
    EXPECT_ERROR(YFS_LIMIT, "10485760", marshall_string(output, large, length));
    EXPECT(YFS_LIMIT, marshall_u8(output, 1));
    EXPECT(YFS_LIMIT, marshall_data(output, &bytes, &length));
    marshall_clear(output);
    MUST(marshall_u8(output, 1));
    CHECK(!marshall_data(output, &bytes, &length) && length == 1);
    EXPECT_ERROR(YFS_INVALID, "impossible length", marshall_raw(output, large, (size_t)-1));
    marshall_free(output);
    free(large);
}

CASE(null_is_an_error_that_names_the_argument) {
    yfs_marshall *output = marshall_new();
    yfs_unmarshall *input = reading("a", 1);
    uint8_t byte;
    EXPECT_ERROR(YFS_INVALID, "marshall is NULL", marshall_u32(NULL, 1));
    EXPECT_ERROR(YFS_INVALID, "bytes is NULL", marshall_string(output, NULL, 1));
    EXPECT_ERROR(YFS_INVALID, "unmarshall is NULL", unmarshall_u8(NULL, &byte));
    EXPECT_ERROR(YFS_INVALID, "value is NULL", unmarshall_u8(input, NULL));
    EXPECT_ERROR(YFS_INVALID, "out is NULL", unmarshall_new("", 0, NULL));
    CHECK(unmarshall_remaining(NULL) == 0);
    marshall_clear(NULL);
    marshall_free(NULL);
    unmarshall_free(NULL);
    marshall_free(output);
    unmarshall_free(input);
}

CASE(a_swap_exchanges_bytes_places_and_failures) {
    yfs_marshall *written = marshall_new(), *failed = marshall_new();
    yfs_unmarshall *full, *empty;
    const char *bytes;
    size_t length;
    uint8_t byte;
    marshall_raw(written, "ab", 2);
    marshall_fail(failed, "as intended");
    marshall_swap(written, failed);
    marshall_swap(written, written);
    marshall_swap(written, NULL);
    EXPECT_ERROR(YFS_HANDLER, "as intended", marshall_data(written, &bytes, &length));
    MUST(marshall_data(failed, &bytes, &length));
    MUST(unmarshall_new(bytes, length, &full));
    MUST(unmarshall_new(NULL, 0, &empty));
    MUST(unmarshall_u8(full, &byte));
    unmarshall_swap(full, empty);
    CHECK(unmarshall_remaining(full) == 0 && unmarshall_u8(empty, &byte) == YFS_OK && byte == 'b');
    unmarshall_free(full);
    unmarshall_free(empty);
    marshall_free(written);
    marshall_free(failed);
}
