/* A MapReduce plugin: the length of each file's longest line. */
#include <stdio.h>
#include <string.h>
#include <yfs_mr_plugin.h>

static const char *map(const char *name, yfs_mr_bytes text, yfs_mr_pairs *pairs) {
    size_t longest = 0, length = 0;
    for (size_t i = 0; i < text.length; i++) {
        length = text.data[i] == '\n' ? 0 : length + 1;
        longest = length > longest ? length : longest;
    }
    pairs->emit(pairs, (yfs_mr_bytes){name, strlen(name)}, (yfs_mr_bytes){(char *)&longest, sizeof longest});
    return NULL;
}

static const char *reduce(yfs_mr_bytes name, yfs_mr_values *values) {
    (void)name;
    size_t longest = 0, length;
    for (yfs_mr_bytes value; values->next(values, &value);) {
        memcpy(&length, value.data, sizeof length);
        longest = length > longest ? length : longest;
    }
    char digits[24];
    values->emit(values, (yfs_mr_bytes){digits, (size_t)sprintf(digits, "%zu", longest)});
    return NULL;
}

const yfs_mr_plugin yfs_mr_app = {YFS_MR_PLUGIN_VERSION, YFS_MR_LINES, map, reduce, NULL};
