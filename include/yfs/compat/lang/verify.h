// VERIFY: an assertion whose argument is evaluated and checked under NDEBUG too.
#ifndef YFS_COMPAT_VERIFY_H
#define YFS_COMPAT_VERIFY_H

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>

#ifndef VERIFY
#define VERIFY(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: VERIFY(%s) failed\n", __FILE__, __LINE__, #condition), abort()))
#endif

#endif
