/* For an input that holds N, emits N values of 10,000 bytes under one key. Reduces to their number
 * and size. Its worker may not take more than 128 MiB of heap. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <yfs_mr_plugin.h>

static const char *map(const char *name, yfs_mr_bytes text, yfs_mr_pairs *pairs) {
    (void)name;
    static const char value[10000];
    if (setrlimit(RLIMIT_DATA, &(struct rlimit){128 << 20, 128 << 20}))
        return "cannot limit the heap";
    for (long left = atol(text.data); left > 0; left--)
        pairs->emit(pairs, (yfs_mr_bytes){"key", 3}, (yfs_mr_bytes){value, sizeof value});
    return NULL;
}

static const char *reduce(yfs_mr_bytes key, yfs_mr_values *values) {
    (void)key;
    size_t count = 0, size = 0;
    for (yfs_mr_bytes value; values->next(values, &value); size += value.length)
        count++;
    char text[48];
    values->emit(values, (yfs_mr_bytes){text, (size_t)sprintf(text, "%zu %zu", count, size)});
    return NULL;
}

const yfs_mr_plugin yfs_mr_app = {YFS_MR_PLUGIN_VERSION, YFS_MR_WHOLE_TEXT, map, reduce, NULL};
