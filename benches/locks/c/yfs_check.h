#ifndef YFS_CHECK_H
#define YFS_CHECK_H

#include <yfs.h>

#include "common.h"

static inline void check(int status) {
    if (status != YFS_OK) errx(1, "%s: %s", yfs_strerror(status), yfs_last_error());
}

#endif
