/* Counts the lines of whole files, and first runs the shell command in $MAP_HOOK or $REDUCE_HOOK
 * with the input's name or the key in $SUBJECT. The hook's status 11 is a segmentation fault,
 * 12 is exit(0), and any other but 0 an error. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <yfs_mr_plugin.h>

#ifndef VERSION
#define VERSION YFS_MR_PLUGIN_VERSION
#endif

static const char *hook(const char *variable, yfs_mr_bytes subject) {
    const char *command = getenv(variable);
    if (!command)
        return NULL;
    char script[4096];
    snprintf(script, sizeof script, "SUBJECT='%.*s'; %s", (int)subject.length, subject.data, command);
    int status = system(script);
    if (WEXITSTATUS(status) == 11)
        *(volatile int *volatile)NULL = 0;
    if (WEXITSTATUS(status) == 12)
        exit(0);
    return status ? "the hook said no" : NULL;
}

static const char *map(const char *name, yfs_mr_bytes text, yfs_mr_pairs *pairs) {
    const char *failure = hook("MAP_HOOK", (yfs_mr_bytes){name, strlen(name)});
    for (const char *at = text.data, *end; (end = memchr(at, '\n', text.data + text.length - at)); at = end + 1)
        pairs->emit(pairs, (yfs_mr_bytes){at, (size_t)(end - at)}, (yfs_mr_bytes){NULL, 0});
    return failure;
}

static const char *reduce(yfs_mr_bytes key, yfs_mr_values *values) {
    size_t count = 0;
    for (yfs_mr_bytes value; values->next(values, &value);)
        count++;
    char text[24];
    values->emit(values, (yfs_mr_bytes){text, (size_t)sprintf(text, "%zu", count)});
    return hook("REDUCE_HOOK", key);
}

const yfs_mr_plugin yfs_mr_app = {VERSION, YFS_MR_WHOLE_TEXT, map, reduce, NULL};
