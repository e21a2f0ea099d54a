// The headers that lab code gets through the RPC library, and uses without including them.
// <mutex> must stay out: it declares std::lock, and many trees have a `lock` of their own.
#ifndef YFS_COMPAT_PRELUDE_H
#define YFS_COMPAT_PRELUDE_H

#include <arpa/inet.h>
#include <assert.h>
#include <errno.h>
#include <inttypes.h>
#include <netinet/in.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/select.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/types.h>
#include <time.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <iostream>
#include <list>
#include <map>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

// Angle brackets search the include path in order, so that a tree's own header wins.
#if __has_include(<lang/verify.h>)
#include <lang/verify.h>
#else
#include "../lang/verify.h"
#endif

#endif
