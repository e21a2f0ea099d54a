#pragma once

struct lock_protocol {
    typedef int status;
    typedef unsigned long long lockid_t;
    enum { OK, RETRY, RPCERR, NOENT, IOERR };
    enum { acquire = 0x7001, release, subscribe, stat };
};
