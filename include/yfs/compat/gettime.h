// clock_gettime, which Linux has of its own.
#ifndef YFS_COMPAT_GETTIME_H
#define YFS_COMPAT_GETTIME_H

#include <time.h>

#endif
