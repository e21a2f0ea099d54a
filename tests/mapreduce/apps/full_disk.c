/* Preloaded, makes the call named in $FULL_AT report a full disk on a job's attempt files.
 * `spill` is a write to one of them that has no name. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static int is_full(const char *call, int descriptor) {
    char link[64], path[4096] = "";
    sprintf(link, "/proc/self/fd/%d", descriptor);
    if (readlink(link, path, sizeof path - 1) < 0 || !strstr(path, ".yfs-mr/attempts/"))
        return 0;
    if (strstr(path, "(deleted)"))
        call = strcmp(call, "pwrite") == 0 ? "spill" : "";
    errno = ENOSPC;
    return strcmp(call, getenv("FULL_AT")) == 0;
}

ssize_t write(int descriptor, const void *bytes, size_t size) {
    return is_full("write", descriptor) ? -1 : syscall(SYS_write, descriptor, bytes, size);
}

ssize_t pwrite64(int descriptor, const void *bytes, size_t size, off64_t offset) {
    return is_full("pwrite", descriptor) ? -1 : syscall(SYS_pwrite64, descriptor, bytes, size, offset);
}

int fdatasync(int descriptor) {
    return is_full("fdatasync", descriptor) ? -1 : (int)syscall(SYS_fdatasync, descriptor);
}

int close(int descriptor) {
    int full = is_full("close", descriptor), result = (int)syscall(SYS_close, descriptor);
    return full ? -1 : result;
}
