#ifndef RPC_H
#define RPC_H

#include "yfs_check.h"

/* Takes a string, and returns its length. */
enum { MEASURE = 0x5001 };
/* Takes nothing, and blocks. */
enum { WAIT_AT_GATE = 0x5002 };

#endif
