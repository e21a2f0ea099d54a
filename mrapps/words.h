/* Finds words in UTF-8 text. A word is a longest run of Unicode letters. */
#include <stdint.h>
#include <yfs_mr_plugin.h>

#include "letters.h"

static int is_wide_letter(uint32_t code) {
    size_t low = 0, high = sizeof letter_ranges / sizeof letter_ranges[0];
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (code < letter_ranges[middle][0])
            high = middle;
        else if (code > letter_ranges[middle][1])
            low = middle + 1;
        else
            return 1;
    }
    return 0;
}

/* The size of the multibyte letter at `at`, or 0. Invalid UTF-8 is no letter. */
static size_t wide_letter_size(const unsigned char *at, size_t room) {
    static const uint32_t least_code[] = {0, 0, 0x80, 0x800, 0x10000};
    if (*at < 0xC2 || *at > 0xF4)
        return 0;
    size_t size = *at < 0xE0 ? 2 : *at < 0xF0 ? 3 : 4;
    if (size > room)
        return 0;
    uint32_t code = *at & (0x7F >> size);
    for (size_t i = 1; i < size; i++) {
        if ((at[i] & 0xC0) != 0x80)
            return 0;
        code = code << 6 | (at[i] & 0x3F);
    }
    return code >= least_code[size] && is_wide_letter(code) ? size : 0;
}

static inline size_t letter_size(const char *at, const char *end) {
    unsigned char byte = (unsigned char)*at;
    if ((unsigned)(byte | 0x20) - 'a' < 26)
        return 1;
    return byte < 0x80 ? 0 : wide_letter_size((const unsigned char *)at, (size_t)(end - at));
}

/* Emits every word of `text` with the same `value`. */
static void emit_words(yfs_mr_bytes text, yfs_mr_bytes value, yfs_mr_pairs *pairs) {
    const char *at = text.data, *end = text.data + text.length;
    while (at < end) {
        const char *word = at;
        for (size_t size; at < end && (size = letter_size(at, end));)
            at += size;
        if (at > word)
            pairs->emit(pairs, (yfs_mr_bytes){word, (size_t)(at - word)}, value);
        else
            at++;
    }
}
