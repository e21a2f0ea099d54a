// The lock core serves caching clients too, so this is lock_server under the lab's other name.
#ifndef YFS_COMPAT_LOCK_SERVER_CACHE_H
#define YFS_COMPAT_LOCK_SERVER_CACHE_H

#include "lock_server.h"

class lock_server_cache : public lock_server {};

#endif
