/* Counts equal lines. It has no combiner, so every line is sorted and shuffled. */
#include <string.h>
#include <yfs_mr_plugin.h>

static const char *map(const char *name, yfs_mr_bytes text, yfs_mr_pairs *pairs) {
    (void)name;
    for (const char *line = text.data, *end = text.data + text.length; line < end;) {
        size_t size = (size_t)((const char *)memchr(line, '\n', (size_t)(end - line)) - line);
        pairs->emit(pairs, (yfs_mr_bytes){line, size}, (yfs_mr_bytes){"", 0});
        line += size + 1;
    }
    return NULL;
}

static const char *reduce(yfs_mr_bytes line, yfs_mr_values *values) {
    (void)line;
    size_t count = 0;
    for (yfs_mr_bytes value; values->next(values, &value);)
        count++;
    char text[20], *end = text + sizeof text, *first = end;
    do
        *--first = (char)('0' + count % 10);
    while (count /= 10);
    values->emit(values, (yfs_mr_bytes){first, (size_t)(end - first)});
    return NULL;
}

const yfs_mr_plugin yfs_mr_app = {YFS_MR_PLUGIN_VERSION, YFS_MR_LINES, map, reduce, NULL};
