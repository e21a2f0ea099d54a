#ifndef RPC_H
#define RPC_H

#include "yfs_check.h"

/* Takes a string, and returns its length. */
enum { MEASURE = 0x5001 };

#endif
