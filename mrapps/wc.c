/* Word count: a line `word count` for each word. */
#include "words.h"

static const char *map(const char *name, yfs_mr_bytes text, yfs_mr_pairs *pairs) {
    (void)name;
    emit_words(text, (yfs_mr_bytes){"1", 1}, pairs);
    return NULL;
}

static const char *sum(yfs_mr_bytes word, yfs_mr_values *counts) {
    (void)word;
    uint64_t total = 0;
    for (yfs_mr_bytes digits; counts->next(counts, &digits);) {
        uint64_t count = 0;
        for (size_t i = 0; i < digits.length; i++)
            count = count * 10 + (uint64_t)(digits.data[i] - '0');
        total += count;
    }
    char text[20], *end = text + sizeof text, *first = end;
    do
        *--first = (char)('0' + total % 10);
    while (total /= 10);
    counts->emit(counts, (yfs_mr_bytes){first, (size_t)(end - first)});
    return NULL;
}

const yfs_mr_plugin yfs_mr_app = {
    .version = YFS_MR_PLUGIN_VERSION,
    .input = YFS_MR_LINES,
    .map = map,
    .reduce = sum,
    .combine = sum,
};
