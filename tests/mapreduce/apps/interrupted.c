/* Preloaded, interrupts every other read from the middle of a file, as a network file system may. */
#define _GNU_SOURCE
#include <errno.h>
#include <sys/syscall.h>
#include <unistd.h>

ssize_t read(int descriptor, void *bytes, size_t size) {
    static __thread int reads;
    if (lseek(descriptor, 0, SEEK_CUR) > 0 && reads++ % 2 == 0) {
        errno = EINTR;
        return -1;
    }
    return syscall(SYS_read, descriptor, bytes, size);
}
