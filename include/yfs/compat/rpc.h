// The lab's RPC library, over yfs.h. docs/porting.md lists what differs from the original.
#ifndef YFS_COMPAT_RPC_H
#define YFS_COMPAT_RPC_H

#include "fifo.h"
#include "marshall.h"
#include "slock.h"
#include "thr_pool.h"
#include "yfs_detail/rpcc.h"
#include "yfs_detail/rpcs.h"
#include "yfs_detail/sockaddr.h"
#include "yfs_detail/timespec.h"

#endif
