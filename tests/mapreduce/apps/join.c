/* Reads records of raw bytes (a length byte and a key, a length byte and a value), and joins each
 * key's values with commas. With COMBINE that is the combiner too; with CRASH every call has one
 * chance in three of exiting and the same of stalling; with FIRST it takes only the first value. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>
#include <unistd.h>
#include <yfs_mr_plugin.h>

static void tempt_fate(void) {
#ifdef CRASH
    unsigned dice[2];
    if (getrandom(dice, sizeof dice, 0) != sizeof dice || dice[0] % 3 == 0)
        exit(1);
    if (dice[0] % 3 == 1)
        usleep(dice[1] % 500000);
#endif
}

static yfs_mr_bytes take_field(const char **at) {
    yfs_mr_bytes field = {*at + 1, (unsigned char)**at};
    *at = field.data + field.length;
    return field;
}

static const char *map(const char *name, yfs_mr_bytes content, yfs_mr_pairs *pairs) {
    (void)name;
    for (const char *at = content.data; at < content.data + content.length;) {
        yfs_mr_bytes key = take_field(&at);
        pairs->emit(pairs, key, take_field(&at));
    }
    tempt_fate();
    return NULL;
}

static const char *join(yfs_mr_bytes key, yfs_mr_values *values) {
    (void)key;
    char *joined = NULL;
    size_t size = 0;
    FILE *stream = open_memstream(&joined, &size);
    for (yfs_mr_bytes value; values->next(values, &value);) {
        fputc(',', stream);
        fwrite(value.data, 1, value.length, stream);
#ifdef FIRST
        break;
#endif
    }
    fclose(stream);
    values->emit(values, (yfs_mr_bytes){joined + 1, size - 1});
    free(joined);
    tempt_fate();
    return NULL;
}

const yfs_mr_plugin yfs_mr_app = {
    .version = YFS_MR_PLUGIN_VERSION,
    .input = YFS_MR_WHOLE_BYTES,
    .map = map,
    .reduce = join,
#ifdef COMBINE
    .combine = join,
#endif
};
