/* Inverted index: a line `word N file,file,...` for each word, with the N files sorted. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "words.h"

static const char out_of_memory[] = "out of memory";

typedef struct {
    char **items;
    size_t count, capacity;
} name_list;

static const char *map(const char *name, yfs_mr_bytes text, yfs_mr_pairs *pairs) {
    emit_words(text, (yfs_mr_bytes){name, strlen(name)}, pairs);
    return NULL;
}

/* Values come in the order of the input, so one file's repeats are neighbours. */
static const char *read_names(yfs_mr_values *values, name_list *names) {
    for (yfs_mr_bytes name; values->next(values, &name);) {
        const char *last = names->count ? names->items[names->count - 1] : NULL;
        if (last && strlen(last) == name.length && memcmp(last, name.data, name.length) == 0)
            continue;
        if (names->count == names->capacity) {
            names->capacity = 2 * names->capacity + 8;
            char **items = realloc(names->items, names->capacity * sizeof *items);
            if (!items)
                return out_of_memory;
            names->items = items;
        }
        if (!(names->items[names->count++] = strndup(name.data, name.length)))
            return out_of_memory;
    }
    return NULL;
}

static void free_names(name_list *names) {
    for (size_t i = 0; i < names->count; i++)
        free(names->items[i]);
    free(names->items);
}

static const char *combine(yfs_mr_bytes word, yfs_mr_values *values) {
    (void)word;
    name_list names = {0};
    const char *failure = read_names(values, &names);
    for (size_t i = 0; !failure && i < names.count; i++)
        values->emit(values, (yfs_mr_bytes){names.items[i], strlen(names.items[i])});
    free_names(&names);
    return failure;
}

static int compare_names(const void *a, const void *b) {
    return strcmp(*(char *const *)a, *(char *const *)b);
}

static const char *emit_sorted(name_list *names, yfs_mr_values *values) {
    qsort(names->items, names->count, sizeof *names->items, compare_names);
    char *line = NULL;
    size_t size = 0;
    FILE *stream = open_memstream(&line, &size);
    if (!stream)
        return out_of_memory;
    int failed = fprintf(stream, "%zu", names->count) < 0;
    for (size_t i = 0; i < names->count; i++)
        failed |= fprintf(stream, "%c%s", i ? ',' : ' ', names->items[i]) < 0;
    failed |= fclose(stream) != 0;
    if (!failed)
        values->emit(values, (yfs_mr_bytes){line, size});
    free(line);
    return failed ? out_of_memory : NULL;
}

static const char *reduce(yfs_mr_bytes word, yfs_mr_values *values) {
    (void)word;
    name_list names = {0};
    const char *failure = read_names(values, &names);
    if (!failure && names.count)
        failure = emit_sorted(&names, values);
    free_names(&names);
    return failure;
}

const yfs_mr_plugin yfs_mr_app = {
    .version = YFS_MR_PLUGIN_VERSION,
    .input = YFS_MR_LINES,
    .map = map,
    .reduce = reduce,
    .combine = combine,
};
