#pragma once

#include "lock_protocol.h"
#include "rpc.h"

struct lock_client {
    lock_client(std::string address);
    virtual ~lock_client() {}
    virtual lock_protocol::status acquire(lock_protocol::lockid_t);
    int own_member;
};
