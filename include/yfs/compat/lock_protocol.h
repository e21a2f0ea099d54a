// The numbers of the lab's lock protocols.
#ifndef YFS_COMPAT_LOCK_PROTOCOL_H
#define YFS_COMPAT_LOCK_PROTOCOL_H

#include "rpc.h"

class lock_protocol {
public:
    typedef int status;
    typedef unsigned long long lockid_t;
    typedef unsigned long long xid_t;
    enum xxstatus { OK = YFS_OK, RETRY = YFS_RETRY, RPCERR = YFS_RPCERR, NOENT = YFS_NOENT, IOERR = YFS_IOERR };
    enum rpc_numbers { acquire = 0x7001, release = 0x7002, stat = 0x7003 };
};

// From a caching server to its clients. Only a tree's own caching classes use it.
class rlock_protocol {
public:
    typedef int status;
    enum xxstatus { OK, RPCERR };
    enum rpc_numbers { revoke = 0x8001, retry = 0x8002 };
};

#endif
